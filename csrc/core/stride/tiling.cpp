#include "core/stride/tiling.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "core/integer.h"

namespace tensor0::stride {
namespace {

// What an empty place in a tile costs, beside the 2 of reading and writing an item.
constexpr double kIdleCost = 0.5;
// What is left of the cost of a run that shares no line with its neighbours.
constexpr double kAlignedCost = 0.6;

struct Box {
  std::span<const Axis> axes;
  std::vector<int64_t> extents = std::vector<int64_t>(axes.size(), 1);
  int64_t volume = 1;

  // Takes whole axes in `order`, and then as much of the next as `limit` allows, in even pieces.
  void grow(const std::vector<int>& order, int64_t limit, int64_t alignment) {
    for (const int axis : order) {
      const int64_t size = axes[axis].size, others = volume / extents[axis], room = limit / others;
      int64_t extent = size;
      if (room < size) {
        extent = ceil_div(size, ceil_div(size, std::max<int64_t>(room, 1)));
        if (round_up(extent, alignment) <= room) extent = round_up(extent, alignment);
      }
      extents[axis] = std::max(extents[axis], extent);
      volume = others * extents[axis];
      if (extents[axis] < size) return;
      alignment /= std::gcd(alignment, size);
    }
  }

  // The mean length of the pieces in which `order` walks the tile.
  double run(const std::vector<int>& order) const {
    double length = 1;
    for (const int axis : order) {
      length *= static_cast<double>(axes[axis].size) / ceil_div(axes[axis].size, extents[axis]);
      if (extents[axis] < axes[axis].size) break;
    }
    return length;
  }

  // Whether, from an aligned start, every such piece on `side` is made of whole lines.
  bool is_aligned(const std::vector<int>& order, int64_t Axis::* side, int64_t line) const {
    int64_t length = 1;
    for (const int axis : order) {
      const int64_t stride = axes[axis].*side;
      const bool continues = stride == length;
      if (continues) length *= extents[axis];
      if ((continues ? length * (extents[axis] < axes[axis].size) : stride) % line) return false;
    }
    return true;
  }

  int64_t tiles() const {
    int64_t count = 1;
    for (size_t axis = 0; axis < axes.size(); ++axis) count *= ceil_div(axes[axis].size, extents[axis]);
    return count;
  }
};

}  // namespace

std::vector<int> fastest_first(std::span<const Axis> axes, int64_t Axis::* side) {
  std::vector<int> order(axes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int axis) { return static_cast<uint64_t>(std::abs(axes[axis].*side) - 1); });
  return order;
}

Tiling choose_tiling(std::span<const Axis> axes, const TileCosts& costs) {
  const int64_t capacity = costs.capacity;
  const std::vector<int> reading = fastest_first(axes, &Axis::src), writing = fastest_first(axes, &Axis::dst);
  Tiling best{};
  double least = std::numeric_limits<double>::infinity();
  for (int64_t read_run = 1; read_run <= capacity;
       read_run += std::max<int64_t>(std::bit_floor<uint64_t>(read_run) / 4, 1)) {
    Box box{axes};
    box.grow(reading, read_run, costs.transaction);
    box.grow(writing, capacity, costs.transaction);
    box.grow(reading, capacity, costs.transaction);
    const double places_per_item = static_cast<double>(box.tiles()) * capacity / volume_of(axes);
    const auto starts = [&](const std::vector<int>& order, int64_t Axis::* side) {
      return (box.is_aligned(order, side, costs.line) ? kAlignedCost : 1) / box.run(order);
    };
    const double cost = costs.read_run * starts(reading, &Axis::src) +
                        costs.write_run * starts(writing, &Axis::dst) + kIdleCost * places_per_item;
    if (cost < least) least = cost, best = {box.extents, {}, box.tiles()};
  }
  for (const int axis : writing) {
    if (best.extents[axis] < axes[axis].size) best.outer.push_back(axis);
  }
  return best;
}

}  // namespace tensor0::stride
