// The stride primitives on a CPU.
#pragma once

#include "core/stride/products.h"
#include "cpu/host.h"

namespace tensor0::cpu {

void copy(const stride::Call& call, int64_t item_bytes, const Threads& threads);
void update(const stride::Call& call, const stride::Update& update, const Threads& threads);
void dot(const stride::Call& call, const stride::Dot& dot, const Threads& threads);
// Accumulate and Reduce, which differ only in the layouts that they accept.
void sum(const stride::Call& call, stride::Arithmetic arithmetic, const stride::Coefficients& coefficients,
         const Threads& threads);
std::span<const stride::Product> block_matmul(const stride::ProductCall& call, const Threads& threads);

}  // namespace tensor0::cpu
