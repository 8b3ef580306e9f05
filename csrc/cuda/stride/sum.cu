// The kernels of a SumPlan.
#include "cuda/stride/primitives.h"
#include "cuda/stride/shared_steps.h"
#include "cuda/stride/work.cuh"

namespace tensor0::cuda {
namespace {

using namespace stride;

// Each unit keeps this much on its way from memory.
constexpr int kBytesInFlight = 64;

template <class T>
struct Batched {
  T* data;
  int64_t member_stride;

  __device__ T* of(int64_t member) const { return data + member * member_stride; }
};

// A unit's share of a contiguous chunk is whole packets, whether or not they can be loaded as such, so that
// alignment cannot change the order of the sum.
template <class Computed, class Stored>
__device__ __forceinline__ Computed sum_packets(const Stored* x, int length, int place, int team,
                                                Factor<RealOf<Computed>> factor) {
  constexpr int kPacket = 16 / sizeof(Stored), kBatch = kBytesInFlight / 16;
  const bool is_aligned = reinterpret_cast<uintptr_t>(x) % 16 == 0;
  const int step = team * kPacket;
  Computed total{};
  int first = place * kPacket;
#pragma unroll 1
  for (; first + (kBatch - 1) * step + kPacket <= length; first += kBatch * step) {
    Packet<Stored, kPacket> packets[kBatch];
    if (is_aligned) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        packets[k] = *reinterpret_cast<const Packet<Stored, kPacket>*>(x + first + k * step);
    } else {
#pragma unroll
      for (int k = 0; k < kBatch * kPacket; ++k)
        packets[k / kPacket].at[k % kPacket] = (x + first + k / kPacket * step)[k % kPacket];
    }
#pragma unroll
    for (int k = 0; k < kBatch * kPacket; ++k)
      total = total + factor.times(convert<Computed>(packets[k / kPacket].at[k % kPacket]));
  }
#pragma unroll 1
  for (; first < length; first += step) {
#pragma unroll
    for (int i = 0; i < kPacket; ++i) {
      if (first + i < length) total = total + factor.times(convert<Computed>(x[first + i]));
    }
  }
  return total;
}

// Adds to `total` the terms at `x`, `x + stride`, and so on.
template <class Computed, class Stored>
__device__ __forceinline__ Computed add_line(Computed total, const Stored* x, int64_t stride, int count,
                                             Factor<RealOf<Computed>> factor) {
  constexpr int kBatch = kBytesInFlight / sizeof(Computed);
#pragma unroll 1
  for (; count > 0; count -= kBatch) {
    Stored values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k, x += stride) values[k] = k < count ? *x : Stored{};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (k < count) total = total + factor.times(convert<Computed>(values[k]));
    }
  }
  return total;
}

template <class Computed, class Stored>
__device__ __forceinline__ Computed sum_scattered(const Stored* x, const DeviceAxis* fibre, const Fold& fold,
                                                  int64_t begin, int length, int place,
                                                  Factor<RealOf<Computed>> factor) {
  Computed total{};
#pragma unroll 1
  for (int first = place; first < length; first += kStripDepth * fold.team) {
    uint32_t places[kStripDepth];
    Offsets offsets[kStripDepth];
    Stored values[kStripDepth];
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) places[k] = min(first + k * fold.team, length - 1);
    add_offsets(fibre, fold.fibre_rank, begin, places, offsets);
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) values[k] = x[offsets[k].src];
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (first + k * fold.team < length) total = total + factor.times(convert<Computed>(values[k]));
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
    const int place = lane_index() & (fold.team - 1), team_bits = __ffs(fold.team) - 1;
    const int64_t partial = (item * kPlane + lane_index()) >> team_bits;
    int64_t chunk = partial;
    const int64_t output = fold.rank ? take_index(chunk, fold.outputs) : 0;
    const bool is_live = chunk < fold.chunks;
    Computed* const result = partials.of(member) + fold.first_partial + partial;
    const auto factor = coefficients.at<RealOf<Computed>>(member, fold.coefficient);
    Computed total{};
    if (is_live && !factor.is_zero()) {
      const DeviceAxis* fibre = axes + fold.first_axis + fold.rank;
      const Stored* x =
          src.of(member) + fold.src_offset + offsets_of(axes + fold.first_axis, fold.rank, output).src;
      const int64_t begin = chunk * fold.chunk_length, stride = fibre->src;
      const int length = min(fold.length - begin, static_cast<int64_t>(fold.chunk_length));
      if (fold.fibre_rank > 1) {
        total = sum_scattered<Computed>(x, fibre, fold, begin, length, place, factor);
      } else if (stride == 1) {
        total = sum_packets<Computed>(x + begin, length, place, fold.team, factor);
      } else {
        total = add_line(total, x + (begin + place) * stride, stride * fold.team,
                         (length - place + fold.team - 1) >> team_bits, factor);
      }
    }
    total = sum_over_team(total, fold.team);
    if (is_live && place == 0) *result = total;
  }
}

