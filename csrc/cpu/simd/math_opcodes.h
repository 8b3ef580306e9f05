// The math opcodes on one vector. See [One copy per instruction set] in vector.h.
#pragma once

#include "core/gamma_slope.h"
#include "cpu/machine.h"
#include "cpu/simd/lanes.h"

namespace tensor0::cpu::TENSOR0_ISA {

template <class T>
struct MathOpcodes {
  using M = Lanes<T>;
  using Real = typename M::Real;

  TENSOR0_INLINE static Real flag(auto mask) { return mask ? M::splat(1) : M::splat(0); }

  TENSOR0_INLINE static Real each_lane(Real x, auto function) {
    for (int lane = 0; lane < M::kCount; ++lane) x[lane] = static_cast<T>(function(x[lane], lane));
    return x;
  }

  TENSOR0_INLINE static Real op_add(Real a, Real b) { return a + b; }
  TENSOR0_INLINE static Real op_sub(Real a, Real b) { return a - b; }
  TENSOR0_INLINE static Real op_mul(Real a, Real b) { return a * b; }
  TENSOR0_INLINE static Real op_div(Real a, Real b) { return a / b; }
  TENSOR0_INLINE static Real op_fma(Real a, Real b, Real c) { return M::fma(a, b, c); }
  TENSOR0_INLINE static Real op_scale(Real a, Real b) { return a == M::splat(0) ? M::splat(0) : a * b; }
  TENSOR0_INLINE static Real op_guard(Real a, Real b) { return b != M::splat(0) ? a : M::nan(); }
  TENSOR0_INLINE static Real op_neg(Real a) { return -a; }
  TENSOR0_INLINE static Real op_abs(Real a) { return M::abs(a); }
  TENSOR0_INLINE static Real op_floor(Real a) { return M::floor(a); }
  TENSOR0_INLINE static Real op_min(Real a, Real b) { return b != b ? b : smaller(b, a); }
  TENSOR0_INLINE static Real op_max(Real a, Real b) { return b != b ? b : larger(b, a); }
  TENSOR0_INLINE static Real op_sqrt(Real a) { return M::sqrt(a); }
  TENSOR0_INLINE static Real op_exp(Real a) { return M::exp(a); }
  TENSOR0_INLINE static Real op_expm1(Real a) { return M::expm1(a); }
  TENSOR0_INLINE static Real op_log(Real a) { return M::log(a); }
  TENSOR0_INLINE static Real op_log1p(Real a) { return M::log1p(a); }
  TENSOR0_INLINE static Real op_tanh(Real a) { return M::tanh(a); }
  TENSOR0_INLINE static Real op_lt(Real a, Real b) { return flag(a < b); }
  TENSOR0_INLINE static Real op_le(Real a, Real b) { return flag(a <= b); }
  TENSOR0_INLINE static Real op_eq(Real a, Real b) { return flag(a == b); }
  TENSOR0_INLINE static Real op_where(Real a, Real b, Real c) { return a != M::splat(0) ? b : c; }
  static Real op_gamma_slope(Real a, Real b) { return gamma_slope<M>(a, b); }
  static Real op_pow(Real a, Real b) {
    return each_lane(a, [&](T x, int lane) {
      return M::kDouble ? __builtin_pow(x, b[lane]) : __builtin_powf(x, b[lane]);
    });
  }
  template <bool kSine>
  [[gnu::noinline]] static Real far_wave(Real a, Real near) {
    const Real far = each_lane(a, [](T x, int) { return kSine ? __builtin_sin(x) : __builtin_cos(x); });
    return M::abs(a) > M::splat(M::kLargestAngle) ? far : near;
  }
  template <bool kSine>
  TENSOR0_INLINE static Real wave(Real a) {
    Real sine, cosine;
    M::sincos(a, sine, cosine);
    const Real near = kSine ? sine : cosine;
    return M::any(M::abs(a) > M::splat(M::kLargestAngle)) ? far_wave<kSine>(a, near) : near;
  }
  TENSOR0_INLINE static Real op_sin(Real a) { return wave<true>(a); }
  TENSOR0_INLINE static Real op_cos(Real a) { return wave<false>(a); }
  static Real op_atan(Real a) {
    return each_lane(a, [](T x, int) { return M::kDouble ? __builtin_atan(x) : __builtin_atanf(x); });
  }

  // Spare operands are ignored. An action that is no math opcode gives `a`.
  template <Action kAction>
  TENSOR0_INLINE static Real apply(Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c) {
#define TENSOR0_OPERANDS_1 a
#define TENSOR0_OPERANDS_2 a, b
#define TENSOR0_OPERANDS_3 a, b, c
#define X(name, operands) \
  if constexpr (kAction == Action::name) return op_##name(TENSOR0_OPERANDS_##operands);
    TENSOR0_MATH_OPCODES(X)
#undef X
    return a;
  }
};

}  // namespace tensor0::cpu::TENSOR0_ISA
