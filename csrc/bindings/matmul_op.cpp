// The operator block_matmul. docs/operators.md is its reference.
#include "bindings/matmul_op.h"

#include <algorithm>

#include "bindings/boxed.h"
#include "core/error.h"
#include "cpu/stride/primitives.h"
#include "cuda/stride/primitives.h"

namespace tensor0::bindings {
namespace {

using stride::Product;

constexpr const char* kOperation = "block_matmul";

void check_factors(const Tensor& left, const Tensor& right, const stride::Products& products) {
  const ScalarType dtype = left.scalar_type();
  if (right.scalar_type() != dtype || !has_products(dtype)) {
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
Tensor matrix_view(const Region& storage, int64_t members, int64_t offset, int64_t rows, int64_t columns,
                   stride::MatrixStrides steps) {
  const int64_t shape[] = {members, rows, columns},
                strides[] = {storage.view.member_stride, steps.row, steps.column};
  const bool is_single = members == 1;
  return strided_view(*storage.tensor, std::span(shape).subspan(is_single), strides + is_single,
                      storage.offset + offset);
}

void multiply_matrices(const Tensor& left, const Tensor& right, const Tensor& out) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(left), from(right), from(out)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher(out.dim() == 2 ? "aten::mm" : "aten::bmm", "out", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the result's handle.
}

Tensor multiply(Tensor left, Tensor right, Text text) {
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
  const auto run = [&](const auto& device) {
    multiply_blocks(*products, out.numel() / products->out_size, dtype, {&first.tensor, 0, first.view},
                    {&second.tensor, 0, second.view}, {&result.tensor, 0, result.view}, device);
  };
  run_on(place, run, run);
  return out;
}

}  // namespace

bool has_products(ScalarType dtype) {
  return is_double(dtype) || dtype == ScalarType::Float || dtype == ScalarType::ComplexFloat;
}

void multiply_with_torch(const stride::ProductCall& call, std::span<const Product> blocks, const Region& left,
                         const Region& right, const Region& out) {
  const stride::Products& products = call.products;
  for (const Product& block : blocks) {
    multiply_matrices(
        matrix_view(left, call.members, block.left, block.rows, block.depth, products.left_strides(block)),
        matrix_view(right, call.members, block.right, block.depth, block.columns,
                    products.right_strides(block)),
        matrix_view(out, call.members, block.out, block.rows, block.columns, {block.columns, 1}));
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def("block_matmul(Tensor left, Tensor right, str products) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { library.impl("block_matmul", TENSOR0_BOX(&multiply)); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { library.impl("block_matmul", TENSOR0_BOX(&multiply)); }

}  // namespace tensor0::bindings
