// The stride primitives on CUDA.
#pragma once

#include "core/stride/products.h"
#include "cuda/device.h"

namespace tensor0::cuda {

void copy(const stride::Call& call, int64_t item_bytes, const Queue& queue);
void update(const stride::Call& call, const stride::Update& update, const Queue& queue);
void dot(const stride::Call& call, const stride::Dot& dot, const Queue& queue);
// Accumulate and Reduce, which differ only in the layouts that they accept.
void sum(const stride::Call& call, stride::Arithmetic arithmetic, const stride::Coefficients& coefficients,
         const Queue& queue);
std::span<const stride::Product> block_matmul(const stride::ProductCall& call, const Queue& queue);

}  // namespace tensor0::cuda
