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

// What a device's memory asks of a tile. All are in items.
struct TileCosts {
  int64_t capacity, transaction, line;
  double read_run, write_run;  // Starting a run costs as much as moving this many items.
};

Tiling choose_tiling(std::span<const Axis> axes, const TileCosts& costs);

}  // namespace tensor0::stride
