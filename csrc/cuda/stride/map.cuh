// The two kernels of a MapPlan, for any operation.
//
// An operation has an Item type and Operands. `rule(member, coefficient)` gives what acts on one record of
// one member: whether it `reads()` the source and `fetches()` the base, and `apply(read, fetched)`. That is
// stored, unless the operation says in kSums that it is a Total to add up, for `finish` to take from each
// plane.
#pragma once

#include "core/stride/call.h"
#include "cuda/stride/map_plan.h"
#include "cuda/stride/work.cuh"

namespace tensor0::cuda {

inline constexpr int kTilePlanes = kTileUnits / kPlane;

// `base` has the strides of `dst`.
template <class Item>
struct Operands {
  const Item *src, *base;
  Item* dst;
  int64_t src_stride, dst_stride;
};

// An Item holds `packet` elements.
template <class Item>
Operands<Item> operands_of(const stride::Call& call, const char* base, int64_t packet) {
  return {reinterpret_cast<const Item*>(call.src.data), reinterpret_cast<const Item*>(base),
          reinterpret_cast<Item*>(call.dst.data), call.src.member_stride / packet,
          call.dst.member_stride / packet};
}

template <class Operation>
__global__ void __launch_bounds__(kTileUnits, 4)
    map_strips(const WorkList<SmallRecord> list, const DeviceAxis* axes, const Members batch,
               const Operation operation) {
  const auto& operands = operation.operands;
  for (int64_t work = plane_index(); work < list.items * batch.slices; work += plane_count()) {
    const int64_t slice = batch.slices > 1 ? work / list.items : 0, number = work - slice * list.items;
    int64_t item = number;
    const SmallRecord record = find_entry(list, item);
    const Strip strip(batch, slice, item, record.volume);
    const auto rule = operation.rule(strip.member, record.coefficient);
    Offsets offsets[kStripDepth];
    add_offsets(axes + record.first_axis, record.rank, strip.first, strip.places, offsets);
    if (batch.slice > 1) {
#pragma unroll
      for (int k = 0; k < kStripDepth; ++k) {
        offsets[k].src += strip.later[k] * operands.src_stride,
            offsets[k].dst += strip.later[k] * operands.dst_stride;
      }
    }
    const int64_t src = record.src_offset + strip.member * operands.src_stride;
    const int64_t dst = record.dst_offset + strip.member * operands.dst_stride;
    typename Operation::Item read[kStripDepth] = {}, fetched[kStripDepth] = {};
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (strip.is_live[k] && rule.reads()) read[k] = operands.src[src + offsets[k].src];
      if (strip.is_live[k] && rule.fetches()) fetched[k] = operands.base[dst + offsets[k].dst];
    }
    typename Operation::Total total{};
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      const auto result = rule.apply(read[k], fetched[k]);
      if constexpr (Operation::kSums) {
        total = total + result;
      } else if (strip.is_live[k]) {
        operands.dst[dst + offsets[k].dst] = result;
      }
    }
    if constexpr (Operation::kSums) operation.finish(slice, number, total);
  }
}

// One unit's elements of every tile of a record, in the order of one side.
template <class Item>
struct TileSide {
  static constexpr int kDepth = tile_depth(sizeof(Item));
  // Padding takes up to one slot for each plane's worth.
  static constexpr int kPadding = kDepth * kTilePlanes, kSlots = kDepth * kTileUnits + kPadding;

  int offsets[kDepth];
  unsigned slot_pairs[kDepth / 2];  // In bytes.
  unsigned live, outside[2];        // A bit for each element.

  __device__ __forceinline__ TileSide(const TileAxis* axes, const LargeRecord& record)
      : offsets{}, slot_pairs{}, live(0), outside{} {
    unsigned rest[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      // A place past the tile's end gets a slot of its own, so that shared memory needs no guards.
      const unsigned place = k * kTileUnits + threadIdx.x;
      const bool is_live = place < record.tile_volume;
      rest[k] = is_live ? place : 0;
      slot_pairs[k / 2] += is_live ? 0 : (place + kPadding) * in_pair(k);
      live |= is_live << k;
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
        slot_pairs[k / 2] += index * (axis.slot_stride * in_pair(k));
        past |= (index >= axis.remainder) << k;
      }
      if (axis.ragged == 0) outside[0] = past;
      if (axis.ragged == 1) outside[1] = past;
    }
  }

  static constexpr unsigned in_pair(int k) { return sizeof(Item) << k % 2 * 16; }

  // Adding the buffer first keeps the pairs from being unpacked ahead of the loop, into twice the registers.
  __device__ __forceinline__ Item& slot(Item* buffers, unsigned buffer, int k) const {
    static_assert(2 * kSlots * sizeof(Item) <= 0x10000);
    const unsigned pair = slot_pairs[k / 2] + buffer * (kSlots * in_pair(0) + kSlots * in_pair(1));
    return *reinterpret_cast<Item*>(reinterpret_cast<char*>(buffers) +
                                    __byte_perm(pair, 0, k % 2 ? 0x4432 : 0x4410));
  }

  // `edges` has a bit for each ragged axis along which the tile is the last.
  __device__ __forceinline__ unsigned mask(unsigned edges) const {
    return live & ~(edges & 1 ? outside[0] : 0) & ~(edges & 2 ? outside[1] : 0);
  }

  // Elements outside `mask` repeat the tile's first. The compiler would wait for each guarded load in turn.
  __device__ __forceinline__ void load(Item (&values)[kDepth], const Item* tile, unsigned mask) const {
#pragma unroll
    for (int k = 0; k < kDepth; ++k) values[k] = *shifted(tile, mask >> k & 1 ? offsets[k] : 0);
  }
};

