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

// [Chains] A cheap operation takes less time than moving its operands and its result through the cache. So
// neighbouring cheap operations make a chain, which hands each result to the next operation in the
// processor's own vector registers. A chain ends at the first operation that is not part of one.
//
// Without optimisation each link takes a stack frame, which this bounds.
inline constexpr int32_t kLongestChain = 128;

// The math opcodes come first, with the numbers that they have as an Op. "The block" is the four registers
// from `place` on.
enum class Action : uint8_t {
#define X(name, operands) name,
  TENSOR0_MATH_OPCODES(X)
#undef X
      copy,
  pick,       // This step's draw, from the block.
  load,       // From the staging registers that start at `place`.
  restore,    // From slot `place` of the tape.
  store,      // To the staging registers that start at `place`.
  save,       // To slot `place` of the tape.
  index,      // Gives a shared entry.
  column,     // Gives a shared entry.
  draw,       // Fills the block with the `law` at `site`, at the first of every four steps.
  expire,     // Marks the block as out of date, at the first of every four steps.
  draw_late,  // Fills the block if it has that mark.
  gather,     // From the `place` shared entries that start at `site`.
  skip,       // Jumps over `place` operations, unless in some lane `operand != 0` is `site`.
  lookup,     // From input `site`, which has `place` rows.
  gamma,
  poisson,
  // The operand is the condition, and the body is the next `place` operations. The `site` after those are not
  // run, but name what outlives a turn: the register at their `place`, or if their `site` is 4 the block.
  loop,
  next,  // The second operand where the first is above 0, and else the third.
  stop,  // Only ends a chain.
};

// An operand is a register of each path's `own` values, or an entry that all paths share, or the result that
// the chain has at hand.
enum class Source : uint8_t { none, own, shared, latest };

struct Operation {
  Action action;
  Source sources[3] = {};
  uint16_t form = 0;  // The action and the sources as one number.
  bool writes_register = true;
  Op law = Op::uniform;
  int32_t result = 0;
  int32_t operands[3] = {};
  int32_t place = 0;
  uint32_t site = 0;
};

// The vector kernels share these with the rest; see [One copy per instruction set] in simd/vector.h.
#define TENSOR0_RULE [[gnu::always_inline]] constexpr

TENSOR0_RULE bool is_math(Action action) { return action < Action::copy; }

TENSOR0_RULE bool is_cheap_math(Action action) {
  return action <= Action::exp || (action >= Action::lt && action <= Action::where);
}

TENSOR0_RULE size_t operand_count(Action action) {
  if (is_math(action)) return kOps[static_cast<int>(action)].operands;
  if (action == Action::poisson || action == Action::next) return action == Action::next ? 3 : 2;
  return action == Action::copy || action == Action::store || action == Action::save ||
         (action >= Action::gather && action <= Action::loop);
}

// Whether `action` takes operands that are shared. The others need registers.
TENSOR0_RULE bool reads_shared(Action action) {
  return is_math(action) ? is_cheap_math(action) : action <= Action::skip;
}

// Whether the result is a shared entry. It is for what can be computed once, from shared entries alone.
TENSOR0_RULE bool gives_shared(const Operation& operation) {
  for (const Source source : operation.sources) {
    if (source != Source::none && source != Source::shared) return false;
  }
  const Action action = operation.action;
  return is_cheap_math(action) || action == Action::gather || action == Action::index ||
         action == Action::column;
}

TENSOR0_RULE bool gives_latest(const Operation& operation) {
  const Action action = operation.action;
  return is_math(action) ? is_cheap_math(action) && !gives_shared(operation) : action <= Action::restore;
}

TENSOR0_RULE bool is_chained(const Operation& operation) {
  const bool needs_all_lanes = operation.action == Action::gather || operation.action == Action::skip;
  return needs_all_lanes ? operation.sources[0] == Source::shared : reads_shared(operation.action);
}

TENSOR0_RULE bool may_leave_chain(const Operation& operation) {
  return !is_chained(operation) || operation.action == Action::draw || operation.action == Action::draw_late;
}

inline constexpr int kForms = (static_cast<int>(Action::stop) + 1) * 27;

TENSOR0_RULE uint16_t form_of(const Operation& operation) {
  int form = static_cast<int>(operation.action);
  for (const Source source : operation.sources) form = 3 * form + static_cast<int>(source) % 3;
  return static_cast<uint16_t>(form);
}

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
  void* shared = nullptr;  // The entries that all paths share.
  Member member = {};
  uint32_t path_stride = 1;     // From the path of one lane to that of the next.
  int64_t column = 0;           // Among the stored points.
  int64_t step = 0;             // Inside a loop, where `index` counts turns, this is still the step.
  const char* lanes = nullptr;  // Inside a loop: the lane in which each path started.
};

}  // namespace tensor0::cpu
