// A validated path program. docs/programs.md describes the text that it is read from.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/array_shapes.h"
#include "core/memos.h"
#include "core/opcodes.h"

namespace tensor0 {

inline constexpr int64_t kProgramVersion = 2;
inline constexpr int64_t kMaxInstructions = 1 << 18;
inline constexpr int64_t kMaxPorts = 200;
inline constexpr int64_t kMaxSlots = 1 << 16;
inline constexpr int64_t kMaxArraySize = 1 << 22;
inline constexpr int64_t kMaxEntries = 1 << 25;  // Of all instructions together.
inline constexpr int64_t kMaxLoopDepth = 2;
// An end with more sums than this adds them up in bulk.
inline constexpr int64_t kFewSums = 32;

// What a tensor holds for each batch member: one value; one for each step; one for each path and step; one
// for each path and stored grid point; or one for each path.
enum class Kind : uint8_t { param, curve, stream, path, payoff };
inline constexpr const char* kKindNames[] = {"param", "curve", "stream", "path", "payoff"};

// One input or output tensor.
struct Port {
  Kind kind;
  std::string name;
  int32_t width;  // The length of its component axis; 0 if it has none.

  int32_t rows() const { return width ? width : 1; }
  bool per_path() const { return kind >= Kind::stream; }
  bool has_positions() const { return kind != Kind::param && kind != Kind::payoff; }
};

// [Loops] A loop is one or more `carry`, then `loop`, a body, and a `next` for each carry in order. It turns
// while its first carry is above 0. The `slot` of `loop` is the number of that carry and its `row` that of
// the last `next`; the `slot` of a `next` is the number of its own carry.
struct Instruction {
  Op op;
  std::array<int32_t, 3> operands{};  // Numbers of earlier instructions.
  // The state, site, tape slot, sum or port that it names; the first entry of a slice; a product's depth.
  int32_t slot = 0;
  int32_t row = 0;   // The first component of that port; which factors of a product are turned.
  int32_t size = 1;  // The entries of its value. An effect has those of its operand.
  // Where its state, tape slot, sum or constants start, among the entries of all of that kind.
  int32_t offset = 0;
  // A product or scatter that only sums read. Executors add it to them without forming it for each path.
  bool is_only_summed = false;
  // The same for all paths, as it follows only invariants, `index` and `column`.
  bool is_uniform = false;
  // If not 0, this is a `where` that only sets a state, and this operand is the section's only read of that
  // state. It may be in a region, and if that is skipped its value is the state's.
  uint8_t kept_operand = 0;
  double value = 0;
};

// It is met where `value` is not 0, if it `holds`, and else where that is 0.
struct Condition {
  int32_t value;
  bool holds;

  auto operator<=>(const Condition&) const = default;
};

// The instructions from `begin` to before `end`; see [Regions] in regions.h.
struct Region {
  int32_t begin, end;
  Condition condition;
};

struct Program : Memos {
  std::string text;
  std::vector<Port> inputs, outputs;
  std::vector<Instruction> instructions;
  std::array<int32_t, kSectionCount + 1> section_starts{};
  std::vector<Region> regions;  // By their beginnings, with an outer one before those inside it.
  std::vector<double> numbers;  // Those of every `constants`.
  int32_t states = 0;
  // These count entries.
  int32_t state_entries = 0, sums = 0, observe_saves = 0, step_saves = 0;
  // Whether a path adds to some sum more than once, or to so many that tiles should share their sums.
  bool accumulates = false;
  // What the Python side needs to differentiate an adjoint again. Executors ignore it.
  std::string origin;

  int32_t begin(Section section) const { return section_starts[static_cast<int>(section)]; }
  int32_t end(Section section) const { return section_starts[static_cast<int>(section) + 1]; }
  bool is_invariant(int32_t number) const { return number < end(Section::setup); }
  bool is_in(Section section, int32_t number) const {
    return begin(section) <= number && number < end(section);
  }
  bool has_end() const { return begin(Section::end) < end(Section::end); }
  bool walks_back() const { return begin(Section::observe_back) < end(Section::start_back); }
  // Whether it has results that are made from sums over paths.
  bool finishes() const { return begin(Section::observe_back) < end(Section::finish); }

  bool has_loop() const {
    return std::ranges::any_of(instructions, [](const Instruction& in) { return in.op == Op::loop; });
  }

  // The instruction that computes the value of `number`, looking through markers.
  int32_t source(int32_t number) const {
    while (is_marker(instructions[number].op)) number = instructions[number].operands[0];
    return number;
  }

  int32_t operand(int32_t number, int i) const { return source(instructions[number].operands[i]); }

  // The regions that begin at `number`.
  std::span<const Region> regions_at(int32_t number) const {
    return {std::ranges::lower_bound(regions, number, {}, &Region::begin),
            std::ranges::upper_bound(regions, number, {}, &Region::begin)};
  }

  ProductShape shape(int32_t product) const {
    const Instruction& in = instructions[product];
    return product_shape(instructions[in.operands[0]].size, instructions[in.operands[1]].size, in.slot,
                         in.row);
  }

  // The instruction whose operands `number` reads: itself, unless it sums what is only summed.
  int32_t reader(int32_t number) const {
    const bool is_fused =
        instructions[number].op == Op::sum && instructions[operand(number, 0)].is_only_summed;
    return is_fused ? operand(number, 0) : number;
  }
};

// Parses and validates `text`. Executors trust the result: every operand and slot is in range and written
// before it is read, all sizes agree, and every output is stored exactly once.
std::shared_ptr<Program> read_program(std::string_view text);

// The program of `text` in the order in which it runs, with its regions. A bounded cache keeps it.
std::shared_ptr<const Program> load_program(std::string_view text);

}  // namespace tensor0
