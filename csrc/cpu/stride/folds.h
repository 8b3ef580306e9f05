// Sums the fibre of a record: in fixed chunks, which a tree then combines.
#pragma once

#include <optional>
#include <vector>

#include "core/stride/call.h"
#include "cpu/host.h"
#include "cpu/stride/box.h"

namespace tensor0::cpu {

stride::Factor<double> factor_of(const stride::Coefficients& coefficients, stride::Arithmetic arithmetic,
                                 int64_t member, int64_t record);

// Leaves in the first of `rows` contiguous rows of partial sums the sum of them all.
void add_as_tree(stride::Arithmetic arithmetic, char* partials, int64_t rows, int64_t length);

// Axes, slowest in the source first, cut into parts that each cover a contiguous range of their indices.
class Parts {
 public:
  Parts(std::span<const stride::Axis> axes, int64_t capacity);

  struct Part {
    int64_t first, volume;  // Among all indices.
    int64_t src_offset;
  };

  // Appends the axes of part `number` to `box`.
  Part append_to(Box& box, int64_t number) const;

  const std::vector<stride::Axis>& axes() const { return axes_; }
  int64_t count() const { return count_; }
  int64_t largest() const { return inner_volume_ * extent_; }

 private:
  std::vector<stride::Axis> axes_;
  size_t cut_ = 0;  // Axes after this one are whole, and those before it have one index a part.
  int64_t extent_ = 1, inner_volume_ = 1, count_ = 1;
};

class Folds {
 public:
  // Takes on `record`, and gives the record that reads its sums from the partials instead. There is
  // none if the sums can go straight to the results.
  std::optional<stride::Record> add(const stride::Record& record, bool is_only_writer);

  int64_t partials_per_member() const { return partials_; }

  void run(const stride::Call& call, stride::Arithmetic arithmetic, const stride::Coefficients& coefficients,
           char* partials, const stride::Storage& results, const Threads& threads) const;

 private:
  struct Fold {
    const stride::Record* record;
    bool along_rows;  // Each sum reads a run, rather than many sums each reading one element of a run.
    bool is_final;
    Parts kept, fibre;
    int64_t outputs, first_partial, first_tile;
  };

  std::vector<Fold> folds_;
  int64_t partials_ = 0, tiles_ = 0, volume_ = 0, largest_tile_ = 0;
};

}  // namespace tensor0::cpu
