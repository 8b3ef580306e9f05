// Layout preparation and inspection.
#include <pybind11/numpy.h>

#include <algorithm>

#include "bindings/module.h"
#include "core/error.h"
#include "core/stride/products.h"
#include "core/stride/roles.h"

namespace tensor0::bindings {
namespace {

using namespace stride;
using Integers = std::vector<int64_t>;
// The fields of the Python Record, in order.
using RecordFields = std::tuple<Integers, Integers, int64_t, Integers, int64_t, Integers>;

Record from_fields(const RecordFields& fields, int64_t index) {
  const auto& [shape, src_strides, src_offset, dst_strides, dst_offset, reduce_axes] = fields;
  const int64_t rank = std::ssize(shape);
  if (src_strides.size() != shape.size() || dst_strides.size() != shape.size()) {
    reject("layout: record ", index, " has shape ", tuple_text(shape), ", src_strides ",
           tuple_text(src_strides), " and dst_strides ", tuple_text(dst_strides),
           ". Give one stride for each axis.");
  }
  if (rank > kMaxRank) reject("layout: record ", index, " has ", rank, " axes; the limit is ", kMaxRank, ".");
  Record record = {src_offset, dst_offset, {}, 0, index};
  for (int64_t axis = 0; axis < rank; ++axis)
    record.axes.push_back({shape[axis], src_strides[axis], dst_strides[axis]});
  for (const int64_t axis : reduce_axes) {
    if (axis < -rank || axis >= rank || record.is_reduced((axis + rank) % rank)) {
      reject("layout: record ", index, " has reduce_axes ", tuple_text(reduce_axes), ". Name each of its ",
             rank, " axes at most once.");
    }
    record.reduced |= uint64_t{1} << (axis + rank) % rank;
  }
  return record;
}

// A row holds the two offsets, the shape, the source's strides and the destination's.
using Table = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

std::vector<Record> from_table(const Table& table) {
  const auto rows = table.unchecked<2>();
  if (rows.shape(1) % 3 != 2) reject("layout: a table of records cannot have ", rows.shape(1), " columns.");
  const int64_t rank = rows.shape(1) / 3;
  std::vector<Record> records(rows.shape(0));
  for (int64_t index = 0; index < rows.shape(0); ++index) {
    const int64_t* const row = rows.data(index, 0);
    records[index] = {row[0], row[1], std::vector<Axis>(rank), 0, index};
    for (int64_t axis = 0; axis < rank; ++axis)
      records[index].axes[axis] = {row[2 + axis], row[2 + rank + axis], row[2 + 2 * rank + axis]};
  }
  return records;
}

std::string prepared_text(std::vector<Record> records, int64_t src_size, int64_t dst_size) {
  const int64_t count = std::ssize(records);
  return remember_layout(std::make_shared<Layout>(std::move(records), src_size, dst_size, count));
}

RecordFields to_fields(const Record& record) {
  Integers shape, src_strides, dst_strides, reduce_axes;
  for (const Axis& axis : record.axes) {
    if (record.is_reduced(shape.size())) reduce_axes.push_back(std::ssize(shape));
    shape.push_back(axis.size), src_strides.push_back(axis.src), dst_strides.push_back(axis.dst);
  }
  return {shape, src_strides, record.src_offset, dst_strides, record.dst_offset, reduce_axes};
}

}  // namespace

void define_layouts(py::module_& module) {
  module.attr("MAX_RECORDS") = kMaxRecords;
  module.def("prepare_layout",
             [](const std::vector<RecordFields>& given, int64_t src_size, int64_t dst_size) {
               std::vector<Record> records;
               for (const RecordFields& fields : given)
                 records.push_back(from_fields(fields, std::ssize(records)));
               return prepared_text(std::move(records), src_size, dst_size);
             });
  module.def("prepare_table", [](const Table& table, int64_t src_size, int64_t dst_size) {
    return prepared_text(from_table(table), src_size, dst_size);
  });
  py::class_<LayoutAlias>(module, "LayoutAlias")
      .def(py::init([](std::string_view text) { return std::make_unique<LayoutAlias>(load_layout(text)); }))
      .def_readonly("text", &LayoutAlias::text);
  module.def("layout_records", [](std::string_view text) {
    const auto layout = load_layout(text);
    std::vector<RecordFields> records;
    for (const Record& record : layout->records) records.push_back(to_fields(record));
    return records;
  });
  module.def("layout_sizes", [](std::string_view text) {
    const auto layout = load_layout(text);
    return std::tuple(layout->src_size, layout->dst_size, layout->coefficients);
  });
  module.def("layout_objection", [](std::string_view text, std::string_view primitive) {
    const auto* found = std::ranges::find(kPrimitiveNames, primitive);
    if (found == std::end(kPrimitiveNames)) reject("there is no primitive called ", primitive, ".");
    return std::string(objection(*load_layout(text), static_cast<Primitive>(found - kPrimitiveNames)));
  });
  module.def("products_sizes", [](std::string_view text) {
    const auto products = load_products(text);
    return std::tuple(products->left_size, products->right_size, products->out_size);
  });
  module.def("writable_layout", [](std::string_view text) { return writable_text(*load_layout(text)); });
  module.def("transposed_layout", [](std::string_view text) { return transposed_text(*load_layout(text)); });
  module.def("unreduced_layout", [](std::string_view text) { return unreduced_text(*load_layout(text)); });
  module.def("selection_layout", [](std::string_view text) { return selection_text(*load_layout(text)); });
}

}  // namespace tensor0::bindings
