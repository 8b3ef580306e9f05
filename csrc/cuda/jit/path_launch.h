// The arguments of a generated kernel, shared with the host code that fills them in.
#ifndef TENSOR0_PATH_LAUNCH_H
#define TENSOR0_PATH_LAUNCH_H

#ifndef __CUDACC_RTC__
#include "core/channel.h"
#endif

namespace tensor0 {

struct PathLaunch {
  Channel key;
  long long first_member, members;  // Those of this wave; see [Sums over paths] in path_call.h.
  long long first_group, groups;    // Likewise.
  long long tiles_per_group;
  long long paths, first_path;
  long long row_length;
  double* partials;
  double* totals;
  void* tape;
  // A team has the tape of step, then that of observe, then its own values. These say where each ends.
  long long step_tape_end, observe_tape_end, team_values;
  char* member_memory;  // Where tensor0_paths_setup leaves its results for each member of the wave.
  // Stored point k is at[k], or at_first + k * at_stride if `at` is null.
  const int* at;
  int at_first, at_stride;
  int columns;
  int steps, steps_taken;
};

}  // namespace tensor0

#endif
