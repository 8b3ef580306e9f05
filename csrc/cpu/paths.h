// The CPU executor of path programs.
#pragma once

#include "core/path_call.h"
#include "cpu/host.h"

namespace tensor0::cpu {

// The call has at least one member and one path.
void run_paths(const PathCall& call, const Threads& threads);

}  // namespace tensor0::cpu
