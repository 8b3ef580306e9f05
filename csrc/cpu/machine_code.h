// A program with its values assigned to the machine's registers.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/program.h"
#include "cpu/operation_list.h"

namespace tensor0::cpu {

// One component of a tensor, and the first of its staging registers.
struct Staged {
  int32_t port, row, place;
};

// Entry e of a value is in register `first + e * step`. Or, if it `is_shared`, it is that one among the
// entries that all paths share.
struct Place {
  int32_t first = -1, step = 1;
  bool is_shared = false;
};

// An instruction that the machine does not run, as it crosses entries or paths. It comes before the
// operation at `position`. A sum has the operands of what it sums, if that is only summed.
struct Crossing {
  size_t position;
  int32_t instruction;
  Place result, operands[2];
};

struct SectionCode {
  OperationList operations;
  std::vector<Crossing> crossings;
  std::vector<Staged> loads, stores;

  bool empty() const { return operations.size() == 0 && crossings.empty(); }
};

// The first `size` entries of a value of setup, and where a tile wants them.
struct Invariant {
  int32_t instruction, size;
  Place place;
};

// Setup and finish run in a register file of their own. In the other sections the states come first.
struct MachineCode {
  std::array<SectionCode, kSectionCount> sections;
  std::vector<int32_t> lines;  // In that file: the first register of each instruction, and then their number.
  std::vector<Invariant> invariants;
  int32_t registers = 0, staging_registers = 0, shared_entries = 0;
  int64_t product_terms = 0;  // For one path, in all sections.
  bool has_product = false;

  const SectionCode& operator[](Section section) const { return sections[static_cast<int>(section)]; }
};

const MachineCode& machine_code(const Program& program);

}  // namespace tensor0::cpu
