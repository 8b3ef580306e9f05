// Factorises one large block with torch's LAPACK or cuSOLVER.
#pragma once

#include "bindings/torch_abi.h"
#include "core/factorise/call.h"

namespace tensor0::bindings {

// Torch's threads, on each of which LAPACK runs alone. Torch tells MKL to take all its threads even inside a
// parallel region, where it would split each small step for a team that is not there.
cpu::Threads threads_for_lapack();

// Torch loads its solvers for GPUs on first use, and fails if several threads make that use at once.
void load_gpu_solvers(const Place& place);

// Writes the factors of the task's scaled block. It may run on any thread, and uses that thread's stream.
void solve_with_torch(const Place& place, const factorise::Call& call, const factorise::Task& task);

}  // namespace tensor0::bindings
