// Steps that one primitive borrows from another.
#pragma once

#include "core/stride/call.h"
#include "cuda/stride/sum_plan.h"

namespace tensor0::cuda {

// From update.cu: dst = +0 + coefficient * src, for the solitary records of `plan`.
void scale_solitary(const stride::Call& call, const SumPlan& plan, stride::Arithmetic arithmetic,
                    const stride::Coefficients& coefficients, const Queue& queue);

// From sum.cu: all of `plan` but its solitary records. `partials` has room for its partial sums.
void fold_and_add(const stride::Call& call, const SumPlan& plan, stride::Arithmetic arithmetic,
                  const stride::Coefficients& coefficients, void* partials, const Queue& queue);

}  // namespace tensor0::cuda
