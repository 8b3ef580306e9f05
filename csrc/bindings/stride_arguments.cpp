#include "bindings/stride_arguments.h"

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0::bindings {
namespace {

using stride::Arithmetic;

// The one stride that walks all of these axes in order, if there is one.
std::optional<int64_t> flat_stride(std::span<const int64_t> shape, std::span<const int64_t> steps) {
  std::optional<int64_t> inner;
  int64_t count = 1;
  for (size_t axis = shape.size(); axis-- > 0; count *= shape[axis]) {
    if (shape[axis] == 1) continue;
    if (!inner) inner = steps[axis];
    if (steps[axis] != *inner * count) return std::nullopt;
  }
  return inner.value_or(0);
}

stride::Footprint bytes_of(const Tensor& tensor) {
  const auto item_bytes = static_cast<int64_t>(tensor.element_size());
  std::vector<stride::Footprint::Step> steps = {{1, item_bytes}};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    steps.push_back({strides(tensor)[axis] * item_bytes, sizes(tensor)[axis]});
  return stride::Footprint::of(reinterpret_cast<intptr_t>(tensor.const_data_ptr()), std::move(steps));
}

constexpr const char* kMemoryRemedy = "Check the layout's sizes, or use a smaller batch.";

}  // namespace

bool is_complex(ScalarType dtype) {
  return dtype == ScalarType::ComplexHalf || dtype == ScalarType::ComplexFloat ||
         dtype == ScalarType::ComplexDouble;
}

bool is_double(ScalarType dtype) { return dtype == ScalarType::Double || dtype == ScalarType::ComplexDouble; }

StrideArguments::StrideArguments(stride::Primitive primitive, const Text& layout, const Tensor& src,
                                 const char* src_name)
    : operation_(name_of(primitive)),
      src_name_(src_name),
      layout_(stride::load_layout(layout.view())),
      place_(src),
      dtype_(src.scalar_type()) {
  if (const std::string& reason = objection(*layout_, primitive); !reason.empty())
    reject(operation_, ": ", reason);
  place_.require_here(src, operation_, src_name, src_name);
  check_length(src, src_name, layout_->src_size, "src_size");
  batch_ = sizes(src).first(src.dim() - 1);
  for (const int64_t size : batch_) members_ = saturating_product(members_, size);
  if (saturating_product(members_, std::max<int64_t>(layout_->volume, 1)) > stride::kMaxSize) {
    reject(operation_, ": a batch of shape ", tuple_text(batch_),
           " makes more than 2^48 elements. Use a smaller batch.");
  }
}

void StrideArguments::check_length(const Tensor& tensor, const char* name, int64_t length,
                                   const char* field) const {
  if (tensor.dim() == 0 || sizes(tensor).back() != length) {
    reject(operation_, ": ", name, " has shape ", tuple_text(sizes(tensor)), ", but the layout has ", field,
           "=", length, ". Storage is (*batch, size); flatten it, or change the layout.");
  }
}

void StrideArguments::check_destination(const Tensor& tensor, const char* name) const {
  place_.require_here(tensor, operation_, name, src_name_);
  check_length(tensor, name, layout_->dst_size, "dst_size");
  if (tensor.scalar_type() != dtype_) {
    reject(operation_, ": ", name, " is ", dtype_name(tensor.scalar_type()), ", but ", src_name_, " is ",
           dtype_name(dtype_), ". Convert one of them.");
  }
  if (!std::ranges::equal(sizes(tensor).first(tensor.dim() - 1), batch_)) {
    reject(operation_, ": ", name, " has shape ", tuple_text(sizes(tensor)), ", but the batch of ", src_name_,
           " is ", tuple_text(batch_), ". Expand them to one batch shape.");
  }
}

Storage storage_of(const Tensor& tensor, const char* name, bool must_be_contiguous) {
  char* const data = static_cast<char*>(data_of(tensor, name));
  const auto shape = sizes(tensor), steps = strides(tensor);
  const int64_t length = shape.back();
  if (!data) return {tensor, {nullptr, length}, false};
  const auto member_stride =
      tensor.numel() == length ? length : flat_stride(shape.first(shape.size() - 1), steps);
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % tensor.element_size() == 0;
  if (is_aligned && (length == 1 || steps.back() == 1) && member_stride &&
      (!must_be_contiguous || *member_stride == length)) {
    return {tensor, {data, *member_stride}, false};
  }
  Tensor plain = Place(tensor).empty(shape, tensor.scalar_type(), kMemoryRemedy);
  torch::stable::copy_(plain, tensor);
  return {plain, {static_cast<char*>(plain.mutable_data_ptr()), length}, true};
}

Tensor StrideArguments::output(std::optional<int64_t> length, ScalarType dtype) const {
  std::vector<int64_t> shape(batch_.begin(), batch_.end());
  if (length) shape.push_back(*length);
  return place_.result(shape, dtype, kMemoryRemedy);
}

Arithmetic StrideArguments::arithmetic(std::initializer_list<Coefficient> coefficients) const {
  bool is_wide = false;
  for (const Coefficient& coefficient : coefficients) {
    if (!coefficient.tensor) continue;
    place_.require_here(*coefficient.tensor, operation_, coefficient.name, src_name_);
    const ScalarType dtype = coefficient.tensor->scalar_type();
    if (is_complex(dtype) && !is_complex(dtype_)) {
      reject(operation_, ": ", coefficient.name, " is complex, but the storage is ", dtype_name(dtype_),
             ". Convert the storage to a complex dtype.");
    }
    is_wide |= is_double(dtype);
  }
  switch (dtype_) {
    case ScalarType::Half:
      return is_wide ? Arithmetic::f16_wide : Arithmetic::f16;
    case ScalarType::BFloat16:
      return is_wide ? Arithmetic::bf16_wide : Arithmetic::bf16;
    case ScalarType::Float:
      return is_wide ? Arithmetic::f32_wide : Arithmetic::f32;
    case ScalarType::ComplexFloat:
      return is_wide ? Arithmetic::c64_wide : Arithmetic::c64;
    case ScalarType::Double:
      return Arithmetic::f64;
    case ScalarType::ComplexDouble:
      return Arithmetic::c128;
    default:
      reject(operation_, ": ", src_name_, " is ", dtype_name(dtype_),
             ", but arithmetic needs float16, bfloat16, float32, float64, complex64 or complex128. Convert "
             "it first.");
  }
}

stride::Coefficients StrideArguments::coefficients(const Coefficient& given, Arithmetic arithmetic,
                                                   bool per_record) {
  if (!given.tensor) return {is_double(dtype_) ? given.number : static_cast<float>(given.number)};
  Tensor tensor = *given.tensor;
  const auto shape = sizes(*given.tensor);
  const bool has_records = per_record && !shape.empty();
  const auto leading = shape.first(shape.size() - has_records);
  const bool is_shared = leading.empty() || (leading.size() == 1 && leading[0] == 1);
  if ((!is_shared && !std::ranges::equal(leading, batch_)) ||
      (has_records && shape.back() != 1 && shape.back() != layout_->coefficients)) {
    reject(operation_, ": ", given.name, " has shape ", tuple_text(shape),
           ". Give it shape (), (1,) or the batch shape ", tuple_text(batch_),
           per_record ? concat(", followed by an axis for the ", layout_->coefficients, " records.") : ".");
  }
  const void* data = data_of(tensor, given.name);
  if (!data) return {};

  const auto convert_to = [&](ScalarType dtype) {
    Tensor converted = place_.empty(shape, dtype, kMemoryRemedy);
    torch::stable::copy_(converted, tensor);
    data = converted.const_data_ptr();
    tensor = converted_.emplace_back(converted);
  };
  const bool complex = is_complex(tensor.scalar_type());
  const auto type_for = [&](bool wide) {
    return complex ? (wide ? ScalarType::ComplexDouble : ScalarType::ComplexFloat)
                   : (wide ? ScalarType::Double : ScalarType::Float);
  };
  const Arithmetic computed = of_partial_sums(arithmetic);
  const ScalarType wanted = type_for(computed == Arithmetic::f64 || computed == Arithmetic::c128);
  // An integer takes the storage's precision, even beside a coefficient that is wider.
  if (tensor.scalar_type() != wanted && !is_double(tensor.scalar_type()) && !is_double(dtype_))
    convert_to(type_for(false));
  if (tensor.scalar_type() != wanted || !flat_stride(leading, strides(tensor))) convert_to(wanted);
  return {1, data, *flat_stride(leading, strides(tensor)),
          has_records && shape.back() != 1 ? strides(tensor).back() : 0, complex};
}

bool share_memory(const Tensor& a, const Tensor& b) {
  return a.numel() && b.numel() && may_intersect(bytes_of(a), bytes_of(b));
}

bool repeats_elements(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  std::vector<stride::Axis> axes;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    axes.push_back({sizes(tensor)[axis], 0, strides(tensor)[axis]});
    if (axes.back().size > 1 && axes.back().dst == 0) return true;
  }
  return !is_nested(axes, &stride::Axis::dst);
}

}  // namespace tensor0::bindings
