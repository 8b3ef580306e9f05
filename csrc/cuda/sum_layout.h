// Where a GPU keeps each sum over paths.
//
// [Exact sums] A scatter touches few entries of a table that may be large, and a GPU has thousands of groups
// in flight. A copy of the table in each group's row would cost more than the paths. So all groups add what
// they scatter to the same fixed-point numbers, which span the whole range of the precision. Whole numbers
// add up exactly, so the order of the atomics does not matter.
#pragma once

#include <map>
#include <set>

#include "core/path_call.h"

namespace tensor0::cuda {

struct SumLayout {
  // The first entry of each sum that has a place there. One sum can have both.
  std::map<int32_t, int64_t> in_row, exact;
  std::set<int32_t> in_bulk;  // Those that go through BulkSums in walker.cuh.
  RowSums row;
  int64_t exact_entries = 0;
  int64_t exact_terms = 0;  // What one path scatters, in all sections together.

  SumLayout(const Program& program, int32_t planes) {
    // Each plane needs shared memory for sums in bulk, and a large crew has few entries for each.
    constexpr int32_t kMostBulkPlanes = 4;
    int64_t bulk_entries = 0;
    for (int32_t number = program.begin(Section::end); number < program.begin(Section::finish); ++number) {
      const Instruction &in = program.instructions[number],
                        &reader = program.instructions[program.reader(number)];
      if (!is_sum(in.op)) continue;
      if (reader.op == Op::scatter) {
        if (exact.emplace(in.slot, exact_entries).second) exact_entries += in.size;
        exact_terms += program.instructions[reader.operands[0]].size;
        continue;
      }
      const bool is_new = in_row.emplace(in.slot, row.entries).second;
      if (is_new) row.entries += in.size;
      const bool is_in_end = program.is_in(Section::end, number);
      const bool is_repeated = !is_new || !(is_in_end || program.is_in(Section::start_back, number));
      row.accumulates |= is_repeated || reader.op == Op::product;
      if (is_repeated) in_bulk.erase(in.slot);
      if (is_in_end && !is_repeated && reader.op != Op::product) {
        in_bulk.insert(in.slot);
        bulk_entries += in.size;
      }
    }
    if (bulk_entries <= kFewSums || planes > kMostBulkPlanes) in_bulk.clear();
    row.accumulates |= !in_bulk.empty();
  }
};

}  // namespace tensor0::cuda
