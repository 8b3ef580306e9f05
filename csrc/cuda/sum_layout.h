// Where a GPU keeps each sum over paths.
//
// [Exact sums] A scatter touches few entries of a table that may be large, and a GPU has thousands of groups
// in flight. A copy of the table in each group's row would cost more than the paths. So all groups add what
// they scatter to the same fixed-point numbers, which span the whole range of the precision. Whole numbers
// add up exactly, so the order of the atomics does not matter.
#pragma once

#include <map>

#include "core/path_call.h"

namespace tensor0::cuda {

struct SumLayout {
  // The first entry of each sum that has a place there. One sum can have both.
  std::map<int32_t, int64_t> in_row, exact;
  RowSums row;
  int64_t exact_entries = 0;
  int64_t exact_terms = 0;  // What one path scatters, in all sections together.

  explicit SumLayout(const Program& program) {
    for (int32_t number = program.begin(Section::observe_back); number < program.begin(Section::finish);
         ++number) {
      const Instruction &in = program.instructions[number],
                        &reader = program.instructions[program.reader(number)];
      if (in.op != Op::sum) continue;
      if (reader.op == Op::scatter) {
        if (exact.emplace(in.slot, exact_entries).second) exact_entries += in.size;
        exact_terms += program.instructions[reader.operands[0]].size;
        continue;
      }
      const bool is_new = in_row.emplace(in.slot, row.entries).second;
      if (is_new) row.entries += in.size;
      row.accumulates |= !is_new || reader.op == Op::product || number < program.begin(Section::start_back);
    }
  }
};

}  // namespace tensor0::cuda
