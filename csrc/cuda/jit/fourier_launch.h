// The arguments of a Fourier kernel, shared with the host code that fills them in.
#ifndef TENSOR0_FOURIER_LAUNCH_H
#define TENSOR0_FOURIER_LAUNCH_H

#ifndef __CUDACC_RTC__
#include "core/fourier.h"
#endif

namespace tensor0 {

// What a pass reads: white noise, twisted rows, the last pass's result, or that times `factors`.
enum class FourierSource { noise, rows, scratch, product };
// What it writes: a pair of paths, an untwisted row, or scratch.
enum class FourierSink { pair, row, scratch };

struct FourierLaunch {
  FourierWork work;
  long long first_item, items;  // An item is one transform of one member.
  const void *from, *factors;
  void* to;
  long long factor_stride;  // From item to item.
  int log_done;             // Earlier passes have made transforms of 2^log_done points.
  int run;                  // A whole convolution takes this many items in turn, to reuse its weights.
};

}  // namespace tensor0

#endif
