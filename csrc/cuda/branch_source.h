// The text that makes each region a branch of a thread. See [Regions] in core/regions.h.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/crew_plan.h"

namespace tensor0::cuda {

// Value k is `vk`, and the block that it is drawn from is `bk`.
struct BranchSource {
  // What goes around the statement of one instruction.
  struct Around {
    std::string declarations, opening, assignments, closing;
    // Its value is then declared, and if it is a draw its block is drawn.
    bool is_inside = false;
    // A `where` that its branches assign to, and that needs no statement.
    bool is_assigned = false;
  };

  std::vector<Around> around;  // From the first instruction of the section on.
  std::string members, fetch;
};

// `name_of` gives the expression for a scalar.
BranchSource render_branches(const Program& program, const CrewPlan& crew, Section section,
                             const std::function<std::string(int32_t)>& name_of);

}  // namespace tensor0::cuda
