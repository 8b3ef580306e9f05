// Renders a program as CUDA source. Only opcodes and numbers reach the source, never a program's text.
#pragma once

#include <string>

#include "core/hardware.h"
#include "core/program.h"

namespace tensor0::cuda {

struct PathSource {
  std::string text;
  int64_t max_planes;  // For each cube: what the kernel's shared memory was sized for.
};

// `is_skewed` suits long stored rows that do not start on a memory transaction; see skew_of in walker.cuh.
PathSource render_paths(const Program& program, bool double_precision, bool is_skewed,
                        const Hardware& hardware);

}  // namespace tensor0::cuda
