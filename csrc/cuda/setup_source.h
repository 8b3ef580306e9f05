// Renders setup and finish, which run in float64 once for each batch member.
#pragma once

#include <map>
#include <string>

#include "cuda/sum_layout.h"

namespace tensor0::cuda {

// What the paths read of setup. Setup rounds each to their precision, and leaves it at its place.
class Invariants {
 public:
  // `rows` rows of `length` entries, of which entry k of row i is entry i * outer + k * inner of `number`.
  struct Table {
    int32_t number, rows, length, outer, inner;

    // Each row starts where a thread can read a whole packet.
    int64_t pitch() const { return (length + 3) / 4 * 4; }
    auto operator<=>(const Table&) const = default;
  };

  int32_t place_of_scalar(int32_t number) { return scalars_.emplace(number, scalars_.size()).first->second; }
  int64_t place_of(const Table& table);

  const std::map<int32_t, int32_t>& scalars() const { return scalars_; }
  const std::map<Table, int64_t>& tables() const { return tables_; }
  int64_t table_values() const { return table_values_; }

 private:
  std::map<int32_t, int32_t> scalars_;
  std::map<Table, int64_t> tables_;
  int64_t table_values_ = 0;
};

// The functions `set_up` and `finish`. If they have arrays, all threads of a cube must call them.
struct SetupSource {
  std::string text;
  int64_t scratch_values;  // The doubles that hold their arrays. Finish reads what setup left there.
};

SetupSource render_setup(const Program& program, const Invariants& invariants, const SumLayout& sums);

}  // namespace tensor0::cuda
