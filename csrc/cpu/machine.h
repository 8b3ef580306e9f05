// The register machine that runs a section of a program across a tile of paths.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/channel.h"
#include "core/opcodes.h"
#include "core/philox.h"

namespace tensor0::cpu {

// A register holds one value for each path of a tile. A few dozen of them fit in the first-level cache.
inline constexpr int64_t kRegisterBytes = 512;
// Registers are padded to two of the widest vectors of any instruction set.
inline constexpr int64_t kRegisterAlignment = 128;
// Tensors are read and written through staging registers, this many positions at a time.
inline constexpr int64_t kStagedPositions = 32;

// `result` and `operands` number registers, with these exceptions. `set` is a plain copy. `load` reads, and
// `store` writes, the staging registers that start at `place`. `save` and `restore` use slot `place` of
// the tape. A block draw keeps its four values in the registers that start at `place`. `lookup` reads input
// `site`, which has `place` rows, and `gather` the `place` shared entries from `site` on. The operand of
// `loop` is its condition, and its body the next `place` operations. The `site` after those are not run, but
// name what outlives a turn: a `carry` its result, and a `uniform` its block. `next` gives its second operand
// where that condition holds, and else its third.
struct Operation {
  Op op;
  int32_t result;
  int32_t operands[3];
  int32_t place;
  uint32_t site;
};

struct Tile {
  char* registers;
  int64_t pitch;  // Bytes from one register, or tape slot, to the next.
  int64_t bytes;  // Those that are computed: all, but for a loop that has gathered its paths at the front.
  char* tape;     // The slots of this position.
  int64_t stage;  // This position among the staging registers.
  int64_t index;  // The grid point, or the step that leaves it.
  bool refill;    // Whether `index` has entered a new block of four steps.
  uint64_t first_path;
  PhiloxKey key;
  const Channel* inputs = nullptr;
  const void* shared = nullptr;  // The entries that all paths share.
  Member member = {};
  uint32_t path_stride = 1;     // From the path of one lane to that of the next.
  int64_t column = 0;           // Among the stored points.
  int64_t step = 0;             // Inside a loop, where `index` counts turns, this is still the step.
  const char* lanes = nullptr;  // Inside a loop: the lane in which each path started.
};

}  // namespace tensor0::cpu
