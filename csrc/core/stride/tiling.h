// Cuts a large record into boxes that are read, and written, in long runs.
#pragma once

#include <span>
#include <vector>

#include "core/stride/layout.h"

namespace tensor0::stride {

// The numbers of `axes` from the fastest on `side` to the slowest. A stride of 0 counts as slowest.
std::vector<int> fastest_first(std::span<const Axis> axes, int64_t Axis::* side);

struct Tiling {
  std::vector<int64_t> extents;  // For each axis. At most two neither are 1 nor divide its length.
  std::vector<int> outer;        // The axes that take more than one tile, in the order to walk them.
  int64_t tiles;
};

// A tile holds at most `capacity` items. Starting a run is taken to cost as much as `run_cost` items.
Tiling choose_tiling(std::span<const Axis> axes, int64_t capacity, double run_cost,
                     int64_t items_per_transaction);

}  // namespace tensor0::stride
