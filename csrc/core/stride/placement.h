// Where the values of a network lie while it runs. Those that are never alive together share memory.
#pragma once

#include "core/stride/network.h"

namespace tensor0::stride {

// All lengths are in elements. The addresses below `lent` are those of the last result, which holds other
// values until its own step. The scratch follows them. No value lies across `fence`, which parts a large
// scratch in two: malloc maps a block of more than 32 MiB afresh in every call, but reuses two smaller ones.
struct Placement {
  // `shared_operands` says which operands are the same for all members of the batch.
  Placement(const Network& network, int64_t members, std::vector<bool> shared_operands);

  std::vector<bool> is_shared;     // For each value: it is computed once, for all members.
  std::vector<int64_t> addresses;  // For each value. Negative for an operand or a result.
  int64_t lent, fence, end;
};

}  // namespace tensor0::stride
