// Random variates from Philox. See [Portable formulas] in philox.h.
//
// The counter is (path bits 0-31, path bits 32-47 | site << 16, position, 2 * attempt + half). A site is
// one draw of a model. Uniform, normal and exponential sites serve four steps from one block, at position
// step / 4; gamma draws, and Poisson draws of a large mean, use position step. Half 1 only supplies the low
// bits of a float64, so both precisions see the same noise.
#ifndef TENSOR0_DRAWS_H
#define TENSOR0_DRAWS_H

#ifndef __CUDACC_RTC__
#include "core/philox.h"
#endif

namespace tensor0 {

// Each attempt succeeds with a probability above 0.7. A lane that uses them all gives NaN.
constexpr unsigned kMaxAttempts = 64;

template <class M>
struct Noise {
  typename M::Word path_low, path_high;
  PhiloxKey key;
};

template <class M>
struct Bits {
  Four<typename M::Word> high, low;

  // On the open interval (0, 1).
  TENSOR0_FORMULA typename M::Real unit(int index) const { return M::unit(high.at[index], low.at[index]); }
};

// `position` is one number, or a word with one for each lane.
template <class M, class Position>
TENSOR0_FORMULA Bits<M> random_bits(const Noise<M>& noise, unsigned site, Position position,
                                    unsigned attempt) {
  Four<typename M::Word> counter = {
      {noise.path_low, noise.path_high ^ M::word(site << 16), M::word(position), M::word(2 * attempt)}};
  const Four<typename M::Word> high = philox<M>(counter, noise.key);
  if constexpr (sizeof(typename M::Scalar) == 8) {
    counter.at[3] = M::word(2 * attempt + 1);
    return {high, philox<M>(counter, noise.key)};
  } else {
    return {high, high};
  }
}

template <class M, class Position>
TENSOR0_FORMULA Four<typename M::Real> uniforms(const Noise<M>& noise, unsigned site, Position position,
                                                unsigned attempt = 0) {
  const Bits<M> bits = random_bits(noise, site, position, attempt);
  return {{bits.unit(0), bits.unit(1), bits.unit(2), bits.unit(3)}};
}

template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real box_muller_radius(Real u) {
  const Real exponential = M::minus_log_unit(u);
  return M::sqrt_positive(exponential + exponential);
}

// Takes a radius and a uniform; leaves two normals.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA void box_muller_turn(Real& first, Real& second) {
  Real sine, cosine;
  M::sincos_turns(second - M::splat(0.5), sine, cosine);
  second = first * sine;
  first = first * cosine;
}

// Takes two uniforms; leaves two normals.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA void box_muller(Real& first, Real& second) {
  first = box_muller_radius<M>(first);
  box_muller_turn<M>(first, second);
}

// box_muller of each pair of uniforms, up to the rounding of an angle that comes straight from its bits.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Four<Real> normals(const Noise<M>& noise, unsigned site, unsigned position,
                                   unsigned attempt = 0) {
  const Bits<M> bits = random_bits(noise, site, position, attempt);
  Four<Real> z;
  TENSOR0_UNROLL
  for (int first = 0; first < 4; first += 2) {
    const Real radius = box_muller_radius<M>(bits.unit(first));
    Real sine, cosine;
    M::sincos_bits(bits.high.at[first + 1], bits.low.at[first + 1], sine, cosine);
    z.at[first] = radius * cosine;
    z.at[first + 1] = radius * sine;
  }
  return z;
}

template <class M>
TENSOR0_FORMULA Four<typename M::Real> exponentials(const Noise<M>& noise, unsigned site, unsigned position) {
  const Four<typename M::Real> u = uniforms(noise, site, position);
  return {{M::minus_log_unit(u.at[0]), M::minus_log_unit(u.at[1]), M::minus_log_unit(u.at[2]),
           M::minus_log_unit(u.at[3])}};
}

constexpr double kSeriesRadius = 0.0625;

