#include "core/text_cache.h"

#include <pthread.h>

namespace tensor0 {
namespace {

constinit std::mutex mutex;

[[maybe_unused]] const int kRegistered =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::mutex& text_cache_mutex() { return mutex; }

}  // namespace tensor0
