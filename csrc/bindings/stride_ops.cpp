// The stride operators. docs/operators.md is their reference.
#include <algorithm>

#include "bindings/boxed.h"
#include "bindings/stride_arguments.h"
#include "core/error.h"
#include "cpu/stride/primitives.h"
#include "cuda/stride/primitives.h"

namespace tensor0::bindings {
namespace {

using stride::Primitive;
using OptionalTensor = std::optional<Tensor>;

stride::Storage view_of(const Tensor& fresh, int64_t length) {
  return {static_cast<char*>(fresh.mutable_data_ptr()), length};
}

Tensor copy(Tensor src, Text layout, std::optional<ScalarType> dtype) {
  const StrideArguments arguments(Primitive::copy, layout, src, "src");
  const bool converts = dtype && *dtype != src.scalar_type();
  Storage source = storage_of(src, "src");
  // Whichever side is smaller is the one to convert.
  const bool converts_first = converts && arguments.layout().src_size <= arguments.layout().dst_size;
  const auto converted = [&](const Tensor& tensor) {
    Tensor result = arguments.output(sizes(tensor).back(), *dtype);
    return torch::stable::copy_(result, tensor);
  };
  if (converts_first) source = storage_of(converted(src), "src");
  const Tensor out = arguments.output(arguments.layout().dst_size, source.tensor.scalar_type());
  if (out.numel()) {
    const stride::Call call = {arguments.layout(), arguments.members(), source.view,
                               view_of(out, arguments.layout().dst_size)};
    const auto item_bytes = static_cast<int64_t>(out.element_size());
    run_on(
        arguments.place(), [&](const cpu::Threads& threads) { cpu::copy(call, item_bytes, threads); },
        [&](const auto& queue) { cuda::copy(call, item_bytes, queue); });
  }
  return converts && !converts_first ? converted(out) : out;
}

struct UpdateArguments : StrideArguments {
  UpdateArguments(const Tensor& src, const Tensor& base, const Text& layout, const Coefficient& alpha,
                  const Coefficient& beta)
      : StrideArguments(Primitive::update, layout, src, "src") {
    check_destination(base, "base");
    const stride::Arithmetic type = arithmetic({alpha, beta});
    update = {type, coefficients(alpha, type, false), coefficients(beta, type, false), nullptr};
  }

  void run(const Storage& src, const Storage& base, stride::Storage dst) {
    update.base = base.view.data;
    const stride::Call call = {layout(), members(), src.view, dst};
    run_on(
        place(), [&](const cpu::Threads& threads) { cpu::update(call, update, threads); },
        [&](const auto& queue) { cuda::update(call, update, queue); });
  }

