// Plans sums. Long fibres are folded into partial sums, a level for each launch; then one launch has the
// owner of each destination add its terms in record order.
#pragma once

#include <deque>

#include "cuda/stride/device_table.h"

namespace tensor0::cuda {

struct SumPlan {
  // With `reads_partials`, the layout's source is itself the first of the partial sums.
  SumPlan(const stride::Layout& layout, bool reads_partials);

  // Records that are alone at their destination and have no fibre. They are left to a MapPlan.
  std::vector<const stride::Record*> solitary;

  DeviceTable table;
  std::deque<WorkListBuilder<Fold>> levels;  // The first reads the source, and the others partial sums.
  WorkListBuilder<TermGroup> groups;
  int64_t axes_place, terms_place;
  int64_t partials_per_member = 0;
  int64_t largest_group = 1;
  bool overlaps = false;  // Some group has several terms.
  bool covers_all;
};

}  // namespace tensor0::cuda
