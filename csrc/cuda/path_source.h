// Renders a program as CUDA source. Only opcodes and numbers reach the source, never a program's text.
#pragma once

#include <string>

#include "core/hardware.h"
#include "core/path_call.h"

namespace tensor0::cuda {

// How the rows of the tensors that differ between paths are best moved.
enum class Rows {
  aligned,  // In windows.
  skewed,   // They are long, and do not start on a memory transaction; see skew_of in walker.cuh.
  direct,   // They are too short for windows to repay their shared memory.
};

// What a launch must know. A team is the planes that take a tile of paths: one, or a crew.
struct PathGeometry {
  int64_t team_planes;
  int64_t max_teams;     // For each cube: what the kernel's shared memory was sized for.
  int64_t shared_bytes;  // Those that a launch adds to the kernel's own.
  int64_t team_values;   // Of global memory, besides the tape.
  int64_t member_bytes;  // Where tensor0_paths_setup leaves its results. 0 if it need not run.
  int64_t setup_units;   // For each cube of that kernel, and of tensor0_paths_finish.
  RowSums row_sums;
  int64_t exact_entries, exact_terms;  // As in SumLayout.
};

struct PathSource {
  std::string text;
  PathGeometry geometry;
};

PathSource render_paths(const Program& program, bool double_precision, Rows rows, const Hardware& hardware);

}  // namespace tensor0::cuda
