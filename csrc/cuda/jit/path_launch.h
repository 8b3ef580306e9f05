// The arguments of a generated kernel, shared with the host code that fills them in.
#ifndef TENSOR0_PATH_LAUNCH_H
#define TENSOR0_PATH_LAUNCH_H

#ifndef __CUDACC_RTC__
#include "core/channel.h"
#endif

namespace tensor0 {

// An exact sum is a row of limbs, each 2^kLimbBits times the one before; see [Exact sums] in sum_layout.h.
// The rest of a limb's 64 bits take the carries. One more word is a double, for the terms that are not
// finite.
template <class T>
struct ExactFormat {
  static constexpr int kLimbBits = 24;
  static constexpr int kFractionBits = sizeof(T) == 8 ? 52 : 23, kTopExponent = sizeof(T) == 8 ? 2047 : 255;
  static constexpr int kPieces =
      (kFractionBits + 2 * kLimbBits - 1) / kLimbBits;  // The limbs that a term spans.
  static constexpr int kLimbs = kTopExponent / kLimbBits + kPieces, kWords = kLimbs + 1;
  static constexpr int kLowestPower = -(kTopExponent / 2 + kFractionBits);
  static constexpr long long kMostTerms = 1ll << (63 - kLimbBits);
};

struct PathLaunch {
  Channel key;
  long long first_series,
      series;  // Those of this wave; see [Replicates] and [Sums over paths] in path_call.h.
  long long first_group, groups;  // Likewise.
  long long tiles_per_group;
  long long paths, first_path, replicates;
  long long row_length;
  double* partials;
  double* totals;
  // By series, copy, word and entry. Groups spread over the copies, so that they seldom want the same word.
  unsigned long long* exact_sums;
  long long exact_copies;
  double* exact_totals;
  void* tape;
  // A team has the tape of step, then that of observe, then its own values. These say where each ends.
  long long step_tape_end, observe_tape_end, team_values;
  char* member_memory;  // Where tensor0_paths_setup leaves its results for each series of the wave.
  // Stored point k is at[k], or at_first + k * at_stride if `at` is null.
  const int* at;
  int at_first, at_stride;
  int columns;
  int steps, steps_taken;

  TENSOR0_FORMULA Member member_of(long long series_of_wave) const {
    return {(first_series + series_of_wave) / replicates, (first_series + series_of_wave) % replicates};
  }
};

}  // namespace tensor0

#endif
