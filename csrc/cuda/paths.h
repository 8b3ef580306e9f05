// The CUDA executor of path programs.
#pragma once

#include "core/path_call.h"
#include "cuda/device.h"

namespace tensor0::cuda {

// The call has at least one member and one path.
void run_paths(const PathCall& call, const Queue& queue);

}  // namespace tensor0::cuda
