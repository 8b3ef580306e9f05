// Turns what path kernels have added up into totals.
#pragma once

#include "cuda/device.h"
#include "cuda/jit/path_launch.h"
#include "cuda/path_source.h"

namespace tensor0::cuda {

// Adds the rows of a wave of groups to the totals; see [Sums over paths] in path_call.h.
void add_rows(const PathLaunch& launch, const Queue& queue);

// The exact sums of a call, for one wave of series at a time; see [Exact sums] in sum_layout.h.
class ExactSums {
 public:
  ExactSums(const PathCall& call, const PathGeometry& geometry, int64_t plane);

  int64_t member_bytes() const { return copies_ * copy_bytes_ + entries_ * sizeof(double); }
  void allocate(int64_t members, const Queue& queue, PathLaunch& launch) const;
  void clear(const PathLaunch& launch, const Queue& queue) const;
  void round(const PathLaunch& launch, const Queue& queue) const;

 private:
  bool is_double_;
  int64_t entries_, copy_bytes_ = 0, copies_ = 0;
};

}  // namespace tensor0::cuda
