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
  if (list.count == 1) return list.entries[0];
  const int32_t* const landmark = list.landmarks + (item >> list.landmark_bits);
  int low = landmark[0];
  for (int count = landmark[1] - low + 1; count > 1;) {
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

// The compiler would otherwise widen each offset ahead of the loop that uses it, and run out of registers.
template <class T>
__device__ __forceinline__ T* shifted(T* data, int offset) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(data) : "r"(offset), "n"(sizeof(T)));
  __builtin_assume(__isGlobal(data));
  return data;
}

// Takes the index along `axis` off `rest`.
__device__ __forceinline__ int64_t take_index(int64_t& rest, const DeviceAxis& axis) {
  const int64_t quotient =
      (rest | axis.size) >> 32 ? rest / axis.size : __umul64hi(static_cast<uint32_t>(rest), axis.reciprocal);
  const int64_t index = rest - quotient * axis.size;
  rest = quotient;
  return index;
}

struct Offsets {
  int64_t src = 0, dst = 0;
};

// Of element `number` of `axes`.
__device__ __noinline__ inline Offsets offsets_of(const DeviceAxis* axes, int rank, int64_t number) {
  Offsets offsets;
#pragma unroll 1
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t index = axis + 1 < rank ? take_index(number, axes[axis]) : number;
    offsets.src += index * axes[axis].src;
    offsets.dst += index * axes[axis].dst;
  }
  return offsets;
}

// Adds to `offsets` those of the elements `first + places[k]` of `axes`.
template <int kCount>
__device__ __forceinline__ void add_offsets(const DeviceAxis* axes, int rank, int64_t first,
                                            const uint32_t (&places)[kCount], Offsets (&offsets)[kCount]) {
  if (rank == 0) return;
  Carry carry = axes->carry;
  const auto src_stride = static_cast<uint32_t>(axes->src), dst_stride = static_cast<uint32_t>(axes->dst);
  if (carry.multiplier == 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const Offsets more = offsets_of(axes, rank, first + places[k]);
      offsets[k].src += more.src, offsets[k].dst += more.dst;
    }
    return;
  }
  uint32_t rest[kCount], src[kCount], dst[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    rest[k] = static_cast<uint32_t>(first) + places[k];
    src[k] = rest[k] * src_stride, dst[k] = rest[k] * dst_stride;
  }
#pragma unroll 1
  for (int number = 1; number < rank; carry = axes[number++].carry) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      rest[k] = __umulhi(rest[k], carry.multiplier) >> carry.shift;
      src[k] += rest[k] * carry.src, dst[k] += rest[k] * carry.dst;
    }
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k)
    offsets[k].src += static_cast<int32_t>(src[k]), offsets[k].dst += static_cast<int32_t>(dst[k]);
}

// The batch of a strip kernel. When every record is tiny, one strip takes in `slice` members.
struct Members {
  int64_t count, slices;
  int slice;
};

// Members share a strip only if they `are_alike`: in their coefficients, and in having no total of their own.
inline Members members_for(int64_t members, int64_t largest_volume, bool are_alike) {
  const int64_t slice = are_alike ? std::clamp<int64_t>(kStrip / largest_volume, 1, members) : 1;
  return {members, ceil_div(members, slice), static_cast<int>(slice)};
}

// This unit's elements of strip `item` of a record: `first + places[k]`, of member `member + later[k]`.
struct Strip {
  int64_t member, first;
  uint32_t places[kStripDepth], later[kStripDepth];
  bool is_live[kStripDepth];

  __device__ __forceinline__ Strip(const Members& batch, int64_t slice, int64_t item, int64_t volume)
      : member(slice * batch.slice), first(item * kStrip), later{} {
    const auto length = static_cast<uint32_t>(min(volume - first, static_cast<int64_t>(kStrip)));
    const auto members = static_cast<uint32_t>(min(batch.count - member, static_cast<int64_t>(batch.slice)));
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      places[k] = k * kPlane + lane_index();
      is_live[k] = places[k] < length * members;
    }
    if (batch.slice == 1) return;
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      later[k] = places[k] / length;
      places[k] -= later[k] * length;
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
    throw Refusal("wrong_plane_size", concat("the stride kernels need planes of ", kPlane, " units."));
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
