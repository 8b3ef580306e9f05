// One call of a stride primitive, as both devices receive it.
#pragma once

#include "core/stride/layout.h"
#include "core/stride/numbers.h"

namespace tensor0::stride {

// The last axis is contiguous, and the batch axes are flattened to one.
struct Storage {
  char* data;
  int64_t member_stride;  // In elements.
};

// The layout suits the primitive, and there is at least one member and one element of output. `dst` is
// fresh and contiguous, except for dot, which only reads it, and for an update in place.
struct Call {
  const Layout& layout;
  int64_t members;
  Storage src, dst;
};

struct Update {
  Arithmetic arithmetic;
  Coefficients alpha, beta;
  const char* base;  // With the strides of `dst`. If it is `dst`, unselected elements are already right.
};

struct Dot {
  Arithmetic arithmetic;
  bool conjugate_left;
  bool per_coefficient;  // One result for each coefficient index, instead of one for all records.
  char* out;
};

constexpr int64_t stored_bytes(Arithmetic arithmetic) {
  return with_types(arithmetic, [&]<class Stored, class Computed>() -> int64_t { return sizeof(Stored); });
}

constexpr int64_t computed_bytes(Arithmetic arithmetic) {
  return with_types(arithmetic, [&]<class Stored, class Computed>() -> int64_t { return sizeof(Computed); });
}

// The arithmetic of values that are stored as `arithmetic` computes them.
constexpr Arithmetic of_partial_sums(Arithmetic arithmetic) {
  return with_types(arithmetic, [&]<class Stored, class Computed>() {
    constexpr bool kDouble = std::is_same_v<RealOf<Computed>, double>;
    if (kIsComplex<Computed>) return kDouble ? Arithmetic::c128 : Arithmetic::c64;
    return kDouble ? Arithmetic::f64 : Arithmetic::f32;
  });
}

}  // namespace tensor0::stride
