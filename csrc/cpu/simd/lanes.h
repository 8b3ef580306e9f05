// The policy that runs the portable formulas across a vector of paths, with the elementary functions that
// they and the programs need. Those are Taylor series on a reduced argument, good to a few last places.
#pragma once

#include <type_traits>

#include "cpu/simd/vector.h"

namespace tensor0::cpu::TENSOR0_ISA {

template <class T>
struct Lanes {
  static constexpr bool kDouble = sizeof(T) == 8;
  static constexpr int kCount = kVectorBytes / sizeof(T);

  using Scalar = T;
  using Real = Vector<T>;
  using Unsigned = std::conditional_t<kDouble, uint64_t, uint32_t>;
  using Bits = Vector<Unsigned>;

  // A word sits in the low half of a 64-bit lane, where the widening multiply wants it; the high half is
  // junk. Floats have twice the lanes, so their even and odd paths take a part each.
  static constexpr int kParts = kDouble ? 1 : 2;
  struct Word {
    Vector<uint64_t> part[kParts];

    TENSOR0_INLINE Word operator^(Word other) const {
      for (int i = 0; i < kParts; ++i) other.part[i] ^= part[i];
      return other;
    }
  };

  TENSOR0_INLINE static Word word(Word lanes) { return lanes; }
  TENSOR0_INLINE static Word word(uint32_t value) {
    Word result;
    for (auto& part : result.part) part = (Vector<uint64_t>)(Vector<uint32_t>{} + value);
    return result;
  }

  TENSOR0_INLINE static void multiply_wide(Word a, uint32_t b, Word& high, Word& low) {
    for (int i = 0; i < kParts; ++i) {
      low.part[i] = multiply_low_halves(a.part[i], b);
      high.part[i] = low.part[i] >> 32;
    }
  }

  // The two halves of the indices first + offsets.
  TENSOR0_INLINE static void path_words(uint64_t first, Bits offsets, Word& low, Word& high) {
    for (int i = 0; i < kParts; ++i) {
      low.part[i] = ((Vector<uint64_t>)offsets >> 32 * i & 0xFFFFFFFFu) + first;
      high.part[i] = low.part[i] >> 32;
    }
  }

  TENSOR0_INLINE static Bits counting_from(int64_t first) {
    Bits ramp;
    for (int lane = 0; lane < kCount; ++lane) ramp[lane] = lane;
    return ramp + static_cast<Unsigned>(first);
  }

  TENSOR0_INLINE static Real unit(Word high, [[maybe_unused]] Word low) {
    if constexpr (kDouble) {
      const Bits fraction = join_low_halves(low.part[0], high.part[0]) >> 12;
      return (Real)(fraction | (Bits)splat(1)) - splat(1 - 0x1p-53);
    } else {
      const Bits words = (Bits)join_low_halves(high.part[0], high.part[1]);
      const Real u =
          fma(__builtin_convertvector((Vector<int32_t>)(words >> 1), Real), splat(0x1p-31), splat(0x1p-32));
      const auto bits = (Vector<int32_t>)u, below_one = (Vector<int32_t>)splat(1 - 0x1p-24);
      return (Real)(bits < below_one ? bits : below_one);
    }
  }

  TENSOR0_INLINE static Real splat(double value) { return static_cast<T>(value) - Real{}; }
  TENSOR0_INLINE static Real nan() { return splat(__builtin_nan("")); }
  TENSOR0_INLINE static Real infinity() { return splat(__builtin_inf()); }
  TENSOR0_INLINE static Real epsilon() { return splat(kDouble ? 0x1p-52 : 0x1p-23); }
  TENSOR0_INLINE static bool any(auto mask) { return any_lane(mask); }
  TENSOR0_INLINE static Real fma(Real a, Real b, Real c) { return multiply_add(a, b, c); }
  TENSOR0_INLINE static Real sqrt(Real x) { return square_root(x); }
  TENSOR0_INLINE static Real sqrt_positive(Real x) { return square_root(x); }
  TENSOR0_INLINE static Real abs(Real x) { return (Real)((Bits)x & ~kSign); }