  stride::Update update;
};

Tensor update(Tensor src, Tensor base, Text layout, OptionalTensor alpha, OptionalTensor beta,
              double alpha_value, double beta_value) {
  UpdateArguments arguments(src, base, layout, {"alpha", alpha, alpha_value}, {"beta", beta, beta_value});
  const Tensor out = arguments.output(arguments.layout().dst_size, src.scalar_type());
  if (out.numel())
    arguments.run(storage_of(src, "src"), storage_of(base, "base", true),
                  view_of(out, arguments.layout().dst_size));
  return out;
}

// An operator of its own, because a differentiated update in place is computed out of place.
void check_aliasing(Tensor src, Tensor base, Text layout, OptionalTensor alpha, OptionalTensor beta) {
  if (repeats_elements(base)) {
    reject("update_: elements of base may share memory (shape ", tuple_text(sizes(base)), ", strides ",
           tuple_text(strides(base)), "). Clone it first.");
  }
  for (const Coefficient& coefficient : {Coefficient{"alpha", alpha}, Coefficient{"beta", beta}}) {
    if (coefficient.tensor && share_memory(*coefficient.tensor, base))
      reject("update_: ", coefficient.name, " lies inside base. Clone it first.");
  }
  if (!share_memory(src, base)) return;
  bool is_base = src.const_data_ptr() == base.const_data_ptr() && std::ranges::equal(sizes(src), sizes(base));
  for (int64_t axis = 0; is_base && axis < base.dim(); ++axis)
    is_base = sizes(base)[axis] == 1 || strides(src)[axis] == strides(base)[axis];
  if (!is_base || !is_identity(*stride::load_layout(layout.view()))) {
    reject(
        "update_: src overlaps base, which is allowed only if they are one tensor and each element maps to "
        "itself. Clone src first.");
  }
}

void update_(Tensor src, Tensor base, Text layout, OptionalTensor alpha, OptionalTensor beta,
             double alpha_value, double beta_value) {
  UpdateArguments arguments(src, base, layout, {"alpha", alpha, alpha_value}, {"beta", beta, beta_value});
  check_aliasing(src, base, layout, alpha, beta);
  if (base.numel() == 0) return;
  data_of(base, "base");
  base.mutable_data_ptr();  // A lazily cloned tensor gets memory of its own.
  const Storage target = storage_of(base, "base");
  arguments.run(storage_of(src, "src"), target, target.view);
  if (target.is_copy) torch::stable::copy_(base, target.tensor);
}

Tensor sum(Primitive primitive, const Tensor& src, const Text& layout, const OptionalTensor& coefficients) {
  StrideArguments arguments(primitive, layout, src, "src");
  const Coefficient given = {"coefficients", coefficients};
  const stride::Arithmetic arithmetic = arguments.arithmetic({given});
  const stride::Coefficients factors = arguments.coefficients(given, arithmetic, true);
  const Tensor out = arguments.output(arguments.layout().dst_size, src.scalar_type());
  if (out.numel() == 0) return out;
  const Storage source = storage_of(src, "src");
  const stride::Call call = {arguments.layout(), arguments.members(), source.view,
                             view_of(out, arguments.layout().dst_size)};
  run_on(
      arguments.place(), [&](const cpu::Threads& threads) { cpu::sum(call, arithmetic, factors, threads); },
      [&](const auto& queue) { cuda::sum(call, arithmetic, factors, queue); });
  return out;
}

Tensor accumulate(Tensor src, Text layout, OptionalTensor coefficients) {
  return sum(Primitive::accumulate, src, layout, coefficients);
}

Tensor reduce(Tensor src, Text layout, OptionalTensor coefficients) {
  return sum(Primitive::reduce, src, layout, coefficients);
}

Tensor dot(Tensor left, Tensor right, Text layout, bool conjugate_left, bool per_record) {
  const StrideArguments arguments(Primitive::dot, layout, left, "left");
  arguments.check_destination(right, "right");
  const stride::Arithmetic arithmetic = arguments.arithmetic({});
  const Tensor out = arguments.output(
      per_record ? std::optional(arguments.layout().coefficients) : std::nullopt, left.scalar_type());
  if (out.numel() == 0) return out;
  const Storage first = storage_of(left, "left"), second = storage_of(right, "right");
  const stride::Call call = {arguments.layout(), arguments.members(), first.view, second.view};
  const stride::Dot product = {arithmetic, conjugate_left, per_record,
                               static_cast<char*>(out.mutable_data_ptr())};
  run_on(
      arguments.place(), [&](const cpu::Threads& threads) { cpu::dot(call, product, threads); },
      [&](const auto& queue) { cuda::dot(call, product, queue); });
  return out;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("copy", TENSOR0_BOX(&copy));
  library.impl("update", TENSOR0_BOX(&update));
  library.impl("update_", TENSOR0_BOX(&update_));
  library.impl("_check_aliasing", TENSOR0_BOX(&check_aliasing));
  library.impl("accumulate", TENSOR0_BOX(&accumulate));
  library.impl("reduce", TENSOR0_BOX(&reduce));
  library.impl("dot", TENSOR0_BOX(&dot));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def("copy(Tensor src, str layout, ScalarType? dtype=None) -> Tensor");
  library.def(
      "update(Tensor src, Tensor base, str layout, Tensor? alpha=None, Tensor? beta=None, float "
      "alpha_value=1., float beta_value=0.) -> Tensor");
  library.def(
      "update_(Tensor src, Tensor(a!) base, str layout, Tensor? alpha=None, Tensor? beta=None, float "
      "alpha_value=1., float beta_value=0.) -> ()");
  library.def("_check_aliasing(Tensor src, Tensor base, str layout, Tensor? alpha, Tensor? beta) -> ()");
  library.def("accumulate(Tensor src, str layout, Tensor? coefficients=None) -> Tensor");
  library.def("reduce(Tensor src, str layout, Tensor? coefficients=None) -> Tensor");
  library.def(
      "dot(Tensor left, Tensor right, str layout, bool conjugate_left=False, bool per_record=False) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { implement(library); }

}  // namespace tensor0::bindings
