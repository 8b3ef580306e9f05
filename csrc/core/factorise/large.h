// How a device hands back the blocks that are too large for its own solver.
#pragma once

#include <functional>

#include "core/factorise/call.h"

namespace tensor0::factorise {

// Writes the factors of a task's scaled block. It may throw.
using LargeSolver = std::function<void(const Task& task)>;

// In multiplications, up to a constant.
inline double work_of(const Block& block) { return 1.0 * block.rows * block.columns * block.rank; }

}  // namespace tensor0::factorise
