// The kernels of a SumPlan.
#include "cuda/stride/primitives.h"
#include "cuda/stride/shared_steps.h"
#include "cuda/stride/work.cuh"

namespace tensor0::cuda {
namespace {

using namespace stride;

constexpr int kLoadsInFlight = 8;

template <class T>
struct Batched {
  T* data;
  int64_t member_stride;

  __device__ T* of(int64_t member) const { return data + member * member_stride; }
};

// A unit's share of a contiguous chunk is whole packets, whether or not they can be loaded as such, so that
// alignment cannot change the order of the sum.
template <class Computed, class Stored>
__device__ Computed sum_packets(const Stored* x, int length, int place, int team,
                                Factor<RealOf<Computed>> factor) {
  constexpr int kPacket = 16 / sizeof(Stored), kBatch = kLoadsInFlight / 2;
  const bool is_aligned = reinterpret_cast<uintptr_t>(x) % 16 == 0;
  const int step = team * kPacket;
  Computed total{};
  for (int first = place * kPacket; first < length; first += kBatch * step) {
    Packet<Stored, kPacket> packets[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int start = first + k * step;
      if (is_aligned && start + kPacket <= length) {
        packets[k] = *reinterpret_cast<const Packet<Stored, kPacket>*>(x + start);
      } else {
#pragma unroll
        for (int i = 0; i < kPacket; ++i) packets[k].at[i] = start + i < length ? x[start + i] : Stored{};
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch * kPacket; ++k) {
      const Computed term = factor.times(convert<Computed>(packets[k / kPacket].at[k % kPacket]));
      if (first + k / kPacket * step + k % kPacket < length) total = total + term;
    }
  }
  return total;
}

template <class Computed, class Stored>
__device__ Computed sum_strided(const Stored* x, const DeviceAxis* fibre, int rank, int64_t begin, int length,
                                int place, int team, Factor<RealOf<Computed>> factor) {
  Computed total{};
  for (int first = place; first < length; first += kLoadsInFlight * team) {
    int64_t numbers[kLoadsInFlight], offsets[kLoadsInFlight] = {}, unused[kLoadsInFlight] = {};
    Stored values[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) numbers[k] = begin + min(first + k * team, length - 1);
    add_offsets(fibre, rank, numbers, offsets, unused);
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) values[k] = x[offsets[k]];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k * team < length) total = total + factor.times(convert<Computed>(values[k]));
    }
  }
  return total;
}

template <class Stored, class Computed>
__global__ void __launch_bounds__(kTileUnits, 4)
    fold_fibres(const WorkList<Fold> list, const DeviceAxis* axes, const int64_t members,
                const Batched<const Stored> src, const Batched<Computed> partials,
                const Coefficients coefficients) {
  for (int64_t work = plane_index(); work < list.items * members; work += plane_count()) {
    const int64_t member = members > 1 ? work / list.items : 0;
    int64_t item = work - member * list.items;
    const Fold fold = find_entry(list, item);
    const int place = lane_index() & (fold.team - 1);
    const int64_t partial = (item * kPlane + lane_index()) >> (__ffs(fold.team) - 1),
                  chunk = partial / fold.outputs;
    const auto factor = coefficients.at<RealOf<Computed>>(member, fold.coefficient);
    Computed total{};
    if (chunk < fold.chunks && !factor.is_zero()) {
      int64_t output[] = {partial - chunk * fold.outputs}, offset[] = {fold.src_offset}, unused[] = {0};
      add_offsets(axes + fold.first_axis, fold.rank, output, offset, unused);
      const DeviceAxis* fibre = axes + fold.first_axis + fold.rank;
      const Stored* x = src.of(member) + offset[0];
      const int64_t begin = chunk * fold.chunk_length;
      const int length = min(fold.length - begin, static_cast<int64_t>(fold.chunk_length));
      total = fold.fibre_rank == 1 && fibre->src == 1
                  ? sum_packets<Computed>(x + begin, length, place, fold.team, factor)
                  : sum_strided<Computed>(x, fibre, fold.fibre_rank, begin, length, place, fold.team, factor);
    }
    total = sum_over_team(total, fold.team);
    if (chunk < fold.chunks && place == 0) partials.of(member)[fold.first_partial + partial] = total;
  }
}

// Whether the term writes `address`, and if so from where. Its strides nest, so the outermost divides first.
__device__ bool find_source(const Term& term, const DeviceAxis* axes, int64_t address, int64_t& src) {
  int64_t rest = address - term.dst_offset;
  if (rest < 0) return false;
  for (int number = term.rank - 1; number >= 0; --number) {
    const DeviceAxis axis = axes[term.first_axis + number];
    const int64_t index = rest / axis.dst;
    if (index >= axis.size) return false;
    rest -= index * axis.dst;
    src += index * axis.src;
  }
  return rest == 0;
}

template <class Stored, class Computed>
struct Owner {
  const DeviceAxis* axes;
  Batched<const Stored> src;
  Batched<const Computed> partials;
  Coefficients coefficients;

