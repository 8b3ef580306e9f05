#include "cuda/crew_size.h"

#include <algorithm>

#include "core/integer.h"

namespace tensor0::cuda {
namespace {

constexpr int64_t kMostPlanes = 16;
// The entries of the widest array that a thread has: the fewest, the most as a rule, and the most ever.
constexpr int64_t kFewestSlots = 4, kUsualSlots = 8, kMostSlots = 32;
// More than the usual must fit in this many registers, and unroll into this many operations.
constexpr int64_t kArrayRegisters = 96, kUnrolledOperations = 1200;
// Every plane repeats the work on scalars. All those repeats should be a small part of the work on arrays.
constexpr int64_t kArrayWorkPerRepeat = 4;
constexpr int64_t kStepOverhead = 30;

// The entries of the widest array that a path holds; 0 if it needs no crew.
int32_t widest_array(const Program& program, bool with_the_end) {
  int32_t widest = 0;
  for (int32_t number = program.begin(Section::start); number < program.begin(Section::finish); ++number) {
    const Instruction& in = program.instructions[number];
    if (is_marker(in.op) || program.reader(number) != number) continue;
    if (!with_the_end && program.is_in(Section::end, number)) continue;
    const bool uses_exchange = in.op == Op::product || (in.op == Op::scatter && !in.is_only_summed);
    const int32_t summed_entries = in.op == Op::scatter ? program.instructions[in.operands[0]].size : 1;
    const int32_t entries = in.is_only_summed ? summed_entries : in.size;
    if (entries > 1 || uses_exchange) widest = std::max(widest, entries);
  }
  return widest;
}

// About how many machine instructions one entry takes.
int64_t entry_cost(const Instruction& in) {
  if (in.op == Op::product) return in.slot;
  if (in.op == Op::gamma || in.op == Op::poisson) return 100;
  if (is_block_draw(in.op)) return 30;
  return in.op == Op::div || (in.op >= Op::sqrt && in.op <= Op::tanh) ? 10 : 1;
}

struct StepWork {
  int64_t on_scalars = kStepOverhead, on_arrays = 0;
  int64_t array_operations = 0, lasting_arrays = 1;
  bool has_matrix = false;

  explicit StepWork(const Program& program) {
    for (int32_t number = program.begin(Section::start); number < program.begin(Section::finish); ++number) {
      const Instruction& in = program.instructions[number];
      const auto is_in = [&](Section section) { return program.is_in(section, number); };
      if (is_marker(in.op) || program.reader(number) != number) continue;
      const bool is_array = in.size > 1 && !(in.op == Op::scatter && in.is_only_summed);
      array_operations += is_array;
      has_matrix |= is_array && in.op == Op::product;
      lasting_arrays += is_array && in.op == Op::set && is_in(Section::start);
      lasting_arrays += is_array && is_block_draw(in.op) && is_in(Section::step) ? 4 : 0;
      if (!is_in(Section::step) && !is_in(Section::step_back)) continue;
      (is_array || in.op == Op::product ? on_arrays : on_scalars) +=
          entry_cost(in) * (is_array ? in.size : 1);
    }
  }
};

}  // namespace

bool needs_crew(const Program& program) { return widest_array(program, true) > 0; }

CrewSize crew_size(const Program& program) {
  // The end runs once, which does not repay further planes that would each repeat every step.
  const int64_t widest = std::max(widest_array(program, false), 1);
  const StepWork work(program);
  const int64_t affordable =
      std::min(kArrayRegisters / work.lasting_arrays, kUnrolledOperations / (work.array_operations + 1));
  const int64_t most_slots = work.has_matrix ? kUsualSlots : std::clamp(affordable, kUsualSlots, kMostSlots);
  const int64_t useful_planes = ceil_div(work.on_arrays + 1, kArrayWorkPerRepeat * work.on_scalars);
  const int64_t wanted_slots = std::clamp(ceil_div(widest, useful_planes), kFewestSlots, most_slots);
  const int64_t slots = std::max(wanted_slots, ceil_div(widest, kMostPlanes));
  return {static_cast<int32_t>(ceil_div(widest, slots)), static_cast<int32_t>(most_slots)};
}

}  // namespace tensor0::cuda