  TENSOR0_INLINE static Real floor(Real x) {
    const Real nearest = with_sign_of((abs(x) + splat(kTwoToMantissa)) - splat(kTwoToMantissa), x);
    return abs(x) < splat(kTwoToMantissa) ? (nearest > x ? nearest - splat(1) : nearest) : x;
  }

  TENSOR0_INLINE static Real exp(Real x) {
    x = clamp(x, kDouble ? -746 : -104, kDouble ? 710 : 89);
#if defined(__AVX512F__)
    // The same two roundings, in fewer instructions.
    Bits exponent;
    const Real fraction = reduce_exponential(x, exponent);
    return times_power_of_two(fraction + splat(1),
                              (Real)(exponent + (Bits)splat(kRounder)) - splat(kRounder));
#else
    Real first, second;
    const Real fraction = split_exponential(x, first, second);
    return fma(fraction, first, first) * second;
#endif
  }

  TENSOR0_INLINE static Real expm1(Real x) {
    Real first, second;
    const Real fraction = split_exponential(clamp(x, -40, kDouble ? 710 : 89), first, second);
    const Real power = first * second;
    return x > splat(40) ? fma(fraction, first, first) * second : fma(fraction, power, power - splat(1));
  }

  TENSOR0_INLINE static Real tanh(Real x) {
    // This is expm1 of a number from 0 to 40, for which one power of two will do.
    const Real doubled = abs(x + x);
    Bits exponent;
    const Real fraction = reduce_exponential(splat(40) < doubled ? splat(40) : doubled, exponent);
    const Real power = (Real)((exponent + kBias) << kMantissa),
               growth = fma(fraction, power, power - splat(1));
    return with_sign_of(growth / (growth + splat(2)), x);
  }

  TENSOR0_INLINE static Real log(Real x) {
    const auto tiny = x < splat(kDouble ? 0x1p-1022 : 0x1p-126);
    const Real value = log_normal(tiny ? x * splat(0x1p60) : x, tiny ? splat(60) : splat(0));
    const Real special = x == splat(0) ? -infinity() : (x < splat(0) ? nan() : x);
    return x > splat(0) && x < infinity() ? value : special;
  }

  TENSOR0_INLINE static Real log1p(Real x) {
    const Real sum = x + splat(1), value = log(sum);
    return sum > splat(0) && sum < infinity() ? value + (x - (sum - splat(1))) / sum : value;
  }

  // For u in (0, 1), as `unit` gives it.
  TENSOR0_INLINE static Real minus_log_unit(Real u) { return -log_normal(u, splat(0)); }

  // Of the angle 2 pi turns, for |turns| <= 1/2.
  TENSOR0_INLINE static void sincos_turns(Real turns, Real& sine, Real& cosine) {
    const Real shifted = fma(turns, splat(4), splat(kRounder));
    const Real angle = fma(shifted - splat(kRounder), splat(-0.25), turns) * splat(6.283185307179586);
    sincos_reduced(angle, (Bits)shifted, sine, cosine);
  }

  static constexpr double kLargestAngle = 1024;

  // For |x| <= kLargestAngle. The first three parts of pi/2 are short, so their multiples are exact.
  TENSOR0_INLINE static void sincos(Real x, Real& sine, Real& cosine) {
    constexpr double kDoubleParts[] = {0x1.921fb54442p+0, 0x1.a308d31318p-41, 0x1.8a2e037072p-81,
                                       0x1.44a409382229ap-121};
    constexpr double kFloatParts[] = {0x1.9218p+0, 0x1.ed5p-14, 0x1.10bp-30, 0x1.18469898cc517p-44};
    const Real shifted = fma(x, splat(0.6366197723675814), splat(kRounder)),
               quadrants = shifted - splat(kRounder);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) x = fma(quadrants, splat(-(kDouble ? kDoubleParts : kFloatParts)[i]), x);
    sincos_reduced(x, (Bits)shifted, sine, cosine);
  }

 private:
  static constexpr int kWidth = 8 * sizeof(T), kMantissa = kDouble ? 52 : 23, kBias = kDouble ? 1023 : 127;
  static constexpr Unsigned kSign = Unsigned{1} << (kWidth - 1);
  static constexpr double kTwoToMantissa = kDouble ? 0x1p52 : 0x1p23;
  // Adding this rounds to an integer and leaves that integer in the low bits.
  static constexpr double kRounder = 1.5 * kTwoToMantissa;
  // ln 2 in two parts; the first is short, so its product with an exponent is exact.
  static constexpr double kLn2High = kDouble ? 0x1.62e42feep-1 : 0x1.63p-1;
  static constexpr double kLn2Low = kDouble ? 0x1.a39ef35793c76p-33 : -2.1219444005469057e-4;

