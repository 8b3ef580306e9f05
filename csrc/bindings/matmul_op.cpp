// The operator block_matmul. docs/stride.md is its reference.
#include <algorithm>

#include "bindings/stride_arguments.h"
#include "core/error.h"
#include "cpu/stride/primitives.h"
#include "cuda/stride/primitives.h"

namespace tensor0::bindings {
namespace {

using stride::Product;

constexpr const char* kOperation = "block_matmul";

void check_factors(const Tensor& left, const Tensor& right, const stride::Products& products) {
  const ScalarType dtype = left.scalar_type();
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::Double, ScalarType::ComplexFloat,
                                   ScalarType::ComplexDouble};
  if (right.scalar_type() != dtype || std::ranges::find(kTypes, dtype) == std::end(kTypes)) {
    reject(kOperation, ": left is ", dtype_name(dtype), " and right is ", dtype_name(right.scalar_type()),
           ". Give both one of float32, float64, complex64 and complex128.");
  }
  if (left.dim() == 0 || right.dim() == 0 || sizes(left).back() != products.left_size ||
      sizes(right).back() != products.right_size ||
      !std::ranges::equal(sizes(left).first(left.dim() - 1), sizes(right).first(right.dim() - 1))) {
    reject(kOperation, ": left has shape ", tuple_text(sizes(left)), " and right ", tuple_text(sizes(right)),
           ", but they must be (*batch, ", products.left_size, ") and (*batch, ", products.right_size, ").");
  }
}

// The matrix of one block, with the members before it if there are several.
Tensor matrix_view(const Storage& storage, int64_t members, int64_t offset, int64_t rows, int64_t columns,
                   stride::MatrixStrides steps) {
  const int64_t shape[] = {members, rows, columns},
                strides[] = {storage.view.member_stride, steps.row, steps.column};
  const bool is_single = members == 1;
  return strided_view(storage.tensor, std::span(shape).subspan(is_single), strides + is_single, offset);
}

void multiply_with_torch(const Tensor& left, const Tensor& right, const Tensor& out) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(left), from(right), from(out)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher(out.dim() == 2 ? "aten::mm" : "aten::bmm", "out", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the result's handle.
}

Tensor block_matmul(Tensor left, Tensor right, Text text) {
  const auto products = stride::load_products(text.view());
  const Place place(left);
  place.require_here(left, kOperation, "left", "left");
  place.require_here(right, kOperation, "right", "left");
  check_factors(left, right, *products);
  const ScalarType dtype = left.scalar_type();
  std::vector<int64_t> shape(sizes(left).begin(), sizes(left).end());
  shape.back() = products->out_size;
  Tensor out = place.result(shape, dtype, "Check the sizes of the products, or use a smaller batch.");
  if (out.numel() == 0) return out;
  const Storage first = storage_of(left, "left"), second = storage_of(right, "right"),
                result = storage_of(out, "out");
  if (!products->covers_all) torch::stable::zero_(out);

  const int64_t members = out.numel() / products->out_size;
  const stride::ProductCall call = {*products,   members,          first.view,       second.view,
                                    result.view, is_double(dtype), is_complex(dtype)};
  std::span<const Product> others;
  run_on(
      place, [&](const cpu::Threads& threads) { others = cpu::block_matmul(call, threads); },
      [&](const auto& queue) { others = cuda::block_matmul(call, queue); });
  for (const Product& block : others) {
    multiply_with_torch(
        matrix_view(first, members, block.left, block.rows, block.depth, products->left_strides(block)),
        matrix_view(second, members, block.right, block.depth, block.columns, products->right_strides(block)),
        matrix_view(result, members, block.out, block.rows, block.columns, {block.columns, 1}));
  }
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def("block_matmul(Tensor left, Tensor right, str products) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { library.impl("block_matmul", TORCH_BOX(&block_matmul)); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { library.impl("block_matmul", TORCH_BOX(&block_matmul)); }

}  // namespace tensor0::bindings
