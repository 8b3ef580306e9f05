// How the stride kernels find their work, and how they are launched.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"
#include "core/stride/numbers.h"
#include "cuda/device.h"
#include "cuda/stride/tables.h"

namespace tensor0::cuda {

inline constexpr unsigned kWholePlane = 0xFFFFFFFF;
// Far more cubes than fill the device even out the finish; past that, each takes several items.
inline constexpr int64_t kMostWaves = 256;

// kCount values that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Packet {
  T at[kCount];
};

__device__ __forceinline__ int lane_index() { return threadIdx.x % kPlane; }
__device__ __forceinline__ int64_t plane_index() {
  return (static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x) / kPlane;
}
__device__ __forceinline__ int64_t plane_count() {
  return static_cast<int64_t>(gridDim.x) * blockDim.x / kPlane;
}

// The entry that has work item `item`, which becomes the item's number within it. A whole plane searches
// together, 32 ways at a time.
template <class Entry>
__device__ __forceinline__ Entry find_entry(const WorkList<Entry>& list, int64_t& item) {
  int low = 0;
  for (int count = list.count; count > 1;) {
    const int step = (count + kPlane - 1) / kPlane, place = lane_index() * step;
    const int passed =
        (__popc(__ballot_sync(kWholePlane, place < count && list.first_items[low + place] <= item)) - 1) *
        step;
    low += passed;
    count = min(step, count - passed);
  }
  item -= list.first_items[low];
  return list.entries[low];
}

// Takes the index along `axis` off `rest`.
__device__ __forceinline__ int64_t take_index(int64_t& rest, const DeviceAxis& axis) {
  const int64_t quotient =
      (rest | axis.size) >> 32 ? rest / axis.size : __umul64hi(static_cast<uint32_t>(rest), axis.reciprocal);
  const int64_t index = rest - quotient * axis.size;
  rest = quotient;
  return index;
}

// Adds the offsets of kCount elements, given by their numbers in `axes`.
template <int kCount>
__device__ __forceinline__ void add_offsets(const DeviceAxis* axes, int rank,
                                            const int64_t (&numbers)[kCount], int64_t (&src)[kCount],
                                            int64_t (&dst)[kCount]) {
  int64_t rest[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) rest[k] = numbers[k];
#pragma unroll 1
  for (int number = 0; number < rank; ++number) {
    const DeviceAxis axis = axes[number];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int64_t index = number + 1 < rank ? take_index(rest[k], axis) : rest[k];
      src[k] += index * axis.src;
      dst[k] += index * axis.dst;
    }
  }
}

// The batch of a strip kernel. When every record is tiny, one strip takes in `slice` members.
struct Members {
  int64_t count;
  int slice;

  __host__ __device__ int64_t slices() const { return (count + slice - 1) / slice; }
};

inline Members members_for(int64_t members, int64_t largest_volume) {
  return {members, static_cast<int>(std::clamp<int64_t>(kStrip / largest_volume, 1, members))};
}

// This unit's elements of strip `item` of a record.
struct Strip {
  int64_t members[kStripDepth], numbers[kStripDepth];
  bool is_live[kStripDepth];

  __device__ __forceinline__ Strip(const Members& batch, int64_t slice, int64_t item, int64_t volume) {
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      const int place = k * kPlane + lane_index(),
                member = batch.slice > 1 ? place / static_cast<int>(volume) : 0;
      members[k] = slice * batch.slice + member;
      numbers[k] = item * kStrip + place - member * volume;
      is_live[k] = numbers[k] < volume && member < batch.slice && members[k] < batch.count;
    }
  }
};

// The sum over each aligned team of `team` units, by a tree.
template <class T>
__device__ __forceinline__ T sum_over_team(T value, int team) {
  for (int distance = team / 2; distance > 0; distance /= 2) {
    if constexpr (stride::kIsComplex<T>) {
      value = value + T{__shfl_xor_sync(kWholePlane, value.re, distance),
                        __shfl_xor_sync(kWholePlane, value.im, distance)};
    } else {
      value = value + __shfl_xor_sync(kWholePlane, value, distance);
    }
  }
  return value;
}

template <class... Parameters, class... Arguments>
void launch_cubes(const Queue& queue, int64_t cubes, int64_t units, void (*kernel)(Parameters...),
                  const Arguments&... arguments) {
  const Hardware& device = hardware(queue.device);
  if (device.plane_dim() != kPlane)
    throw Refusal(concat("the stride kernels need planes of ", kPlane, " units."));
  const auto grid =
      static_cast<unsigned>(std::min(cubes, kMostWaves * device.cubes_to_fill(units).value_or(1)));
  kernel<<<grid, static_cast<unsigned>(units), 0, static_cast<cudaStream_t>(queue.stream)>>>(arguments...);
  check(cudaGetLastError(), "launching a stride kernel");
}

// For a kernel that gives each of `items` to one plane.
template <class Kernel, class... Arguments>
void launch_planes(const Queue& queue, int64_t items, Kernel kernel, const Arguments&... arguments) {
  const int64_t planes = hardware(queue.device).plane_count_per_cube(items * kPlane, kPlane);
  launch_cubes(queue, ceil_div(items, planes), planes * kPlane, kernel, arguments...);
}

inline void fill_with_zeros(const Queue& queue, void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(queue.stream)), "clearing an output");
}

}  // namespace tensor0::cuda
