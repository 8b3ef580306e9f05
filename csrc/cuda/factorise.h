// Factorises the blocks of a packed array: the small ones in one kernel, and the others on several streams.
#pragma once

#include <span>

#include "core/factorise/large.h"
#include "cuda/device.h"

namespace tensor0::cuda {

// `tasks` come largest first. Each new thread calls `adopt_stream(stream)` before it calls `solve_large`.
void factorise_blocks(const factorise::Call& call, std::span<const factorise::Task> tasks, const Queue& queue,
                      const std::function<void(void* stream)>& adopt_stream,
                      const factorise::LargeSolver& solve_large);

}  // namespace tensor0::cuda
