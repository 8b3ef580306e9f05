// Renders the sections of a program that run for each path.
#pragma once

#include <string>

#include "cuda/crew_plan.h"
#include "cuda/setup_source.h"

namespace tensor0::cuda {

// The struct Model that sweeps.cuh drives, and what it needs.
struct ModelSource {
  std::string text;
  Invariants invariants;
  int64_t tiles;           // Of each plane, for its tensors.
  int64_t held_values;     // Of each thread, for the arrays that are too long for its registers.
  int64_t pending_values;  // The entries of all products that are summed over paths.
};

ModelSource render_model(const Program& program, const CrewPlan& crew, const SumLayout& sums);

}  // namespace tensor0::cuda
