// Where the operations that cross entries find them. Generated CUDA kernels include this text.
#ifndef TENSOR0_ARRAY_SHAPES_H
#define TENSOR0_ARRAY_SHAPES_H

#ifndef __CUDACC_RTC__
#include "core/philox.h"
#endif

namespace tensor0 {

// How a factor of a product lies in its array. `outer` is the axis that the result keeps.
struct Factor {
  int count;  // Along the outer axis.
  int outer, inner;
};

struct ProductShape {
  Factor left, right;
  int depth;
};

// Bit 0 of `turned` says that the left factor is given as its transpose, and bit 1 the right one.
TENSOR0_FORMULA constexpr ProductShape product_shape(int left_size, int right_size, int depth, int turned) {
  const int rows = left_size / depth, columns = right_size / depth;
  const bool left = turned & 1, right = turned & 2;
  return {
      {rows, left ? 1 : depth, left ? rows : 1}, {columns, right ? depth : 1, right ? 1 : columns}, depth};
}

// The entry that `index` names among `size`: rounded down, and kept inside. NaN names entry 0.
template <class T>
TENSOR0_FORMULA int entry_at(T index, int size) {
  const T raised = index > 0 ? index : 0, last = static_cast<T>(size - 1);
  return static_cast<int>(raised < last ? raised : last);
}

}  // namespace tensor0

#endif
