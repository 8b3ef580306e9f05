// Spares the search for overlaps, where whoever made a layout knows the answer.
#pragma once

#include "core/stride/layout.h"

namespace tensor0::stride {

// Promises that the destination is cut into `parts` disjoint parts, and that record i, which is not empty,
// writes exactly the part part_of[i]. It settles what destinations(layout) gives.
void declare_partition(const Layout& layout, std::span<const int32_t> part_of, int64_t parts);

}  // namespace tensor0::stride
