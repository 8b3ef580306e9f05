#include "cpu/scalar_machine.h"

#include <numeric>

namespace tensor0::cpu {

void ScalarMachine::run(Section section, Member member, const double* totals) const {
  for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
    if (info(program_.instructions[number].op).operands == 0) read_leaf(number, member, totals);
  }
  const Tile line{registers_, kRegisterAlignment, kRegisterAlignment, nullptr, 0, 0, false, 0, {}};
  run_section(code_[section], true, line, kernels(),
              [&](const Crossing& found) { cross(found.instruction); });
  for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
    const Instruction& in = program_.instructions[number];
    if (in.op != Op::store) continue;
    const Channel& output = call_.outputs[in.slot];
    const double* const from = entries(program_.operand(number, 0));
    double* const to = static_cast<double*>(output.data) + output.start_of(member) + in.row * output.row;
    for (int32_t e = 0; e < in.size; ++e) to[e * output.row] = from[e];
  }
}

void ScalarMachine::read_leaf(int32_t number, Member member, const double* totals) const {
  const Instruction& in = program_.instructions[number];
  double* const to = entries(number);
  if (in.op == Op::constant) std::fill_n(to, in.size, in.value);
  if (in.op == Op::constants) std::copy_n(&program_.numbers[in.offset], in.size, to);
  if (in.op == Op::range) std::iota(to, to + in.size, 0.0);
  if (in.op == Op::steps) *to = static_cast<double>(call_.steps);
  if (in.op == Op::total) std::copy_n(totals + in.offset, in.size, to);
  if (in.op == Op::param) {
    const Channel& input = call_.inputs[in.slot];
    for (int64_t e = 0; e < in.size; ++e) {
      const int64_t offset = input.start_of(member) + (in.row + e) * input.row;
      to[e] = input.is_double ? static_cast<double*>(input.data)[offset]
                              : static_cast<float*>(input.data)[offset];
    }
  }
  complete_last_line(number);
}

void ScalarMachine::cross(int32_t number) const {
  const Instruction& in = program_.instructions[number];
  const auto view = [&](int32_t value) { return ArrayView<double>{entries(value), 1, 0}; };
  const int32_t first = program_.operand(number, 0), first_size = program_.instructions[first].size;
  const int32_t second = in.op == Op::slice ? first : program_.operand(number, 1);
  double* const to = entries(number);
  if (in.op == Op::slice) std::copy_n(entries(first) + in.slot, in.size, to);
  if (in.op == Op::join)
    std::copy_n(entries(second), in.size - first_size, std::copy_n(entries(first), first_size, to));
  if (in.op == Op::gather) arrays_.gather(view(number), in.size, view(first), first_size, view(second));
  if (in.op == Op::product) arrays_.multiply(view(number), view(first), view(second), program_.shape(number));
  if (in.op == Op::scatter) {
    std::fill_n(to, in.size, 0.0);
    arrays_.scatter(view(number), in.size, view(first), view(second), first_size, 1);
  }
  complete_last_line(number);
}

// Repeats the last entry, so that a scalar serves any lane and no operation reads unwritten memory.
void ScalarMachine::complete_last_line(int32_t number) const {
  double* const end = entries(number) + program_.instructions[number].size;
  std::fill(end, entries(number + 1), end[-1]);
}

}  // namespace tensor0::cpu
