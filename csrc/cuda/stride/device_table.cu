#include "cuda/stride/device_table.h"

#include <cuda_runtime.h>

namespace tensor0::cuda {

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
  const std::shared_ptr<void> lasting = is_capturing ? nullptr : queue.allocate_lasting(std::ssize(bytes_));
  void* const memory = is_capturing ? queue.allocate(std::ssize(bytes_)) : lasting.get();
  upload(queue, memory, bytes_.data(), std::ssize(bytes_));
  if (lasting) copies_.push_back({queue.device, queue.stream, lasting, false});
  return static_cast<const char*>(memory);
}

}  // namespace tensor0::cuda
