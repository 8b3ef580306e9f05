#include "core/text_cache.h"

#include <pthread.h>

#include <utility>

namespace tensor0 {
namespace {

constinit std::mutex mutex;

[[maybe_unused]] const int kRegistered =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::mutex& text_cache_mutex() { return mutex; }

CacheStore& plan_store() {
  // Never destroyed: plans hold device memory, and its allocator may be gone by the time the process ends.
  static CacheStore& store = *new CacheStore(size_t{512} << 20);
  return store;
}

size_t CacheStore::SampledHash::operator()(std::string_view text) const {
  constexpr size_t kSamples = 8, kSampleBytes = 128;
  const std::hash<std::string_view> hash;
  if (text.size() <= kSamples * kSampleBytes) return hash(text);
  size_t mixed = text.size();
  for (size_t i = 0; i < kSamples; ++i)
    mixed = mixed * 31 + hash(text.substr((text.size() - kSampleBytes) * i / (kSamples - 1), kSampleBytes));
  return mixed;
}

size_t CacheStore::add_cache(const char* name) {
  const std::lock_guard lock(mutex);
  caches_.push_back({{name}, {}});
  return caches_.size() - 1;
}

std::shared_ptr<const void> CacheStore::find(size_t cache, std::string_view text) {
  const std::lock_guard lock(mutex);
  auto& [usage, index] = caches_[cache];
  const auto found = index.find(text);
  ++(found == index.end() ? usage.misses : usage.hits);
  return found == index.end() ? nullptr : found->second->value;
}

std::shared_ptr<const void> CacheStore::keep(size_t cache, std::string_view text,
                                             std::shared_ptr<const void> value, size_t bytes) {
  auto entry = std::make_unique<const Entry>(Entry{cache, std::string(text), value, bytes});
  Entries dropped;
  const std::lock_guard lock(mutex);
  auto& [usage, index] = caches_[cache];
  if (const auto found = index.find(text); found != index.end()) return found->second->value;
  dropped = shrink_to(limit_ - std::min(bytes, limit_));
  const Entry* const kept = entries_.emplace_back(std::move(entry)).get();
  usage.bytes += bytes;
  bytes_ += bytes;
  index.emplace(kept->text, kept);
  return value;
}

CacheStore::Entries CacheStore::shrink_to(size_t room) {
  Entries dropped;
  while (bytes_ > room) {
    random_state_ = random_state_ * 6364136223846793005 + 1442695040888963407;
    std::swap(entries_[(random_state_ >> 32) % entries_.size()], entries_.back());
    const Entry& entry = *dropped.emplace_back(std::move(entries_.back()));
    entries_.pop_back();
    caches_[entry.cache].index.erase(entry.text);
    caches_[entry.cache].usage.bytes -= entry.bytes;
    bytes_ -= entry.bytes;
  }
  return dropped;
}

size_t CacheStore::limit() const {
  const std::lock_guard lock(mutex);
  return limit_;
}

void CacheStore::set_limit(size_t limit) {
  Entries dropped;
  const std::lock_guard lock(mutex);
  dropped = shrink_to(limit_ = limit);
}

void CacheStore::clear() {
  Entries dropped;
  const std::lock_guard lock(mutex);
  dropped = shrink_to(0);
  for (Cache& cache : caches_) cache.usage = {cache.usage.name};
}

std::vector<CacheUsage> CacheStore::usage() const {
  const std::lock_guard lock(mutex);
  std::vector<CacheUsage> all;
  for (const Cache& cache : caches_) all.push_back(cache.usage);
  return all;
}

}  // namespace tensor0
