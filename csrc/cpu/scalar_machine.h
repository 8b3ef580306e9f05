// Runs setup and finish for one batch member, in float64.
#pragma once

#include "core/path_call.h"
#include "cpu/array_operations.h"
#include "cpu/machine_code.h"

namespace tensor0::cpu {

// Runs the operations of `section` on `tile`, and calls `cross` for each crossing at its place among them.
void run_section(const SectionCode& section, bool double_precision, const Tile& tile, const Kernels& kernels,
                 auto cross) {
  const Operation* const operations = section.operations.data();
  size_t done = 0;
  for (const Crossing& crossing : section.crossings) {
    kernels.run_operations(double_precision, operations + done, crossing.position - done, tile);
    done = crossing.position;
    cross(crossing);
  }
  kernels.run_operations(double_precision, operations + done, section.operations.size() - done, tile);
}

// A register here is one line. A scalar fills its register, and an array lies along several.
class ScalarMachine {
 public:
  static int64_t bytes(const MachineCode& code) { return code.lines.back() * kRegisterAlignment; }

  ScalarMachine(const PathCall& call, const MachineCode& code, char* registers, char* product_scratch)
      : call_(call),
        program_(*call.program),
        code_(code),
        registers_(registers),
        arrays_(1, product_scratch) {}

  double* entries(int32_t number) const {
    return reinterpret_cast<double*>(registers_ + code_.lines[number] * kRegisterAlignment);
  }

  void run(Section section, Member member, const double* totals = nullptr) const;

 private:
  void read_leaf(int32_t number, Member member, const double* totals) const;
  void cross(int32_t number) const;
  void complete_last_line(int32_t number) const;

  const PathCall& call_;
  const Program& program_;
  const MachineCode& code_;
  char* registers_;
  ArrayOperations<double> arrays_;
};

}  // namespace tensor0::cpu