  TENSOR0_INLINE static Real with_sign_of(Real magnitude, Real x) {
    return (Real)((Bits)magnitude | ((Bits)x & kSign));
  }

  // Of `angle`, at most pi/4, and as many right angles as the low bits of `quadrant` say.
  TENSOR0_INLINE static void sincos_reduced(Real angle, Bits quadrant, Real& sine, Real& cosine) {
    const Real square = -angle * angle;
    const Real s = fma(factorial_series<3, kDouble ? 15 : 9, 2>(square), square * angle, angle);
    const Real c = fma(factorial_series<2, kDouble ? 16 : 8, 2>(square), square, splat(1));
    const auto swapped = (quadrant & 1) != 0;
    sine = (Real)((Bits)(swapped ? c : s) ^ (quadrant >> 1 << (kWidth - 1)));
    cosine = (Real)((Bits)(swapped ? s : c) ^ ((quadrant + 1) >> 1 << (kWidth - 1)));
  }

  // NaN passes through.
  TENSOR0_INLINE static Real clamp(Real x, double low, double high) {
    return smaller(splat(high), larger(splat(low), x));
  }

  static constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }

  // 1/first! + x/(first + stride)! + ... up to the term with last!.
  template <int kFirst, int kLast, int kStride>
  TENSOR0_INLINE static Real factorial_series(Real x) {
    constexpr double kCoefficient = inverse_factorial(kFirst);
    if constexpr (kFirst == kLast) {
      return splat(kCoefficient);
    } else {
      return fma(factorial_series<kFirst + kStride, kLast, kStride>(x), x, splat(kCoefficient));
    }
  }

  // exp(x) = (1 + result) * 2^exponent.
  TENSOR0_INLINE static Real reduce_exponential(Real x, Bits& exponent) {
    const Real shifted = fma(x, splat(1.4426950408889634), splat(kRounder));
    const Real whole = shifted - splat(kRounder);
    const Real r = fma(whole, splat(-kLn2Low), fma(whole, splat(-kLn2High), x));
    exponent = (Bits)shifted - (Bits)splat(kRounder);
    return fma(factorial_series<2, kDouble ? 13 : 7, 1>(r), r * r, r);
  }

  // exp(x) = (1 + result) * first * second. Two powers of two reach the subnormals and overflow cleanly.
  TENSOR0_INLINE static Real split_exponential(Real x, Real& first, Real& second) {
    Bits exponent;
    const Real fraction = reduce_exponential(x, exponent);
    const Bits biased = exponent + 2 * kBias, half = biased >> 1;
    first = (Real)(half << kMantissa);
    second = (Real)((biased - half) << kMantissa);
    return fraction;
  }

  // log(x / 2^scaled) for a positive normal x: 2 atanh((m - 1)/(m + 1)) with m in [sqrt(1/2), sqrt(2)).
  TENSOR0_INLINE static Real log_normal(Real x, Real scaled) {
    const Bits root_half = (Bits)splat(0.7071067811865476);
    const Bits shifted = (Bits)x + ((Bits)splat(1) - root_half);
    const Real exponent =
        (Real)(shifted >> kMantissa | (Bits)splat(kTwoToMantissa)) - (splat(kTwoToMantissa + kBias) + scaled);
    const Real m = (Real)((shifted & ((Unsigned{1} << kMantissa) - 1)) + root_half);
    const Real s = (m - splat(1)) / (m + splat(1)), square = s * s;
    constexpr int kLast = kDouble ? 19 : 9;
    Real series = splat(2.0 / kLast);
#pragma GCC unroll 16
    for (int k = kLast - 2; k >= 3; k -= 2) series = fma(series, square, splat(2.0 / k));
    return fma(exponent, splat(kLn2High), fma(series, square * s, fma(exponent, splat(kLn2Low), s + s)));
  }
};

}  // namespace tensor0::cpu::TENSOR0_ISA
