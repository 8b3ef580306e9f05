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

PathSource render_paths(const Program& program, bool double_precision, const Hardware& hardware);

}  // namespace tensor0::cuda
