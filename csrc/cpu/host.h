// The host as CPU kernels see it: instruction sets, threads and memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/hardware.h"

namespace tensor0::cpu {

// Those of this build that this CPU can run, slowest first.
std::vector<std::string> available_isas();

Hardware hardware(int64_t threads);

// The caller's thread pool.
struct Threads {
  int64_t count;
  // Calls `work(worker)` for each worker below `workers`, in parallel if it can. `work` must not throw.
  void (*run)(int64_t workers, const std::function<void(int64_t)>& work);

  // How many workers `items` independent pieces of work should get.
  int64_t workers_for(int64_t items) const {
    return items <= 1 ? 1 : hardware(count).plane_count_per_cube(items, 1);
  }

  // Calls `work(worker, item)` for every item. Workers take the next item as they come free.
  template <class Work>
  void share(int64_t workers, int64_t items, Work work) const {
    if (workers <= 1) {
      for (int64_t item = 0; item < items; ++item) work(0, item);
      return;
    }
    std::atomic<int64_t> next = 0;
    run(workers, [&](int64_t worker) {
      for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) work(worker, item);
    });
  }
};

// Faulting in a large fresh buffer page by page costs more than filling it.
void prefer_huge_pages(void* data, int64_t bytes);

// For callers that make and drop many temporaries of a few MiB.
void keep_freed_pages();

// With swap, on Linux. A system that overcommits would grant a larger block, and kill the process that fills
// it.
int64_t memory_bytes();

// Uninitialised memory, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  Scratch(Scratch&&) = delete;
  char* data() const { return data_ ? data_.get() : small_; }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };
  std::unique_ptr<char, Free> data_;
  alignas(64) mutable char small_[1024];  // An aligned allocation would show in the time of a tiny call.
};

}  // namespace tensor0::cpu
