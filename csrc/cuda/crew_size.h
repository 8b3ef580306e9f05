// How many planes take a tile of paths together; see [Crews] in crew_plan.h.
#pragma once

#include "core/program.h"

namespace tensor0::cuda {

struct CrewSize {
  int32_t planes;
  int32_t register_slots;  // A thread keeps at most this many entries of an array in registers.
};

bool needs_crew(const Program& program);
CrewSize crew_size(const Program& program);

}  // namespace tensor0::cuda