// log(1 + t) - t + t^2/2 - t^3/3 for |t| < kSeriesRadius. The acceptance tests below multiply it by a shape
// or a mean that may be huge, so it must be accurate relative to its own size.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real log1p_series_remainder(Real t) {
  constexpr int kLast = sizeof(typename M::Scalar) == 8 ? 16 : 10;
  Real series = M::splat(0);
  TENSOR0_UNROLL
  for (int k = kLast; k >= 4; --k) series = M::fma(series, t, M::splat((k % 2 ? 1.0 : -1.0) / k));
  return series * (t * t) * (t * t);
}

// One attempt of Marsaglia and Tsang (2000), from a normal and a uniform; -1 if it fails. A shape below 1 is
// raised by 1, which gamma_boost undoes.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real gamma_attempt(Real shape, Real z, Real u) {
  const Real one = M::splat(1), d = (shape < one ? shape + one : shape) - M::splat(1.0 / 3);
  const Real t = one / M::sqrt(M::splat(9) * d) * z;
  const Real v_minus_one = t * M::fma(t, t + M::splat(3), M::splat(3));
  const Real candidate =
      t > M::splat(-0.25) ? M::fma(d, v_minus_one, d) : d * (one + t) * (one + t) * (one + t);
  // The logarithm of the acceptance is at least -3/4 d t^4 / min(1, 1 + t), and that of u at most u - 1.
  const auto is_sure = (one - u) * (t < M::splat(0) ? one + t : one) > M::splat(0.75) * d * (t * t) * (t * t);
  if (!M::any(!is_sure)) return candidate;
  // The paper's Z^2/2 + d (1 - v + log v) with v = (1 + t)^3, after its leading terms have cancelled.
  const Real direct = M::log1p(t) - t + t * t * M::fma(t, M::splat(-1.0 / 3), M::splat(0.5));
  const Real log_acceptance =
      M::splat(3) * d * (M::abs(t) < M::splat(kSeriesRadius) ? log1p_series_remainder<M>(t) : direct);
  return is_sure || (t > -one && -M::minus_log_unit(u) < log_acceptance) ? candidate : -one;
}

template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real gamma_boost(Real shape, Real value, Real u) {
  const auto boosted = shape > M::splat(0) && shape < M::splat(1) && value >= M::splat(0);
  return M::any(boosted) ? (boosted ? value * M::exp(-M::minus_log_unit(u) / shape) : value) : value;
}

// Unit scale. Shape 0 gives 0; a negative or non-finite shape gives NaN.
template <class M, class Real = typename M::Real>
TENSOR0_LONG_FORMULA Real gamma(Noise<M> noise, unsigned site, unsigned step, Real shape,
                                unsigned first_attempt = 0) {
  const Real zero = M::splat(0);
  Real value = shape == zero ? zero : M::nan(), boost = M::splat(0.5);
  auto pending = shape > zero && shape < M::infinity();
  for (unsigned attempt = first_attempt; attempt < kMaxAttempts && M::any(pending); ++attempt) {
    Four<Real> u = uniforms(noise, site, step, attempt);
    box_muller<M>(u.at[0], u.at[1]);
    const Real candidate = gamma_attempt<M>(shape, u.at[0], u.at[2]);
    const auto accepted = pending && candidate >= zero;
    value = accepted ? candidate : value;
    boost = accepted ? u.at[3] : boost;
    pending = pending && !accepted;
  }
  return gamma_boost<M>(shape, value, boost);
}

// Inversion of the survival function, which keeps the digits of a tiny mean. `mean` is in [0, 10).
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real poisson_by_inversion(Real mean, Real u) {
  Real count = M::splat(0), mass = M::exp(-mean), tail = -M::expm1(-mean);
  auto pending = u < tail;
  for (int k = 1; k < 80 && M::any(pending); ++k) {
    const Real number = M::splat(k);
    count = pending ? number : count;
    mass = mass * mean / number;
    tail = tail - mass;
    // A geometric bound on the tail takes over once the subtraction has nothing but round-off left.
    const Real room = number + M::splat(1) - mean;
    pending = pending && u < tail && u * room < mass * mean;
  }
  return count;
}

