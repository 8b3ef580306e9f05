// The two kernels of a MapPlan, for any operation.
//
// An operation has an Item type, and `bind(member, coefficient)` gives what acts on one record of one member:
// `read(src offset)`, `fetch(dst offset)` for what is there already, and `apply(dst offset, read, fetched,
// total)`. One that sums says so in kSums, and `finish` then takes the total of each plane.
#pragma once

#include "core/stride/call.h"
#include "cuda/stride/map_plan.h"
#include "cuda/stride/work.cuh"

namespace tensor0::cuda {

inline constexpr int kTilePlanes = kTileUnits / kPlane;

struct NoTotal {};

template <class Operation>
__global__ void __launch_bounds__(kTileUnits)
    map_strips(const WorkList<SmallRecord> list, const DeviceAxis* axes, const Members batch,
               const Operation operation) {
  for (int64_t work = plane_index(); work < list.items * batch.slices(); work += plane_count()) {
    const int64_t slice = batch.count > 1 ? work / list.items : 0, number = work - slice * list.items;
    int64_t item = number;
    const SmallRecord record = find_entry(list, item);
    const Strip strip(batch, slice, item, record.volume);
    int64_t src[kStripDepth] = {}, dst[kStripDepth] = {};
    add_offsets(axes + record.first_axis, record.rank, strip.numbers, src, dst);
    typename Operation::Item read[kStripDepth], fetched[kStripDepth];
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (!strip.is_live[k]) continue;
      const auto bound =
          operation.bind(strip.members[k], record.coefficient, record.src_offset, record.dst_offset);
      read[k] = bound.read(src[k]);
      fetched[k] = bound.fetch(dst[k]);
    }
    typename Operation::Total total{};
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (!strip.is_live[k]) continue;
      operation.bind(strip.members[k], record.coefficient, record.src_offset, record.dst_offset)
          .apply(dst[k], read[k], fetched[k], total);
    }
    if constexpr (Operation::kSums) operation.finish(slice, number, total);
  }
}

// One unit's elements of every tile of a record, in the order of one side.
template <int kDepth>
struct TileSide {
  int offsets[kDepth];
  unsigned slot_pairs[kDepth / 2];
  unsigned live, outside[2];  // A bit for each element.

  __device__ __forceinline__ TileSide(const TileAxis* axes, const LargeRecord& record)
      : offsets{}, slot_pairs{}, live(0), outside{} {
    unsigned rest[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const unsigned place = k * kTileUnits + threadIdx.x;
      rest[k] = place < record.tile_volume ? place : 0;
      live |= (place < record.tile_volume) << k;
    }
#pragma unroll 1
    for (int number = 0; number < record.tile_rank; ++number) {
      const TileAxis axis = axes[number];
      unsigned past = 0;
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const unsigned quotient = __umulhi(rest[k], axis.reciprocal);
        const int index = rest[k] - quotient * axis.extent;
        rest[k] = quotient;
        offsets[k] += index * axis.stride;
        slot_pairs[k / 2] += index * (static_cast<unsigned>(axis.slot_stride) << k % 2 * 16);
        past |= (index >= axis.remainder) << k;
      }
      if (axis.ragged == 0) outside[0] = past;
      if (axis.ragged == 1) outside[1] = past;
    }
  }

  __device__ __forceinline__ unsigned slot(int k) const {
    return k % 2 ? slot_pairs[k / 2] >> 16 : slot_pairs[k / 2] & 0xFFFF;
  }
  // `edges` has a bit for each ragged axis along which the tile is the last.
  __device__ __forceinline__ unsigned mask(unsigned edges) const {
    return live & ~(edges & 1 ? outside[0] : 0) & ~(edges & 2 ? outside[1] : 0);
  }
};

// Each lane of a plane places one of the item's tiles, and hands it round when its turn comes.
struct TilePlace {
  int64_t src, dst;
  unsigned edges;

  static __device__ __forceinline__ TilePlace of(int64_t tile, const DeviceAxis* axes,
                                                 const LargeRecord& record) {
    TilePlace place = {record.src_offset, record.dst_offset, 0};
    for (int number = 0; number < record.outer_rank; ++number) {
      const DeviceAxis axis = axes[record.first_outer_axis + number];
      const int64_t index = take_index(tile, axis);
      place.src += index * axis.src;
      place.dst += index * axis.dst;
      if (index == axis.size - 1)
        place.edges |= (number == record.ragged_outer_axes[0]) | (number == record.ragged_outer_axes[1]) << 1;
    }
    return place;
  }
};

