#include "cuda/stride/map.cuh"
#include "cuda/stride/primitives.h"
#include "cuda/stride/shared_steps.h"

namespace tensor0::cuda {
namespace {

using namespace stride;

// It never moves packets: the order of its sums must not depend on how the storages are aligned.
template <class Stored, class Computed>
struct Multiply {
  using Item = Stored;
  using Total = Computed;
  static constexpr bool kSums = true;

  Operands<Item> operands;
  Total* partials;
  int64_t partials_per_member, first_of_tiles;
  bool conjugate_left;

  struct Rule {
    bool conjugate_left;

    __device__ bool reads() const { return true; }
    __device__ bool fetches() const { return true; }
    __device__ Total apply(Item x, Item y) const {
      return conjugate_if(conjugate_left, convert<Total>(x)) * convert<Total>(y);
    }
  };

  __device__ Rule rule(int64_t, int) const { return {conjugate_left}; }
  bool members_are_alike() const { return false; }

  __device__ void finish(int64_t member, int64_t partial, Total total) const {
    total = sum_over_team(total, kPlane);
    if (lane_index() == 0) partials[member * partials_per_member + partial] = total;
  }
};

// Each plane leaves one partial sum: first those of the strips, then those of the tiles. This layout sums
// them.
Layout layout_of_partials(const MapPlan& plan, bool per_coefficient, int64_t results) {
  std::vector<Record> ranges[2];
  for (const MapPlan::Share& share : plan.shares) {
    const int64_t result = per_coefficient ? share.coefficient : 0, planes = share.is_large ? kTilePlanes : 1;
    std::vector<Record>& list = ranges[share.is_large];
    if (list.empty() || list.back().dst_offset != result) {
      list.push_back(
          {share.is_large * plan.small.items() + share.first_item * planes, result, {{0, 1, 0}}, 0, 0});
    }
    list.back().axes[0].size += share.items * planes;
  }
  ranges[0].insert(ranges[0].end(), ranges[1].begin(), ranges[1].end());
  return {std::move(ranges[0]), plan.small.items() + plan.large.items() * kTilePlanes, results, 1};
}

}  // namespace

void dot(const Call& call, const Dot& dot, const Queue& queue) {
  const int64_t item_bytes = stored_bytes(dot.arithmetic),
                results = dot.per_coefficient ? call.layout.coefficients : 1;
  const MapPlan& plan = RecordSet::all_of(call.layout).plan(1, item_bytes, queue);
  const Layout& totals = call.layout.memo<Layout>({item_bytes, dot.per_coefficient, queue.device}, [&] {
    return layout_of_partials(plan, dot.per_coefficient, results);
  });
  const SumPlan& sums = totals.memo<SumPlan>({}, [&] { return SumPlan(totals, true); });
  if (!sums.covers_all) fill_with_zeros(queue, dot.out, call.members * results * item_bytes);
  if (plan.shares.empty()) return;
  void* const partials = queue.allocate(
      saturating_product(call.members, sums.partials_per_member, computed_bytes(dot.arithmetic)));
  with_types(dot.arithmetic, [&]<class Stored, class Computed>() {
    if constexpr (sizeof(RealOf<Computed>) ==
                  sizeof(RealOf<Stored>)) {  // Without coefficients nothing is wide.
      const Multiply<Stored, Computed> operation = {
          operands_of<Stored>(call, call.dst.data, 1), static_cast<Computed*>(partials),
          sums.partials_per_member, plan.small.items(), dot.conjugate_left};
      launch_map(plan, call.members, operation, queue);
    }
  });
  fold_and_add({totals, call.members, {}, {dot.out, results}}, sums, dot.arithmetic, {}, partials, queue);
}

}  // namespace tensor0::cuda