// Each lane of a plane places one of the item's tiles, and hands it round when its turn comes.
struct TilePlace {
  int64_t src, dst;
  unsigned edges;

  static __device__ __forceinline__ TilePlace of(int64_t tile, const DeviceAxis* axes,
                                                 const LargeRecord& record) {
    TilePlace place = {record.src_offset, record.dst_offset, 0};
#pragma unroll 1
    for (int number = 0; number < record.outer_rank; ++number) {
      const DeviceAxis axis = axes[record.first_outer_axis + number];
      const int64_t index = take_index(tile, axis);
      place.src += index * axis.src;
      place.dst += index * axis.dst;
      if (index != axis.size - 1) continue;
      place.edges |= (number == record.ragged_outer_axes[0]) | (number == record.ragged_outer_axes[1]) << 1;
    }
    return place;
  }
};

template <class Operation>
__global__ void __launch_bounds__(kTileUnits, kTileCubesPerWorker)
    map_tiles(const WorkList<LargeRecord> list, const DeviceAxis* axes, const TileAxis* tile_axes,
              const int64_t members, const Operation operation) {
  using Item = typename Operation::Item;
  using Side = TileSide<Item>;
  // Turns alternate between two buffers, so one barrier a turn is enough.
  __shared__ Item buffers[2 * Side::kSlots];
  unsigned buffer = 0;
  const auto& operands = operation.operands;
  for (int64_t work = blockIdx.x; work < list.items * members; work += gridDim.x) {
    const int64_t member = members > 1 ? work / list.items : 0, number = work - member * list.items;
    int64_t item = number;
    const LargeRecord record = find_entry(list, item);
    const int64_t tile = item + (item / record.band * (record.turns - 1) + lane_index()) * record.band;
    const int tiles = __popc(__ballot_sync(kWholePlane, lane_index() < record.turns && tile < record.tiles));
    TilePlace place = TilePlace::of(tile, axes, record);
    place.src += member * operands.src_stride, place.dst += member * operands.dst_stride;
    const auto rule = operation.rule(member, record.coefficient);
    const Side reading(tile_axes + record.first_tile_axis, record);

    Item read[Side::kDepth] = {};
    const auto start_reading = [&](int turn) {
      const unsigned mask = reading.mask(__shfl_sync(kWholePlane, place.edges, turn));
      const Item* const src = operands.src + __shfl_sync(kWholePlane, place.src, turn);
      if (rule.reads() && turn < tiles) reading.load(read, src, mask);
    };
    start_reading(0);
    const Side writing(tile_axes + record.first_tile_axis + record.tile_rank, record);
    typename Operation::Total total{};
#pragma unroll 1
    for (int turn = 0; turn < tiles; ++turn) {
      const int64_t dst = __shfl_sync(kWholePlane, place.dst, turn);
      const unsigned mask = writing.mask(__shfl_sync(kWholePlane, place.edges, turn));
      Item fetched[Side::kDepth] = {};
      buffer ^= 1;
      if (rule.fetches()) writing.load(fetched, operands.base + dst, mask);
#pragma unroll
      for (int k = 0; k < Side::kDepth; ++k) reading.slot(buffers, buffer, k) = read[k];
      start_reading(turn + 1);  // The next tile is on its way while this one is written.
      __syncthreads();
#pragma unroll
      for (int k = 0; k < Side::kDepth; ++k) {
        const auto result = rule.apply(writing.slot(buffers, buffer, k), fetched[k]);
        if constexpr (Operation::kSums) {
          if (mask >> k & 1) total = total + result;
        } else {
          Item* const address = shifted(operands.dst + dst, writing.offsets[k]);
          if (mask >> k & 1) *address = result;
        }
      }
    }
    if constexpr (Operation::kSums) {
      operation.finish(member, operation.first_of_tiles + number * kTilePlanes + threadIdx.x / kPlane, total);
    }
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
    const Members batch = members_for(members, plan.largest_small, operation.members_are_alike());
    launch_planes(queue, plan.small.items() * batch.slices, map_strips<Operation>, plan.small.in(table), axes,
                  batch, operation);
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
