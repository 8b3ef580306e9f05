#include "cuda/stride/device_table.h"

#include <cuda_runtime.h>

#include <map>

namespace tensor0::cuda {
namespace {

constexpr int64_t kSlabBytes = 256 << 10, kTableAlignment = 256;

// A lasting allocation starts a thread, which costs more than planning a small move. So small tables are cut
// from a slab of their stream's, which is released with the last of them.
std::shared_ptr<void> lasting_memory(const Queue& queue, int64_t bytes) {
  if (bytes > kSlabBytes / 4) return queue.allocate_lasting(bytes);
  struct Slab {
    std::weak_ptr<void> memory;
    int64_t used = 0;
  };
  thread_local std::map<std::pair<int, void*>, Slab> slabs;
  Slab& slab = slabs[{queue.device, queue.stream}];
  std::shared_ptr<void> memory = slab.memory.lock();
  if (!memory || slab.used + bytes > kSlabBytes) {
    memory = queue.allocate_lasting(kSlabBytes);
    slab = {memory, 0};
  }
  char* const start = static_cast<char*>(memory.get()) + slab.used;
  slab.used += round_up(bytes, kTableAlignment);
  return {memory, start};
}

}  // namespace

// Each stream has a copy of its own. Its upload, its uses and its release are then all in stream order, and
// nothing ever waits.
const char* DeviceTable::on(const Queue& queue) const {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &capture), "querying a stream");
  const bool is_capturing = capture != cudaStreamCaptureStatusNone;
  const std::lock_guard lock(mutex_);
  for (Copy& copy : copies_) {
    // A capture starts from an idle device, so any stream's copy is complete. Nothing tells us when the
    // graph is gone, so that copy is never released.
    if (copy.device != queue.device || (copy.stream != queue.stream && !is_capturing)) continue;
    if (is_capturing && !std::exchange(copy.is_captured, true)) new std::shared_ptr<void>(copy.memory);
    return static_cast<const char*>(copy.memory.get());
  }
  // A captured upload happens only on replay, so it cannot serve later calls.
  const std::shared_ptr<void> lasting = is_capturing ? nullptr : lasting_memory(queue, std::ssize(bytes_));
  void* const memory = is_capturing ? queue.allocate(std::ssize(bytes_)) : lasting.get();
  upload(queue, memory, bytes_.data(), std::ssize(bytes_));
  if (lasting) copies_.push_back({queue.device, queue.stream, lasting, false});
  return static_cast<const char*>(memory);
}

}  // namespace tensor0::cuda