// Whether the term writes `address`, and if so from where. Its strides nest, so the outermost divides first.
__device__ bool find_source(const Term& term, const DeviceAxis* axes, int64_t address, int64_t& src) {
  int64_t rest = address - term.dst_offset;
  if (rest < 0) return false;
#pragma unroll 1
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

  // Adds `term` to each total that it reaches, reading from `offsets` on.
  __device__ __forceinline__ void add(const Term& term, const Strip& strip,
                                      const bool (&reaches)[kStripDepth],
                                      const Offsets (&offsets)[kStripDepth],
                                      Computed (&totals)[kStripDepth]) const {
    // Each lane works out the offset of one step of the fibre.
    const uint32_t step[] = {static_cast<uint32_t>(lane_index())};
    Offsets along[1] = {{term.src_offset}};
    add_offsets(axes + term.first_axis + term.rank, term.fibre_rank, 0, step, along);
    const auto add_fibre = [&]<class Value>(const Batched<const Value>& from,
                                            Factor<RealOf<Computed>> factor) {
      // An element that the term does not reach reads its first, so that no load needs a guard.
      const Value* x[kStripDepth];
#pragma unroll
      for (int k = 0; k < kStripDepth; ++k)
        x[k] = reaches[k] ? from.of(strip.member + strip.later[k]) + offsets[k].src : from.of(strip.member);
      int first = 0;
      const auto add_steps = [&]<int kSteps>() {
#pragma unroll 1
        for (; first + kSteps <= term.fibre_volume; first += kSteps) {
          Value values[kSteps][kStripDepth];
#pragma unroll
          for (int i = 0; i < kSteps; ++i) {
            const int64_t offset = __shfl_sync(kWholePlane, along[0].src, first + i);
#pragma unroll
            for (int k = 0; k < kStripDepth; ++k) values[i][k] = x[k][offset];
          }
#pragma unroll
          for (int i = 0; i < kSteps; ++i) {
#pragma unroll
            for (int k = 0; k < kStripDepth; ++k) {
              const Computed sum = totals[k] + factor.times(convert<Computed>(values[i][k]));
              totals[k] = reaches[k] ? sum : totals[k];
            }
          }
        }
      };
      constexpr int kBatch = kBytesInFlight / kStripDepth / sizeof(Computed);
      if constexpr (kBatch > 1) add_steps.template operator()<kBatch>();
      add_steps.template operator()<1>();
    };
    if (term.is_folded) return add_fibre(partials, {1, 0});
    const auto factor = coefficients.at<RealOf<Computed>>(strip.member, term.coefficient);
    if (!factor.is_zero()) add_fibre(src, factor);
  }

  // Leaves in `offsets` where each total belongs, if `is_written`.
  __device__ __forceinline__ void add_all(const TermGroup& group, const Term* terms, const Strip& strip,
                                          bool (&is_written)[kStripDepth], Offsets (&offsets)[kStripDepth],
                                          Computed (&totals)[kStripDepth]) const {
    const int64_t first_address = group.first_address + strip.first;
    for (int first = 0; first < group.terms; first += kPlane) {
      // The lanes look over 32 terms at once for those whose range meets this strip.
      const Term* mine = terms + first + lane_index();
      const bool is_near = first + lane_index() < group.terms &&
                           (!group.by_address ||
                            (mine->dst_offset < first_address + kStrip && mine->dst_last >= first_address));
      for (unsigned near = __ballot_sync(kWholePlane, is_near); near; near &= near - 1) {
        const Term& term = terms[first + __ffs(near) - 1];
        bool reaches[kStripDepth];
#pragma unroll
        for (int k = 0; k < kStripDepth; ++k) {
          offsets[k] = {0, group.by_address ? strip.first + strip.places[k] : 0};
          reaches[k] = strip.is_live[k] &&
                       (!group.by_address ||
                        find_source(term, axes, group.first_address + offsets[k].dst, offsets[k].src));
          is_written[k] |= reaches[k];
        }
        if (!group.by_address)
          add_offsets(axes + term.first_axis, term.rank, strip.first, strip.places, offsets);
        add(term, strip, reaches, offsets, totals);
      }
    }
  }
};

// Where no records overlap, every group is one term, and fewer registers will do.
template <class Stored, class Computed, bool kOverlaps>
__global__ void __launch_bounds__(kTileUnits, kOverlaps ? 2 : 3)
    add_terms(const WorkList<TermGroup> list, const Term* terms, const Members batch,
              const Owner<Stored, Computed> owner, const Batched<Stored> dst) {
  for (int64_t work = plane_index(); work < list.items * batch.slices; work += plane_count()) {
    const int64_t slice = batch.slices > 1 ? work / list.items : 0;
    int64_t item = work - slice * list.items;
    const TermGroup group = find_entry(list, item);
    const Strip strip(batch, slice, item, group.volume);
    Computed totals[kStripDepth] = {};
    Offsets offsets[kStripDepth];
    bool is_written[kStripDepth] = {};
    Stored* places[kStripDepth];
    const auto find_places = [&] {
#pragma unroll
      for (int k = 0; k < kStripDepth; ++k)
        places[k] = dst.of(strip.member + strip.later[k]) + group.first_address + offsets[k].dst;
    };
    if constexpr (kOverlaps) {
      owner.add_all(group, terms + group.first_term, strip, is_written, offsets, totals);
      find_places();
    } else {
      const Term& term = terms[group.first_term];
      add_offsets(owner.axes + term.first_axis, term.rank, strip.first, strip.places, offsets);
      find_places();
      owner.add(term, strip, strip.is_live, offsets, totals);
    }
#pragma unroll
    for (int k = 0; k < kStripDepth; ++k) {
      if (kOverlaps ? is_written[k] : strip.is_live[k]) *places[k] = convert<Stored>(totals[k]);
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
    const Members batch = members_for(call.members, plan.largest_group, coefficients.member_stride == 0);
    launch_planes(queue, plan.groups.items() * batch.slices,
                  plan.overlaps ? add_terms<Stored, Computed, true> : add_terms<Stored, Computed, false>,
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
