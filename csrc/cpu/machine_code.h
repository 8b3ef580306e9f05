// A program with its values assigned to the machine's registers.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/program.h"
#include "cpu/machine.h"

namespace tensor0::cpu {

// One component of a tensor, and the first of its staging registers.
struct Staged {
  int32_t port, row, place;
};

struct SectionCode {
  std::vector<Operation> operations;
  std::vector<Staged> loads, stores;
};

struct Invariant {
  int32_t instruction, reg;
};

// Setup and finish run in a register file of their own, where each instruction has the register of its
// number. In the other sections state k is register k.
struct MachineCode {
  std::array<SectionCode, kSectionCount> sections;
  std::vector<Invariant> invariants;  // Values of setup to broadcast before a tile runs.
  std::vector<int32_t> sums;          // The register of each sum once start_back has run.
  int32_t registers = 0;

  const SectionCode& operator[](Section section) const { return sections[static_cast<int>(section)]; }
};

const MachineCode& machine_code(const Program& program);

}  // namespace tensor0::cpu
