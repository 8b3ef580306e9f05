#include "cuda/stride/map_plan.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/stride/tiling.h"

namespace tensor0::cuda {
namespace {

using stride::Axis;
using stride::Record;

// Device memory is only at full speed on runs of a few times this. A write also pays for its ragged ends.
constexpr double kReadRunBytes = 96, kWriteRunBytes = 144;
constexpr int64_t kLineBytes = 128;
// A cube works out its offsets once for all its tiles, but too few cubes would finish unevenly.
constexpr int64_t kWavesOfCubes = 3;
// A record with fewer tiles than this would not repay working out those offsets.
constexpr int64_t kFewestTiles = 8;
// Runs this long, of full-width packets, gain nothing from shared memory.
constexpr int64_t kStraightRunBytes = 64;

Record in_packets(Record record, int64_t packet) {
  if (packet == 1) return record;
  record.src_offset /= packet, record.dst_offset /= packet;
  for (Axis& axis : std::span(record.axes).first(record.axes.size() - 1))
    axis.src /= packet, axis.dst /= packet;
  if ((record.axes.back().size /= packet) == 1) record.axes.pop_back();
  return record;
}

bool is_straight(const Record& record, int64_t item_bytes, const Hardware& hardware) {
  const Axis& run = record.axes.back();
  return hardware.load_values(item_bytes) == 1 && run.src == 1 && run.dst == 1 &&
         run.size * item_bytes >= kStraightRunBytes;
}

// Gives the number of items. A band is as wide as the cubes that run together, so that both the tiles of one
// turn and those of the next are neighbours, and lines that they share are still in cache.
int64_t share_tiles(LargeRecord& record, int64_t turns, const Hardware& hardware) {
  const int64_t band =
      std::min(ceil_div(record.tiles, turns), kTileCubesPerWorker * hardware.workers().value_or(1));
  record.band = static_cast<int32_t>(band), record.turns = static_cast<int32_t>(turns);
  return record.tiles / (band * turns) * band + std::min(record.tiles % (band * turns), band);
}

// Offsets within a tile are 32-bit.
bool has_short_reach(const Record& record, const stride::Tiling& tiling) {
  int64_t reach = 0;
  for (size_t axis = 0; axis < record.axes.size(); ++axis) {
    reach += (tiling.extents[axis] - 1) * std::max(std::abs(record.axes[axis].src), record.axes[axis].dst);
  }
  return reach < std::numeric_limits<int32_t>::max();
}

// Shared memory holds a plane's worth of the destination's fastest axes, then the others in the source's
// order at an odd pitch. Neighbouring units then use different banks on the way in and on the way out.
std::vector<int32_t> slot_strides(const stride::Tiling& tiling, const std::vector<int>& reading,
                                  const std::vector<int>& writing) {
  std::vector<int32_t> strides(reading.size(), 0);
  int64_t stride = 1;
  const auto place = [&](int axis) {
    if (strides[axis]) return;
    strides[axis] = static_cast<int32_t>(stride);
    stride *= tiling.extents[axis];
  };
  for (size_t k = 0; k < writing.size() && stride < kPlane; ++k) place(writing[k]);
  stride |= 1;
  std::ranges::for_each(reading, place);
  return strides;
}

LargeRecord describe_large(const Record& record, const stride::Tiling& tiling, std::vector<DeviceAxis>& axes,
                           std::vector<TileAxis>& tile_axes) {
  LargeRecord large = {record.src_offset,
                       record.dst_offset,
                       tiling.tiles,
                       0,
                       0,
                       0,
                       static_cast<int32_t>(tiling.outer.size()),
                       static_cast<int32_t>(tile_axes.size()),
                       0,
                       {-1, -1},
                       1,
                       static_cast<int32_t>(record.coefficient)};
  std::vector<Axis> outer;
  std::vector<int32_t> ragged(record.axes.size(), -1);
  int32_t ragged_count = 0;
  for (const int number : tiling.outer) {
    const Axis& axis = record.axes[number];
    const int64_t extent = tiling.extents[number];
    if (axis.size % extent)
      large.ragged_outer_axes[ragged[number] = ragged_count++] = static_cast<int32_t>(outer.size());
    outer.insert(outer.begin(), {ceil_div(axis.size, extent), axis.src * extent, axis.dst * extent});
  }
  large.first_outer_axis = append_axes(axes, outer);

  const std::vector<int> reading = fastest_first(record.axes, &Axis::src),
                         writing = fastest_first(record.axes, &Axis::dst);
  const std::vector<int32_t> slots = slot_strides(tiling, reading, writing);
  for (const auto& [order, side] : {std::pair(&reading, &Axis::src), std::pair(&writing, &Axis::dst)}) {
    for (const int number : *order) {
      const auto extent = static_cast<int32_t>(tiling.extents[number]);
      if (extent == 1) continue;
      const Axis& axis = record.axes[number];
      tile_axes.push_back({extent, static_cast<int32_t>(axis.*side), slots[number], UINT32_MAX / extent + 1,
                           ragged[number], static_cast<int32_t>(axis.size % extent)});
      if (order == &reading) large.tile_volume *= extent, ++large.tile_rank;
    }
  }
  return large;
}

}  // namespace

int64_t widest_packet(std::span<const Record* const> records) {
  int64_t bits = 16;
  for (const Record* record : records) {
    if (record->axes.empty() || record->axes.back().src != 1 || record->axes.back().dst != 1) return 1;
    bits |= record->src_offset | record->dst_offset | record->axes.back().size;
    for (const Axis& axis : std::span(record->axes).first(record->axes.size() - 1))
      bits |= axis.src | axis.dst;
  }
  return bits & -bits;
}

MapPlan::MapPlan(std::span<const Record* const> records, int64_t packet, int64_t item_bytes,
                 const Hardware& hardware) {
  const int64_t capacity = kTileUnits * tile_depth(item_bytes);
  const bool has_tiles = hardware.cube_dim_1d(kTileUnits) == kTileUnits &&
                         hardware.shared_memory_budget() >= 3 * capacity * item_bytes;
  int64_t volume = 0;
  for (const Record* record : records) volume += record->volume() / packet;
  const stride::TileCosts costs = {capacity, std::max<int64_t>(hardware.transaction_bytes() / item_bytes, 1),
                                   kLineBytes / item_bytes, kReadRunBytes / item_bytes,
                                   kWriteRunBytes / item_bytes};
  const int64_t turns = std::clamp<int64_t>(
      volume / capacity / (kWavesOfCubes * hardware.cubes_to_fill(kTileUnits).value_or(1)), 1, kPlane);

  std::vector<DeviceAxis> axes;
  std::vector<TileAxis> tile_axes;
  for (const Record* given : records) {
    const Record record = in_packets(*given, packet);
    if (has_tiles && record.volume() >= kFewestTiles * capacity &&
        !is_straight(record, item_bytes, hardware)) {
      const stride::Tiling tiling = choose_tiling(record.axes, costs);
      if (has_short_reach(record, tiling)) {
        LargeRecord entry = describe_large(record, tiling, axes, tile_axes);
        const int64_t items = share_tiles(entry, turns, hardware);
        shares.push_back({record.coefficient, true, large.items(), items});
        large.add(entry, items);
        continue;
      }
    }
    shares.push_back({record.coefficient, false, small.items(), ceil_div(record.volume(), kStrip)});
    small.add({record.src_offset, record.dst_offset, record.volume(), append_axes(axes, record.axes),
               static_cast<int32_t>(record.axes.size()), static_cast<int32_t>(record.coefficient)},
              shares.back().items);
    largest_small = std::max(largest_small, record.volume());
  }
  small.move_to(table);
  large.move_to(table);
  axes_place = table.append(axes);
  tile_axes_place = table.append(tile_axes);
}

}  // namespace tensor0::cuda
