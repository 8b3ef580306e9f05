#include "cuda/stride/sum_plan.h"

#include <algorithm>
#include <bit>

#include "core/stride/overlap.h"
#include "core/stride/tiling.h"

namespace tensor0::cuda {
namespace {

using stride::Axis;
using stride::Record;

// An owner adds a fibre up to this long by itself.
constexpr int64_t kShortFibre = 16;
// Each unit adds at most this many terms one by one, and should have at least that many loads to issue.
constexpr int64_t kMostPerUnit = 128, kFewestPerUnit = 16;

class Builder {
 public:
  Builder(SumPlan& plan, const stride::Layout& layout, bool reads_partials)
      : plan_(plan), layout_(layout), reads_partials_(reads_partials) {}

  void add_group(std::span<const int32_t> records, bool by_address) {
    std::vector<Term> members;
    for (const int32_t index : records) members.push_back(term_of(layout_.records[index]));
    plan_.overlaps |= records.size() > 1;
    if (by_address) return add_windows(members);
    add_owners(members, members[0].dst_offset, volume_of(layout_.records[records[0]].kept()), false);
  }

  std::vector<DeviceAxis> axes;
  std::vector<Term> terms;

 private:
  void add_owners(std::span<const Term> members, int64_t first_address, int64_t volume, bool by_address) {
    plan_.groups.add({volume, first_address, static_cast<int32_t>(terms.size()),
                      static_cast<int32_t>(members.size()), by_address},
                     ceil_div(volume, kStrip));
    terms.insert(terms.end(), members.begin(), members.end());
    plan_.largest_group = std::max(plan_.largest_group, volume);
  }

  // A strip looks over every term of its group, which is quadratic in a long chain of records. So each window
  // of addresses is a group of its own. None is shorter than the mean term, which at most triples the terms.
  void add_windows(std::span<const Term> members) {
    const int64_t count = std::ssize(members);
    int64_t first = INT64_MAX, end = 0;
    double reach = 0;  // Of all terms, which may not fit an integer.
    for (const Term& term : members) {
      first = std::min(first, term.dst_offset);
      end = std::max(end, term.dst_last + 1);
      reach += term.dst_last + 1 - term.dst_offset;
    }
    const int64_t for_a_plane_of_terms = ceil_div(end - first, ceil_div(count, kPlane));
    const int64_t width = round_up(std::max<int64_t>(reach / count, for_a_plane_of_terms), kStrip);
    std::vector<std::vector<Term>> windows(ceil_div(end - first, width));
    for (const Term& term : members) {
      for (int64_t k = (term.dst_offset - first) / width; k <= (term.dst_last - first) / width; ++k)
        windows[k].push_back(term);
    }
    for (const std::vector<Term>& window : windows) {
      if (!window.empty()) add_owners(window, first, std::min(width, end - first), true);
      first += width;
    }
  }

  Term term_of(Record record) {
    bool is_folded = reads_partials_;
    for (size_t level = is_folded; volume_of(record.fibre()) > kShortFibre; is_folded = true)
      record = fold(record, level++);
    const int32_t first_axis = append_axes(axes, record.kept());
    append_axes(axes, record.fibre());
    return {record.src_offset,
            record.dst_offset,
            stride::Footprint::of_destination(record).last(),
            first_axis,
            static_cast<int32_t>(record.kept().size()),
            static_cast<int32_t>(record.fibre().size()),
            static_cast<int32_t>(volume_of(record.fibre())),
            static_cast<int32_t>(record.coefficient),
            is_folded};
  }

  // Gives the record that reads the partial sums instead, with the chunks as its fibre.
  Record fold(const Record& record, size_t level) {
    const int64_t outputs = volume_of(record.kept()), length = volume_of(record.fibre());
    // Neighbouring units must read neighbouring elements: of different outputs, or else of one fibre.
    const Axis& fastest = record.axes[fastest_first(record.axes, &Axis::src)[0]];
    const bool across_outputs = fastest.dst != 0 && fastest.size >= kPlane / 2;
    const auto wanted = static_cast<uint64_t>(std::max(ceil_div(length, kFewestPerUnit), kPlane / outputs));
    const int64_t team = across_outputs ? 1 : std::min<int64_t>(std::bit_ceil(wanted), kPlane);
    const int64_t chunk_length = team * kMostPerUnit, chunks = ceil_div(length, chunk_length);

    Record sums = {plan_.partials_per_member,
                   record.dst_offset,
                   {record.kept().begin(), record.kept().end()},
                   0,
                   record.coefficient};
    std::vector<Axis> in_source_order;
    int64_t stride = 1;
    for (const int axis : fastest_first(record.kept(), &Axis::src)) {
      in_source_order.insert(in_source_order.begin(), record.axes[axis]);
      sums.axes[axis].src = stride;
      stride *= record.axes[axis].size;
    }
    if (chunks > 1) sums.axes.push_back({chunks, outputs, 0});

    const int32_t first_axis = append_axes(axes, in_source_order);
    append_axes(axes, record.fibre());
    if (plan_.levels.size() <= level) plan_.levels.resize(level + 1);
    plan_.levels[level].add(
        {record.src_offset, sums.src_offset, length, chunks, device_axis({outputs, 0, 0}),
         static_cast<int32_t>(chunk_length), static_cast<int32_t>(team), first_axis,
         static_cast<int32_t>(in_source_order.size()), static_cast<int32_t>(record.fibre().size()),
         static_cast<int32_t>(record.coefficient)},
        ceil_div(outputs * chunks, kPlane / team));
    plan_.partials_per_member += outputs * chunks;
    return sums;
  }

  SumPlan& plan_;
  const stride::Layout& layout_;
  const bool reads_partials_;
};

}  // namespace

SumPlan::SumPlan(const stride::Layout& layout, bool reads_partials)
    : partials_per_member(reads_partials ? layout.src_size : 0), covers_all(destinations(layout).covers_all) {
  Builder builder(*this, layout, reads_partials);
  for (const stride::Destination& group : destinations(layout).groups) {
    const Record& first = layout.records[group.records[0]];
    if (group.records.size() == 1 && first.fibre().empty() && !reads_partials) {
      solitary.push_back(&first);
    } else {
      builder.add_group(group.records, !group.is_uniform);
    }
  }
  for (auto& level : levels) level.move_to(table);
  groups.move_to(table);
  axes_place = table.append(builder.axes);
  terms_place = table.append(builder.terms);
}

}  // namespace tensor0::cuda