// log P(N = count), with `excess` = count - mean given apart because a large count has lost its digits.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real poisson_log_mass(Real mean, Real count, Real excess) {
  const Real one = M::splat(1), delta = excess / mean;
  const Real near =
      delta * delta * M::fma(delta, M::fma(delta, M::splat(1.0 / 3), M::splat(-1.0 / 6)), M::splat(0.5));
  const Real by_series = M::fma(one + delta, log1p_series_remainder<M>(delta), near);
  const Real deviance =
      mean *
      (M::abs(delta) < M::splat(kSeriesRadius) ? by_series : M::fma(one + delta, M::log1p(delta), -delta));
  const Real r = one / count, r2 = r * r;
  Real stirling = M::fma(r2, M::splat(-1.0 / 1680), M::splat(1.0 / 1260));
  stirling = r * M::fma(r2, M::fma(r2, stirling, M::splat(-1.0 / 360)), M::splat(1.0 / 12));
  stirling = count == one ? M::splat(0.08106146679532726) : stirling;
  stirling = count == M::splat(2) ? M::splat(0.04134069595540929) : stirling;
  const Real log_mass = -deviance - M::splat(0.5) * M::log(M::splat(6.283185307179586) * count) - stirling;
  return count == M::splat(0) ? -mean : log_mass;
}

// Inversion of `quantile` below a mean of 10, transformed rejection above (Hoermann 1993). That starts at
// attempt 1, so the uniform may come from the same site. A negative or non-finite mean gives NaN.
template <class M, class Real = typename M::Real>
TENSOR0_LONG_FORMULA Real poisson_in_full(Noise<M> noise, unsigned site, unsigned step, Real mean,
                                          Real quantile) {
  const Real zero = M::splat(0), half = M::splat(0.5);
  Real value = mean == zero ? zero : M::nan();
  const auto small = mean > zero && mean < M::splat(10);
  if (M::any(small)) value = small ? poisson_by_inversion<M>(small ? mean : zero, quantile) : value;
  auto pending = mean >= M::splat(10) && mean < M::infinity();
  if (!M::any(pending)) return value;
  const Real whole = M::floor(mean), fraction = mean - whole;
  const Real b = M::fma(M::splat(2.53), M::sqrt(mean), M::splat(0.931));
  const Real a = M::fma(M::splat(0.02483), b, M::splat(-0.059));
  const Real hat_scale = M::splat(1.1239) + M::splat(1.1328) / (b - M::splat(3.4));
  for (unsigned attempt = 1; attempt < kMaxAttempts && M::any(pending); ++attempt) {
    const Four<Real> u = uniforms(noise, site, step, attempt);
    TENSOR0_UNROLL
    for (int pair = 0; pair < 4; pair += 2) {
      const Real centred = u.at[pair] - half, edge = half - M::abs(centred);
      const Real offset = M::floor(M::fma((a + a) / edge + b, centred, fraction + M::splat(0.43)));
      const Real count = whole + offset;
      const Real log_hat = M::log(u.at[pair + 1] * hat_scale / (a / (edge * edge) + b));
      const auto accepted =
          pending && count >= zero && log_hat <= poisson_log_mass<M>(mean, count, offset - fraction);
      value = accepted ? count : value;
      pending = pending && !accepted;
      if (!M::any(pending)) break;
    }
  }
  return value;
}

// The chance of any event is below the mean, and most means are tiny.
template <class M, class Real = typename M::Real>
TENSOR0_FORMULA auto may_count(Real mean, Real quantile) {
  return !(mean >= M::splat(0) && quantile > mean * M::splat(1.001));
}

template <class M, class Real = typename M::Real>
TENSOR0_FORMULA Real poisson(Noise<M> noise, unsigned site, unsigned step, Real mean, Real quantile) {
  return M::any(may_count<M>(mean, quantile)) ? poisson_in_full<M>(noise, site, step, mean, quantile)
                                              : M::splat(0);
}

}  // namespace tensor0

#endif
