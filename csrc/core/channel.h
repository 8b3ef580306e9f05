// How an executor addresses one tensor of a path program. Generated CUDA kernels include this text.
#ifndef TENSOR0_CHANNEL_H
#define TENSOR0_CHANNEL_H

namespace tensor0 {

// Strides are in elements, and 0 along an axis that the tensor lacks.
struct Channel {
  void* data;
  long long member, path, row, step;
  long long is_double;  // Parameters come in either precision; other ports have that of the call.
};

}  // namespace tensor0

#endif
