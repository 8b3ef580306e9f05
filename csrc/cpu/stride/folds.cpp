#include "cpu/stride/folds.h"

#include <algorithm>

#include "core/integer.h"
#include "core/stride/tiling.h"
#include "cpu/kernels.h"
#include "cpu/stride/tiles.h"

namespace tensor0::cpu {
namespace {

using stride::Axis;

constexpr int64_t kTileElements = 16384;
// Shorter runs leave the vectors idle, and are transposed first.
constexpr int64_t kShortestRow = 32, kShortestColumns = 16;
// Down a column the terms are added one by one, so these chunks are short.
constexpr int64_t kColumnChunk = 64, kWidestColumns = 4096;

}  // namespace

stride::Factor<double> factor_of(const stride::Coefficients& coefficients, stride::Arithmetic arithmetic,
                                 int64_t member, int64_t record) {
  return with_types(arithmetic, [&]<class Stored, class Computed>() -> stride::Factor<double> {
    const auto factor = coefficients.at<stride::RealOf<Computed>>(member, record);
    return {factor.re, factor.im};
  });
}

void add_as_tree(stride::Arithmetic arithmetic, char* partials, int64_t rows, int64_t length) {
  const auto add = kernels().run_kernels(of_partial_sums(arithmetic)).add;
  while (rows > 1) {
    const int64_t pairs = rows / 2;
    rows -= pairs;
    add(pairs * length, partials, false, partials + rows * length * computed_bytes(arithmetic), {1, 0});
  }
}

Parts::Parts(std::span<const Axis> axes, int64_t capacity) {
  for (const int axis : stride::fastest_first(axes, &Axis::src)) axes_.insert(axes_.begin(), axes[axis]);
  if (axes_.empty()) axes_.push_back({1, 0, 0});
  for (cut_ = axes_.size() - 1; cut_ > 0 && inner_volume_ * axes_[cut_].size <= capacity; --cut_)
    inner_volume_ *= axes_[cut_].size;
  extent_ = std::min(axes_[cut_].size, capacity / inner_volume_);
  count_ = stride::volume_of(std::span(axes_).first(cut_)) * ceil_div(axes_[cut_].size, extent_);
}

Parts::Part Parts::append_to(Box& box, int64_t number) const {
  const Axis& cut = axes_[cut_];
  const int64_t steps = ceil_div(cut.size, extent_), start = number % steps * extent_,
                length = std::min(extent_, cut.size - start);
  int64_t rest = number / steps;
  Part part = {(rest * cut.size + start) * inner_volume_, length * inner_volume_, start * cut.src};
  for (size_t axis = cut_; axis-- > 0; rest /= axes_[axis].size)
    part.src_offset += rest % axes_[axis].size * axes_[axis].src;
  box.append({length, cut.src, 0});
  for (size_t axis = cut_ + 1; axis < axes_.size(); ++axis)
    box.append({axes_[axis].size, axes_[axis].src, 0});
  return part;
}

std::optional<stride::Record> Folds::add(const stride::Record& record, bool is_only_writer) {
  const int64_t outputs = volume_of(record.kept()), length = volume_of(record.fibre());
  const Axis& fastest = record.axes[stride::fastest_first(record.axes, &Axis::src)[0]];
  const bool is_one_run = fastest.dst == 0 && fastest.src == 1 && fastest.size == length;
  const bool along_rows =
      is_one_run || (length >= kShortestRow && (fastest.dst == 0 || fastest.size < kShortestColumns));
  const int64_t chunk = !along_rows        ? kColumnChunk
                        : fastest.dst == 0 ? kTileElements
                                           : kTileElements / fastest.size;
  const Parts fibre(record.fibre(), chunk);
  const Parts kept(record.kept(), along_rows ? kTileElements / fibre.largest() : kWidestColumns);

  stride::Record sums = {partials_, record.dst_offset, kept.axes(), 0, record.coefficient};
  int64_t stride = 1;
  for (auto axis = sums.axes.rbegin(); axis != sums.axes.rend(); stride *= axis++->size) axis->src = stride;
  std::ranges::sort(sums.axes, std::greater(), &Axis::dst);
  const bool is_final = is_only_writer && fibre.count() == 1 &&
                        std::ranges::all_of(sums.axes, [](const Axis& axis) { return axis.src == axis.dst; });
  folds_.push_back({&record, along_rows, is_final, kept, fibre, outputs, partials_, tiles_});
  if (!is_final) partials_ += outputs * fibre.count();
  tiles_ += kept.count() * fibre.count();
  volume_ += record.volume();
  largest_tile_ = std::max(largest_tile_, kept.largest() * fibre.largest());
  return is_final ? std::nullopt : std::optional(sums);
}

void Folds::run(const stride::Call& call, stride::Arithmetic arithmetic,
                const stride::Coefficients& coefficients, char* partials, const stride::Storage& results,
                const Threads& threads) const {
  if (folds_.empty()) return;
  const int64_t item_bytes = stored_bytes(arithmetic), total_bytes = computed_bytes(arithmetic);
  const RunKernels& runs = kernels().run_kernels(arithmetic);
  const auto first_partial = [&](int64_t member, const Fold& fold) {
    if (fold.is_final)
      return results.data + (member * results.member_stride + fold.record->dst_offset) * total_bytes;
    return partials + (member * partials_ + fold.first_partial) * total_bytes;
  };

  const auto sum_tile = [&](int64_t member, int64_t tile, char* buffer) {
    const Fold& fold = *std::prev(std::ranges::upper_bound(folds_, tile, {}, &Fold::first_tile));
    // Neighbouring tiles are neighbours in the source.
    const int64_t number = tile - fold.first_tile,
                  inner_count = (fold.along_rows ? fold.fibre : fold.kept).count();
    const int64_t outer_number = number / inner_count, inner_number = number % inner_count;
    Box outer, inner;
    const Parts::Part rows = (fold.along_rows ? fold.kept : fold.fibre).append_to(outer, outer_number);
    const Parts::Part columns = (fold.along_rows ? fold.fibre : fold.kept).append_to(inner, inner_number);
    const char* x = call.src.data + (member * call.src.member_stride + fold.record->src_offset +
                                     rows.src_offset + columns.src_offset) *
                                        item_bytes;
    int64_t pitch = outer.axes().empty() ? 0 : outer.axes()[0].src;
    if (outer.axes().size() > 1 || inner.axes().size() > 1 ||
        (!inner.axes().empty() && inner.axes()[0].src != 1)) {
      for (const Axis& axis : inner.axes()) outer.append(axis);
      x = PackedSide(outer, &Axis::src, item_bytes).gather(x, buffer);
      pitch = columns.volume;
    }
    const int64_t output = fold.along_rows ? inner_number * fold.outputs + rows.first
                                           : outer_number * fold.outputs + columns.first;
    char* const totals = first_partial(member, fold) + output * total_bytes;
    const auto factor = factor_of(coefficients, arithmetic, member, fold.record->coefficient);
    if (fold.along_rows) return runs.sum_rows(rows.volume, columns.volume, totals, x, pitch, factor);
    for (int64_t row = 0; row < rows.volume; ++row)
      runs.add(columns.volume, totals, row == 0, x + row * pitch * item_bytes, factor);
  };

  const int64_t items = call.members * tiles_, buffer_bytes = round_up(largest_tile_ * item_bytes, 64);
  const int64_t workers = threads.workers_for(
      std::min(items, saturating_product(volume_, call.members, item_bytes) / kBytesPerWorker));
  const int64_t run_length = ceil_div(items, 16 * workers);
  const Scratch buffers(workers * buffer_bytes);
  threads.share(workers, ceil_div(items, run_length), [&](int64_t worker, int64_t run) {
    for (int64_t item = run * run_length; item < std::min(items, (run + 1) * run_length); ++item) {
      sum_tile(item / tiles_, item % tiles_, buffers.data() + worker * buffer_bytes);
    }
  });
  const int64_t count = std::ssize(folds_);
  share_range(
      call.members * count, partials_ * total_bytes / count, threads, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item) {
          const Fold& fold = folds_[item % count];
          add_as_tree(arithmetic, first_partial(item / count, fold), fold.fibre.count(), fold.outputs);
        }
      });
}

}  // namespace tensor0::cpu
