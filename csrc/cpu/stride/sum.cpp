// Accumulate and Reduce. Fibres are summed first; then each destination's owner adds its terms in order.
#include <algorithm>
#include <deque>
#include <optional>

#include "core/integer.h"
#include "core/stride/overlap.h"
#include "cpu/kernels.h"
#include "cpu/stride/folds.h"
#include "cpu/stride/primitives.h"
#include "cpu/stride/tiles.h"

namespace tensor0::cpu {
namespace {

using stride::Axis;

struct Term {
  bool is_folded;  // It reads the sums of its fibre, which already have its coefficient.
  bool starts;     // It is the first to write its elements.
};

// No two tasks of one pass share a destination. A group of small records is one task. A group with a large
// record adds one record a pass, so that all threads can work on it.
struct SumPlan {
  struct Pass {
    TilePlan tiles;
    std::vector<Term> terms;
  };

  Folds folds;
  std::deque<stride::Record> folded;
  std::vector<Pass> passes;

  SumPlan(const stride::Layout& layout, int64_t total_bytes) {
    std::vector<std::pair<std::vector<Piece>, std::vector<Term>>> lists;
    for (const stride::Destination& group : destinations(layout).groups) {
      const bool is_small = std::ranges::all_of(group.records, [&](int32_t index) {
        return volume_of(layout.records[index].kept()) <= kSmallRecord;
      });
      for (size_t position = 0; position < group.records.size(); ++position) {
        const stride::Record& record = layout.records[group.records[position]];
        const bool is_folded = !record.fibre().empty();
        const auto sums = is_folded ? folds.add(record, group.records.size() == 1) : std::nullopt;
        if (is_folded && !sums) continue;
        const size_t pass = is_small ? 0 : position;
        if (pass == lists.size()) lists.emplace_back();
        lists[pass].first.push_back(
            {is_folded ? &folded.emplace_back(*sums) : &record, is_small && position > 0});
        lists[pass].second.push_back({is_folded, position == 0});
      }
    }
    for (auto& [pieces, terms] : lists)
      passes.push_back({TilePlan(std::move(pieces), total_bytes), std::move(terms)});
  }
};

// A run this long pays for a call of the vector kernel.
constexpr int64_t kLongRunBytes = 192;

// totals += factor x, element by element as RunKernels::add does it, over at most three axes.
template <class T, bool kStarts>
void add_box(T* totals, const T* x, stride::RealOf<T> factor, std::span<const Axis> axes) {
  const auto axis = [&](size_t back) {
    return back < axes.size() ? axes[axes.size() - 1 - back] : Axis{1, 1, 1};
  };
  const Axis inner = axis(0), middle = axis(1), outer = axis(2);
  const stride::Factor<stride::RealOf<T>> real = {factor, 0};
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = 0; j < middle.size; ++j) {
      T* __restrict const to = totals + i * outer.dst + j * middle.dst;
      const T* __restrict const from = x + i * outer.src + j * middle.src;
      for (int64_t k = 0; k < inner.size; ++k)
        to[k * inner.dst] = (kStarts ? T{} : to[k * inner.dst]) + real.times(from[k * inner.src]);
    }
  }
}

// Adds a box where it lies, if that is quicker than packing both its sides. It is for sums that are computed
// as they are stored.
bool add_unpacked(stride::Arithmetic arithmetic, const RunKernels& runs, char* totals, bool starts,
                  const char* x, stride::Factor<double> factor, const Box& box) {
  const auto axes = box.axes();
  const int64_t item_bytes = stored_bytes(arithmetic);
  const bool has_runs = !axes.empty() && axes.back().src == 1 && axes.back().dst == 1;
  if (has_runs && axes.back().size * item_bytes >= kLongRunBytes) {
    walk(axes.first(axes.size() - 1), [&](int64_t src, int64_t dst) {
      runs.add(axes.back().size, totals + dst * item_bytes, starts, x + src * item_bytes, factor);
    });
    return true;
  }
  if (axes.size() > 3 || factor.im != 0 || factor.is_zero() || box.volume() > (has_runs ? 16 : 4) * kTinyBox)
    return false;
  with_types(arithmetic, [&]<class Stored, class Computed>() {
    if constexpr (std::is_same_v<Stored, Computed>) {
      (starts ? add_box<Stored, true> : add_box<Stored, false>)(reinterpret_cast<Stored*>(totals),
                                                                reinterpret_cast<const Stored*>(x), factor.re,
                                                                axes);
    }
  });
  return true;
}

}  // namespace

void sum(const stride::Call& call, stride::Arithmetic arithmetic, const stride::Coefficients& coefficients,
         const Threads& threads) {
  const int64_t item_bytes = stored_bytes(arithmetic), total_bytes = computed_bytes(arithmetic);
  const int64_t count = call.members * call.layout.dst_size;
  const SumPlan& plan =
      call.layout.memo<SumPlan>({total_bytes}, [&] { return SumPlan(call.layout, total_bytes); });
  const Scratch partials(saturating_product(call.members, plan.folds.partials_per_member(), total_bytes));

  // Running totals are rounded to narrower storage only once.
  std::optional<Scratch> wide;
  if (total_bytes != item_bytes) wide.emplace(count * total_bytes);
  const stride::Storage totals = {wide ? wide->data() : call.dst.data, call.dst.member_stride};
  const stride::Storage sums = {partials.data(), plan.folds.partials_per_member()};
  if (!destinations(call.layout).covers_all) fill_output(totals.data, nullptr, count * total_bytes, threads);
  plan.folds.run(call, arithmetic, coefficients, partials.data(), totals, threads);
  const RunKernels &runs = kernels().run_kernels(arithmetic),
                   &partial_runs = kernels().run_kernels(of_partial_sums(arithmetic));

  for (const SumPlan::Pass& pass : plan.passes) {
    pass.tiles.run(call.members, coefficients.member_stride == 0, threads, [&](const RecordTile& tile) {
      const Term term = pass.terms[tile.piece];
      const stride::Storage& src = term.is_folded ? sums : call.src;
      const int64_t src_bytes = term.is_folded ? total_bytes : item_bytes;
      const auto factor = term.is_folded ? stride::Factor<double>{1, 0}
                                         : factor_of(coefficients, arithmetic, tile.member,
                                                     pass.tiles.pieces()[tile.piece].record->coefficient);
      Box box;
      tile.fill(box, src, totals);
      const char* const from = src.data + tile.src_index(src) * src_bytes;
      char* const dst = totals.data + tile.dst_index(totals) * total_bytes;
      if (!wide && add_unpacked(arithmetic, runs, dst, term.starts, from, factor, box)) return;
      const char* x = PackedSide(box, &Axis::src, src_bytes).gather(from, tile.buffer(0), tile.spare());
      const PackedSide written(box, &Axis::dst, total_bytes);
      if (!term.starts) written.gather(dst, tile.buffer(1));
      (term.is_folded ? partial_runs : runs)
          .add(box.volume(), written.place(dst, tile.buffer(1)), term.starts, x, factor);
      written.scatter(dst, tile.buffer(1));
    });
  }
  if (!wide) return;
  share_range(count, total_bytes, threads, [&](int64_t begin, int64_t end) {
    runs.narrow(end - begin, call.dst.data + begin * item_bytes, totals.data + begin * total_bytes);
  });
}

}  // namespace tensor0::cpu
