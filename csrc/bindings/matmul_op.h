// What the operators block_matmul and network share: the block products of two storages.
#pragma once

#include "bindings/stride_arguments.h"
#include "core/stride/products.h"

namespace tensor0::bindings {

// A storage that lies in `tensor`, `offset` elements from its start.
struct Region {
  const Tensor* tensor;
  int64_t offset;
  stride::Storage view;
};

// Whether it is float32, float64, complex64 or complex128.
bool has_products(ScalarType dtype);

// Computes the blocks of `call` that a device's kernel has left.
void multiply_with_torch(const stride::ProductCall& call, std::span<const stride::Product> blocks,
                         const Region& left, const Region& right, const Region& out);

// `device` is the threads or the queue, whose namespace has the kernel. `out` is dense and not empty.
void multiply_blocks(const stride::Products& products, int64_t members, ScalarType dtype, const Region& left,
                     const Region& right, const Region& out, const auto& device) {
  const stride::ProductCall call = {products, members,          left.view,        right.view,
                                    out.view, is_double(dtype), is_complex(dtype)};
  multiply_with_torch(call, block_matmul(call, device), left, right, out);
}

}  // namespace tensor0::bindings