  // Adds `term` to each total that it reaches, from `offsets` on.
  __device__ __forceinline__ void add(const Term& term, const Strip& strip,
                                      const bool (&reaches)[kStripDepth],
                                      const int64_t (&offsets)[kStripDepth],
                                      Computed (&totals)[kStripDepth]) const {
    Factor<RealOf<Computed>> factors[kStripDepth];
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      factors[k] = {reaches[k] ? 1.0f : 0.0f, 0};
      if (reaches[k] && !term.is_folded)
        factors[k] = coefficients.at<RealOf<Computed>>(strip.members[k], term.coefficient);
    }
    for (int step = 0; step < term.fibre_volume; ++step) {
      int64_t number[] = {step}, along[] = {term.src_offset}, unused[] = {0};
      add_offsets(axes + term.first_axis + term.rank, term.fibre_rank, number, along, unused);
      Computed values[kStripDepth];
#pragma unroll
      for (int k = 0; k < kStripDepth; ++k) {
        const int64_t offset = offsets[k] + along[0];
        values[k] = factors[k].is_zero() ? Computed{}
                    : term.is_folded     ? partials.of(strip.members[k])[offset]
                                         : convert<Computed>(src.of(strip.members[k])[offset]);
      }
#pragma unroll
      for (int k = 0; k < kStripDepth; ++k) totals[k] = totals[k] + factors[k].times(values[k]);
    }
  }
};

template <class Stored, class Computed>
__global__ void __launch_bounds__(kTileUnits)
    add_terms(const WorkList<TermGroup> list, const Term* terms, const Members batch,
              const Owner<Stored, Computed> owner, const Batched<Stored> dst) {
  for (int64_t work = plane_index(); work < list.items * batch.slices(); work += plane_count()) {
    const int64_t slice = batch.count > 1 ? work / list.items : 0;
    int64_t item = work - slice * list.items;
    const TermGroup group = find_entry(list, item);
    const Strip strip(batch, slice, item, group.volume);
    const int64_t first_address = group.first_address + item * kStrip;
    Computed totals[kStripDepth] = {};
    int64_t addresses[kStripDepth] = {};
    bool is_written[kStripDepth] = {};
    for (int first = 0; first < group.terms; first += kPlane) {
      // The lanes look over 32 terms at once for those whose range meets this strip.
      const Term* mine = terms + group.first_term + first + lane_index();
      const bool is_near = first + lane_index() < group.terms &&
                           (!group.by_address ||
                            (mine->dst_offset < first_address + kStrip && mine->dst_last >= first_address));
      for (unsigned near = __ballot_sync(kWholePlane, is_near); near; near &= near - 1) {
        const Term term = terms[group.first_term + first + __ffs(near) - 1];
        int64_t offsets[kStripDepth] = {};
        bool reaches[kStripDepth];
#pragma unroll
        for (int k = 0; k < kStripDepth; ++k) {
          addresses[k] = group.first_address + (group.by_address ? strip.numbers[k] : 0);
          reaches[k] = strip.is_live[k] &&
                       (!group.by_address || find_source(term, owner.axes, addresses[k], offsets[k]));
          is_written[k] |= reaches[k];
        }
        if (!group.by_address)
          add_offsets(owner.axes + term.first_axis, term.rank, strip.numbers, offsets, addresses);
        owner.add(term, strip, reaches, offsets, totals);
      }
    }
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (is_written[k]) dst.of(strip.members[k])[addresses[k]] = convert<Stored>(totals[k]);
    }
  }
}

}  // namespace

void fold_and_add(const Call& call, const SumPlan& plan, Arithmetic arithmetic,
                  const Coefficients& coefficients, void* partials, const Queue& queue) {
  if (!plan.groups.items()) return;
  const char* table = plan.table.on(queue);
  const auto* axes = reinterpret_cast<const DeviceAxis*>(table + plan.axes_place);
  with_types(arithmetic, [&]<class Stored, class Computed>() {
    const Batched<const Stored> src = {reinterpret_cast<const Stored*>(call.src.data),
                                       call.src.member_stride};
    const Batched<Computed> sums = {static_cast<Computed*>(partials), plan.partials_per_member};
    const Batched<const Computed> earlier = {sums.data, sums.member_stride};
    for (size_t level = 0; level < plan.levels.size(); ++level) {
      const WorkList<Fold> folds = plan.levels[level].in(table);
      if (folds.items == 0) continue;
      if (level == 0) {
        launch_planes(queue, folds.items * call.members, fold_fibres<Stored, Computed>, folds, axes,
                      call.members, src, sums, coefficients);
      } else {
        launch_planes(queue, folds.items * call.members, fold_fibres<Computed, Computed>, folds, axes,
                      call.members, earlier, sums, Coefficients{});
      }
    }
    const Members batch = members_for(call.members, plan.largest_group);
    launch_planes(queue, plan.groups.items() * batch.slices(), add_terms<Stored, Computed>,
                  plan.groups.in(table), reinterpret_cast<const Term*>(table + plan.terms_place), batch,
                  Owner<Stored, Computed>{axes, src, earlier, coefficients},
                  Batched<Stored>{reinterpret_cast<Stored*>(call.dst.data), call.dst.member_stride});
  });
}

void sum(const Call& call, Arithmetic arithmetic, const Coefficients& coefficients, const Queue& queue) {
  const SumPlan& plan = call.layout.memo<SumPlan>({}, [&] { return SumPlan(call.layout, false); });
  const int64_t partial_bytes =
      saturating_product(call.members, plan.partials_per_member, computed_bytes(arithmetic));
  void* const partials = partial_bytes ? queue.allocate(partial_bytes) : nullptr;
  if (!plan.covers_all)
    fill_with_zeros(queue, call.dst.data, call.members * call.layout.dst_size * stored_bytes(arithmetic));
  scale_solitary(call, plan, arithmetic, coefficients, queue);
  fold_and_add(call, plan, arithmetic, coefficients, partials, queue);
}

}  // namespace tensor0::cuda
