// Finds the work that only one branch of a `where` needs, so that executors can skip it.
//
// [Regions] A value that matters only where some condition holds, or only where it fails, is *guarded* by
// that condition. Costly values with a guard in common are moved next to each other, and make a region. Paths
// that run together skip a region if none of them meets its condition. Its values are then anything at all,
// but they reach nothing except other such values and the branch of a `where` that is not taken. So skipping
// changes no result, and an executor is free to run a region anyway.
#pragma once

#include "core/program.h"

namespace tensor0 {

// Reorders the instructions of `program` within their sections, and lists its regions. A section with arrays
// or loops stays as it is.
void gather_regions(Program& program);

}  // namespace tensor0
