// The CUDA expressions that every section of a program has in common.
#pragma once

#include <bit>
#include <string>

#include "core/error.h"
#include "core/program.h"

namespace tensor0::cuda {

inline std::string literal(double value) {
  return concat("__longlong_as_double(", std::bit_cast<uint64_t>(value), "ull)");
}

// `name_of` gives the expression for an operand.
std::string math_call(const Instruction& instruction, auto name_of) {
  std::string call = concat("op_", info(instruction.op).name, "(");
  for (int i = 0; i < info(instruction.op).operands; ++i)
    call += (i ? ", " : "") + name_of(instruction.operands[i]);
  return call + ")";
}

// Entry `e` of the slice or join `number`. `entry_of(value, e)` gives an entry of an operand.
std::string moved_entry(const Program& program, int32_t number, const std::string& e, auto entry_of) {
  const int32_t first = program.operand(number, 0), size = program.instructions[first].size;
  if (program.instructions[number].op == Op::slice)
    return entry_of(first, concat("(", e, " + ", program.instructions[number].slot, ")"));
  const std::string before = entry_of(first, e);
  return concat("(", e, " < ", size, " ? ", before, " : ",
                entry_of(program.operand(number, 1), concat("(", e, " - ", size, ")")), ")");
}

// The position that `index` names in an array of `size` entries.
inline std::string position_at(const std::string& index, int32_t size) {
  return concat("entry_at(", index, ", ", size, ")");
}

// The template argument that describes the product `number`.
inline std::string product_type(const Program& program, int32_t number) {
  const Instruction& in = program.instructions[number];
  return concat("Product<", program.instructions[in.operands[0]].size, ", ",
                program.instructions[in.operands[1]].size, ", ", in.slot, ", ", in.row, ">");
}

}  // namespace tensor0::cuda
