// Circulant noise and causal convolution on a CPU.
#pragma once

#include "core/fourier_call.h"
#include "cpu/host.h"

namespace tensor0::cpu {

void run_fourier(const FourierCall& call, const Threads& threads);

}  // namespace tensor0::cpu
