#include "cuda/stride/device_table.h"

#include <cuda_runtime.h>

#include <bit>
#include <cstdlib>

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

DeviceAxis device_axis(const stride::Axis& axis) {
  return {axis.size, axis.src, axis.dst, UINT64_MAX / axis.size + 1, {}};
}

int32_t append_axes(std::vector<DeviceAxis>& list, std::span<const stride::Axis> axes) {
  int64_t reach = 0;
  for (const stride::Axis& axis : axes)
    reach += (axis.size - 1) * std::max(std::abs(axis.src), std::abs(axis.dst));
  const bool is_narrow = std::max(reach, stride::volume_of(axes)) <= INT32_MAX - kStrip;
  const auto first = static_cast<int32_t>(list.size());
  for (size_t index = axes.size(); index-- > 0;) {
    const stride::Axis &axis = axes[index], &next = axes[index ? index - 1 : 0];
    list.push_back(device_axis(axis));
    if (!is_narrow) continue;
    const auto shift = static_cast<uint32_t>(std::bit_width<uint64_t>(axis.size - 1) - 1);
    list.back().carry = {static_cast<uint32_t>(ceil_div(int64_t{1} << (32 + shift), axis.size)), shift,
                         static_cast<uint32_t>(next.src - axis.size * axis.src),
                         static_cast<uint32_t>(next.dst - axis.size * axis.dst)};
  }
  return first;
}

}  // namespace tensor0::cuda
