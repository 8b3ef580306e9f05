// One call of circulant noise or of a causal convolution, as both devices receive it.
#pragma once

#include <cstdint>

#include "core/fourier.h"

namespace tensor0 {

inline constexpr int kShortestLogLength = 6, kLongestLogLength = 29;

// There is at least one member, row and column.
struct FourierCall {
  bool convolves, double_precision;
  int64_t members;
  int64_t budget;  // Bytes of scratch, though one transform always gets what it needs.
  FourierWork work;

  int64_t length() const { return int64_t{1} << work.log_length; }
  int64_t items() const { return members * work.transforms; }
};

}  // namespace tensor0
