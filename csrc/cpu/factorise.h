// Factorises the blocks of a packed array across threads.
#pragma once

#include <span>

#include "core/factorise/large.h"
#include "cpu/host.h"

namespace tensor0::cpu {

// `tasks` come largest first.
void factorise_blocks(const factorise::Call& call, std::span<const factorise::Task> tasks,
                      const Threads& threads, const factorise::LargeSolver& solve_large);

}  // namespace tensor0::cpu
