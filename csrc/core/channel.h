// How an executor addresses one tensor of a path program. Generated CUDA kernels include this text.
#ifndef TENSOR0_CHANNEL_H
#define TENSOR0_CHANNEL_H

#ifndef __CUDACC_RTC__
#include "core/philox.h"
#endif

namespace tensor0 {

// A member of the batch, and one of the replicates among which its paths are dealt.
struct Member {
  long long number, replicate;
};

// Strides are in elements, and 0 along an axis that the tensor lacks.
struct Channel {
  void* data;
  long long member, path, row, step;
  long long is_double;  // Parameters come in either precision; other ports have that of the call.
  long long replicate = 0;

  TENSOR0_FORMULA long long start_of(Member of) const {
    return of.number * member + of.replicate * replicate;
  }
};

}  // namespace tensor0

#endif