template <class Operation>
__global__ void __launch_bounds__(kTileUnits, 2)
    map_tiles(const WorkList<LargeRecord> list, const DeviceAxis* axes, const TileAxis* tile_axes,
              const int64_t members, const Operation operation) {
  using Item = typename Operation::Item;
  constexpr int kDepth = tile_depth(sizeof(Item));
  __shared__ Item slots[kDepth * kTileUnits / kPlane * (kPlane + 1)];
  for (int64_t work = blockIdx.x; work < list.items * members; work += gridDim.x) {
    const int64_t member = members > 1 ? work / list.items : 0, number = work - member * list.items;
    int64_t item = number;
    const LargeRecord record = find_entry(list, item);
    const int64_t tile = item + lane_index() * record.items;
    const int tiles = __popc(__ballot_sync(kWholePlane, tile < record.tiles));
    const TilePlace place = TilePlace::of(tile, axes, record);
    const TileSide<kDepth> reading(tile_axes + record.first_tile_axis, record);

    Item read[kDepth];
    const auto start_reading = [&](int turn) {
      const auto bound =
          operation.bind(member, record.coefficient, __shfl_sync(kWholePlane, place.src, turn), 0);
      const unsigned mask = reading.mask(__shfl_sync(kWholePlane, place.edges, turn));
#pragma unroll
      for (int k = 0; k < kDepth; ++k) read[k] = mask >> k & 1 ? bound.read(reading.offsets[k]) : Item{};
    };
    start_reading(0);
    const TileSide<kDepth> writing(tile_axes + record.first_tile_axis + record.tile_rank, record);
    typename Operation::Total total{};
#pragma unroll 1
    for (int turn = 0; turn < tiles; ++turn) {
      const auto bound =
          operation.bind(member, record.coefficient, 0, __shfl_sync(kWholePlane, place.dst, turn));
      const unsigned mask = writing.mask(__shfl_sync(kWholePlane, place.edges, turn));
      Item fetched[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) fetched[k] = mask >> k & 1 ? bound.fetch(writing.offsets[k]) : Item{};
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        if (reading.live >> k & 1) slots[reading.slot(k)] = read[k];
      }
      __syncthreads();
      // The next tile is on its way while this one is written.
      if (turn + 1 < tiles) start_reading(turn + 1);
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const Item value = slots[writing.slot(k)];
        if (mask >> k & 1) bound.apply(writing.offsets[k], value, fetched[k], total);
      }
      __syncthreads();
    }
    if constexpr (Operation::kSums)
      operation.finish(member, operation.first_of_tiles + number * kTilePlanes + threadIdx.x / kPlane, total);
  }
}

template <class Operation>
void launch_map(const MapPlan& plan, int64_t members, const Operation& operation, const Queue& queue) {
  if (plan.shares.empty()) return;
  const char* table = plan.table.on(queue);
  const auto* axes = reinterpret_cast<const DeviceAxis*>(table + plan.axes_place);
  if (plan.large.items()) {
    const auto* tile_axes = reinterpret_cast<const TileAxis*>(table + plan.tile_axes_place);
    launch_cubes(queue, plan.large.items() * members, kTileUnits, map_tiles<Operation>, plan.large.in(table),
                 axes, tile_axes, members, operation);
  }
  if (plan.small.items()) {
    const Members batch = members_for(members, Operation::kSums ? kStrip : plan.largest_small);
    launch_planes(queue, plan.small.items() * batch.slices(), map_strips<Operation>, plan.small.in(table),
                  axes, batch, operation);
  }
}

// Some records of a layout, with the plans made for them. `name` tells such sets apart.
struct RecordSet {
  const stride::Layout& layout;
  std::span<const stride::Record* const> records;
  int64_t name;

  static RecordSet all_of(const stride::Layout& layout) {
    return {layout,
            layout.memo<std::vector<const stride::Record*>>({},
                                                            [&] {
                                                              std::vector<const stride::Record*> records;
                                                              for (const stride::Record& record :
                                                                   layout.records) {
                                                                if (record.volume())
                                                                  records.push_back(&record);
                                                              }
                                                              return records;
                                                            }),
            0};
  }

  // How many elements can move as one: what the records, the storages and the device's loads all allow.
  int64_t packet(const stride::Call& call, const char* base, int64_t item_bytes, const Queue& queue) const {
    int64_t bits = layout.memo<int64_t>({name}, [&] { return widest_packet(records); }) |
                   hardware(queue.device).vector_ceiling(item_bytes);
    for (const char* data :
         {static_cast<const char*>(call.src.data), static_cast<const char*>(call.dst.data), base}) {
      bits |= reinterpret_cast<intptr_t>(data) / item_bytes;
    }
    if (call.members > 1) bits |= call.src.member_stride | call.dst.member_stride;
    return bits & -bits;
  }

  const MapPlan& plan(int64_t packet, int64_t item_bytes, const Queue& queue) const {
    return layout.memo<MapPlan>({name, packet << 8 | item_bytes, queue.device}, [&] {
      return MapPlan(records, packet, packet * item_bytes, hardware(queue.device));
    });
  }
};

}  // namespace tensor0::cuda
