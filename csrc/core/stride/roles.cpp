#include "core/stride/roles.h"

#include <algorithm>

#include "core/error.h"
#include "core/stride/overlap.h"

namespace tensor0::stride {
namespace {

std::string describe_entangled(const Record& record, size_t index) {
  std::vector<int64_t> shape, strides;
  for (const Axis& axis : record.kept()) shape.push_back(axis.size), strides.push_back(axis.dst);
  return concat("record ", index, " may write one element twice, because its axes of lengths ",
                tuple_text(shape), " have the destination strides ", tuple_text(strides),
                ", which do not nest. Split it into several records.");
}

std::string find_objection(const Layout& layout, Primitive primitive) {
  const bool assigns = primitive == Primitive::copy || primitive == Primitive::update;
  for (size_t index = 0; index < layout.records.size(); ++index) {
    const Record& record = layout.records[index];
    if (record.reduced && primitive != Primitive::reduce) {
      return concat("record ", index, " has reduce_axes. Use reduce, or leave them out.");
    }
    if (primitive == Primitive::dot) continue;  // It only reads the destination.
    if (!is_nested(record.axes, &Axis::dst)) return describe_entangled(record, index);
    const size_t first_summed = record.kept().size();
    if (first_summed == record.axes.size() || record.is_reduced(first_summed)) continue;
    const std::string repeats = concat("record ", index, " writes index ", record.dst_offset,
                                       " more than once, because an axis of length ",
                                       record.axes[first_summed].size, " has a destination stride of 0. ");
    if (assigns) return repeats + "Use accumulate to sum it.";
    if (primitive == Primitive::reduce) return repeats + "Name it in reduce_axes to sum it.";
  }
  if (!assigns || !destinations(layout).clash) return "";
  const auto [first, second] = *destinations(layout).clash;
  return concat("records ", first, " and ", second,
                " overlap in the destination, or are too entangled to tell. Use accumulate to add them.");
}

// Splits `axes` into those that can stay in one record, longest first, and the rest.
std::vector<Axis> take_entangled(std::vector<Axis>& axes) {
  if (is_nested(axes, &Axis::dst)) return {};
  std::ranges::stable_sort(axes, std::greater(), &Axis::size);
  std::vector<Axis> nested, entangled;
  for (const Axis& axis : axes) {
    nested.push_back(axis);
    if (is_nested(nested, &Axis::dst)) continue;
    nested.pop_back();
    entangled.push_back(axis);
  }
  axes = std::move(nested);
  return entangled;
}

// A layout for accumulate that adds the same terms as `given`. Each index of a record's entangled axes
// becomes a record of its own.
std::string disentangled_text(std::vector<Record> given, int64_t src_size, int64_t dst_size,
                              int64_t coefficients) {
  std::vector<Record> records;
  for (size_t index = 0; index < given.size(); ++index) {
    Record& record = given[index];
    if (record.volume() == 0) continue;
    record.reduced = 0;
    const std::vector<Axis> entangled = take_entangled(record.axes);
    const int64_t pieces = volume_of(entangled);
    if (pieces > kMaxRecords - std::ssize(records)) {
      reject("layout: the reads of record ", index, " overlap so much that its gradient needs ", pieces,
             " records; the limit is ", kMaxRecords, " in all. Read them in two steps.");
    }
    for (int64_t piece = 0; piece < pieces; ++piece) {
      Record& shifted = records.emplace_back(record);
      int64_t rest = piece;
      for (const Axis& axis : entangled) {
        shifted.src_offset += rest % axis.size * axis.src;
        shifted.dst_offset += rest % axis.size * axis.dst;
        rest /= axis.size;
      }
    }
  }
  return Layout(std::move(records), src_size, dst_size, coefficients).text();
}

std::string rewritten_text(const Layout& layout, int64_t src_size, auto rewrite) {
  std::vector<Record> records = layout.records;
  for (Record& record : records) rewrite(record);
  return Layout(std::move(records), src_size, layout.dst_size, layout.coefficients).text();
}

}  // namespace

const std::string& objection(const Layout& layout, Primitive primitive) {
  return layout.memo<std::string>({static_cast<int64_t>(primitive)},
                                  [&] { return find_objection(layout, primitive); });
}

bool is_identity(const Layout& layout) {
  const auto stays = [](const Record& record) {
    return record.volume() == 0 ||
           (record.src_offset == record.dst_offset &&
            std::ranges::all_of(record.axes, [](const Axis& axis) { return axis.src == axis.dst; }));
  };
  return layout.memo<bool>({}, [&] { return std::ranges::all_of(layout.records, stays); });
}

std::string writable_text(const Layout& layout) {
  return disentangled_text(layout.records, layout.src_size, layout.dst_size, layout.coefficients);
}

std::string transposed_text(const Layout& layout) {
  std::vector<Record> records = layout.records;
  for (Record& record : records) {
    std::swap(record.src_offset, record.dst_offset);
    for (Axis& axis : record.axes) std::swap(axis.src, axis.dst);
  }
  return disentangled_text(std::move(records), layout.dst_size, layout.src_size, layout.coefficients);
}

std::string unreduced_text(const Layout& layout) {
  return rewritten_text(layout, layout.src_size, [](Record& record) { record.reduced = 0; });
}

std::string selection_text(const Layout& layout) {
  return rewritten_text(layout, layout.dst_size, [](Record& record) {
    record.src_offset = record.dst_offset;
    for (Axis& axis : record.axes) axis.src = axis.dst;
  });
}

}  // namespace tensor0::stride
