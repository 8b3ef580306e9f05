// Circulant noise and causal convolution on a CUDA device.
#pragma once

#include "core/fourier_call.h"
#include "cuda/device.h"

namespace tensor0::cuda {

void run_fourier(const FourierCall& call, const Queue& queue);

}  // namespace tensor0::cuda
