// How a gamma variate x moves with its shape a when its quantile is held fixed: -dP(a, x)/da over the
// density (implicit reparameterisation; Figurnov, Mohamed and Mnih 2018). See [Portable formulas] in
// philox.h.
#ifndef TENSOR0_GAMMA_SLOPE_H
#define TENSOR0_GAMMA_SLOPE_H

#ifndef __CUDACC_RTC__
#include "core/philox.h"
#endif

namespace tensor0 {

// The slowest case of either expansion, next to the region of gamma_slope_large, needs about 100 terms.
constexpr int kMaxSlopeTerms = 300;

// log(x) - digamma(a), for a > 0.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real log_minus_digamma(Real x, Real a) {
  const Real one = M::splat(1);
  Real shifts = M::splat(0);
  for (auto low = a < M::splat(12); M::any(low); low = a < M::splat(12)) {
    shifts = low ? shifts + one / a : shifts;
    a = low ? a + one : a;
  }
  const Real r = one / a, r2 = r * r;
  Real series = M::fma(r2, M::splat(1.0 / 132), M::splat(-1.0 / 240));
  series = M::fma(r2, M::fma(r2, M::fma(r2, series, M::splat(1.0 / 252)), M::splat(-1.0 / 120)),
                  M::splat(1.0 / 12));
  return M::log(x * r) + M::fma(r2, series, M::splat(0.5) * r) + shifts;
}

// The derivative of the power series of P(a, x), term by term.
template <class M, class Mask, class Real = typename M::Real>
TENSOR0_FORMULA Real gamma_slope_by_series(Real a, Real x, Mask pending) {
  const Real one = M::splat(1);
  Real factor = log_minus_digamma<M>(x, a + one), term = one, sum = factor, denominator = a;
  for (int k = 0; k < kMaxSlopeTerms && M::any(pending); ++k) {
    denominator = denominator + one;
    const Real reciprocal = one / denominator;
    term = term * x * reciprocal;
    factor = factor - reciprocal;
    sum = pending ? M::fma(term, factor, sum) : sum;
    pending = pending && term > M::epsilon() * M::abs(sum);
  }
  return -(x / a) * sum;
}

// Lentz's evaluation of the continued fraction h of Q(a, x), carrying d(log h)/da beside it.
template <class M, class Mask, class Real = typename M::Real>
TENSOR0_FORMULA Real gamma_slope_by_fraction(Real a, Real x, Mask pending) {
  const Real one = M::splat(1);
  Real b = x + one - a;
  Real d = one / b, d_slope = d * d, inverse_c = M::splat(0), c_slope = M::splat(0);
  Real h = d, log_h_slope = d;
  for (int k = 1; k < kMaxSlopeTerms && M::any(pending); ++k) {
    const Real number = M::splat(k), numerator = number * (a - number);
    b = b + M::splat(2);
    const Real denominator_slope = number * d + numerator * d_slope - one;
    d = one / M::fma(numerator, d, b);
    d_slope = -denominator_slope * d * d;
    c_slope = inverse_c * (number - numerator * c_slope * inverse_c) - one;
    const Real c = M::fma(numerator, inverse_c, b);
    inverse_c = one / c;
    const Real ratio = c * d, change = c_slope * inverse_c - denominator_slope * d;
    h = pending ? h * ratio : h;
    log_h_slope = pending ? log_h_slope + change : log_h_slope;
    pending = pending && M::abs(ratio - one) + M::abs(change) > M::splat(4) * M::epsilon();
  }
  return x * h * (log_minus_digamma<M>(x, a) + log_h_slope);
}

// Coefficient `power` of E_order in the expansion slope = (1 + t) sum_k E_k(t) / a^k, t = x/a - 1. The
// slope's differential equation in x gives E_0 = log(1 + t)/t and t E_(k+1) = (1 + t) E_k' + constant.
template <int kOrder>
TENSOR0_FORMULA constexpr double large_shape_coefficient(int power) {
  if constexpr (kOrder == 0) {
    return (power % 2 ? -1.0 : 1.0) / (power + 1);
  } else {
    return (power + 2) * large_shape_coefficient<kOrder - 1>(power + 2) +
           (power + 1) * large_shape_coefficient<kOrder - 1>(power + 1);
  }
}

template <class M, int kOrder, int kTerms, int kPower = 0, class Real = typename M::Real>
TENSOR0_FORMULA Real large_shape_term(Real t) {
  constexpr double kCoefficient = large_shape_coefficient<kOrder>(kPower);
  if constexpr (kPower + 1 == kTerms) {
    return M::splat(kCoefficient);
  } else {
    return M::fma(large_shape_term<M, kOrder, kTerms, kPower + 1>(t), t, M::splat(kCoefficient));
  }
}

// For a >= 50 and |x/a - 1| < 0.4, where the other two need of the order of sqrt(a) terms.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real gamma_slope_large(Real a, Real x) {
  const Real r = M::splat(1) / a, t = (x - a) * r;
  Real sum = M::fma(large_shape_term<M, 4, 10>(t), r, large_shape_term<M, 3, 14>(t));
  sum = M::fma(sum, r, large_shape_term<M, 2, 18>(t));
  sum = M::fma(sum, r, large_shape_term<M, 1, 22>(t));
  return x * r * M::fma(sum, r, large_shape_term<M, 0, 28>(t));
}

// 0 where x has underflowed; NaN unless a is positive and both are finite.
template <class M, class Real = typename M::Real>
TENSOR0_LONG_FORMULA Real gamma_slope(Real a, Real x) {
  const Real zero = M::splat(0), one = M::splat(1);
  const Real smallest = M::splat(sizeof(typename M::Scalar) == 8 ? 0x1p-1022 : 0x1p-126);
  const auto has_shape = a > zero && a < M::infinity();
  const auto valid = has_shape && x >= smallest && x < M::infinity();
  Real slope = has_shape && x >= zero && x < smallest ? zero : M::nan();
  a = valid ? a : one;
  const auto large = valid && a >= M::splat(50) && M::abs(x - a) < M::splat(0.4) * a;
  const auto below = valid && !large && x < a + M::splat(2);
  const auto above = valid && !large && !below;
  if (M::any(large)) slope = large ? gamma_slope_large<M>(a, x) : slope;
  if (M::any(below)) slope = below ? gamma_slope_by_series<M>(a, x, below) : slope;
  if (M::any(above)) slope = above ? gamma_slope_by_fraction<M>(a, x, above) : slope;
  return slope;
}

}  // namespace tensor0

#endif
