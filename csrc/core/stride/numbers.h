// The arithmetic of the stride primitives, for both devices. Every function is inlined, so the CPU's
// instruction sets may share this file; see [One copy per instruction set] in cpu/simd/vector.h.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define TENSOR0_NUMERIC __host__ __device__ __forceinline__
#else
#define TENSOR0_NUMERIC __attribute__((always_inline)) inline
#endif

namespace tensor0::stride {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

// X(name, stored as, computed as). A wide form is for a float64 coefficient on narrower storage.
#define TENSOR0_ARITHMETICS(X)              \
  X(f16, Half, float)                       \
  X(bf16, BFloat16, float)                  \
  X(f32, float, float)                      \
  X(f64, double, double)                    \
  X(c64, Complex<float>, Complex<float>)    \
  X(c128, Complex<double>, Complex<double>) \
  X(f16_wide, Half, double)                 \
  X(bf16_wide, BFloat16, double)            \
  X(f32_wide, float, double)                \
  X(c64_wide, Complex<float>, Complex<double>)

enum class Arithmetic {
#define X(name, ...) name,
  TENSOR0_ARITHMETICS(X)
#undef X
};

template <class T>
inline constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;
template <class T>
using RealOf =
    std::conditional_t<std::is_same_v<T, double> || std::is_same_v<T, Complex<double>>, double, float>;

// Calls `visit.template operator()<Stored, Computed>()`.
template <class Visit>
constexpr decltype(auto) with_types(Arithmetic arithmetic, Visit visit) {
  switch (arithmetic) {
#define X(name, Stored, Computed) \
  case Arithmetic::name:          \
    return visit.template operator()<Stored, Computed>();
    TENSOR0_ARITHMETICS(X)
#undef X
  }
  __builtin_unreachable();
}

template <class To, class From>
TENSOR0_NUMERIC To reinterpret(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

TENSOR0_NUMERIC float to_float(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  // Multiplying by 2^112 rebiases the exponent, and normalises a subnormal on the way.
  const uint32_t magnitude = (x.bits & 0x7FFFu) << 13;
  const uint32_t finite = reinterpret<uint32_t>(reinterpret<float>(magnitude) * 0x1p112f);
  return reinterpret<float>(finite | (magnitude >= 0x7C00u << 13 ? 0x7F800000u : 0) |
                            (x.bits & 0x8000u) << 16);
#endif
}

TENSOR0_NUMERIC Half to_half(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t bits = reinterpret<uint32_t>(x), magnitude = bits & 0x7FFFFFFFu;
  // Adding 1/2 rounds a small value to a multiple of 2^-24, the spacing of the subnormals.
  const uint32_t subnormal = reinterpret<uint32_t>(reinterpret<float>(magnitude) + 0.5f) - 0x3F000000u;
  const uint32_t normal = (magnitude - (112u << 23) + 0xFFFu + (magnitude >> 13 & 1)) >> 13;
  const uint32_t beyond = magnitude > 0x7F800000u ? 0x7E00u : 0x7C00u;
  const uint32_t rounded = magnitude >= 143u << 23 ? beyond : magnitude < 113u << 23 ? subnormal : normal;
  return {static_cast<uint16_t>(rounded | (bits >> 16 & 0x8000u))};
#endif
}

TENSOR0_NUMERIC BFloat16 to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = reinterpret<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16)};
#endif
}

template <class To, class From>
TENSOR0_NUMERIC To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (kIsComplex<From>) {
    return {static_cast<RealOf<To>>(x.re), static_cast<RealOf<To>>(x.im)};
  } else if constexpr (std::is_same_v<From, Half>) {
    return to_float(x);
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return reinterpret<float>(static_cast<uint32_t>(x.bits) << 16);
  } else if constexpr (std::is_same_v<To, Half>) {
    return to_half(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class T>
TENSOR0_NUMERIC Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class T>
TENSOR0_NUMERIC Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class T>
TENSOR0_NUMERIC T conjugate_if(bool wanted, T x) {
  if constexpr (kIsComplex<T>) x.im = wanted ? -x.im : x.im;
  return x;
}

// The value of one coefficient. Zero skips its term. One without an imaginary part multiplies as a real,
// so it makes no NaN from an infinity, and 1 changes nothing.
template <class Real>
struct Factor {
  Real re, im;

  TENSOR0_NUMERIC bool is_zero() const { return re == 0 && im == 0; }
  TENSOR0_NUMERIC bool is_one() const { return re == 1 && im == 0; }

  template <class T>
  TENSOR0_NUMERIC T times(T x) const {
    if constexpr (kIsComplex<T>) {
      return im == 0 ? T{re * x.re, re * x.im} : T{re, im} * x;
    } else {
      return re * x;
    }
  }
};

// alpha x + beta y, without the terms that are skipped.
template <class Computed, class Stored>
TENSOR0_NUMERIC Stored combine(Factor<RealOf<Computed>> alpha, Stored x, Factor<RealOf<Computed>> beta,
                               Stored y) {
  // Selects, because a branch for each element would keep a GPU from overlapping them.
  const Computed ax = alpha.times(convert<Computed>(x)), by = beta.times(convert<Computed>(y)), sum = ax + by;
  const bool has_x = !alpha.is_zero(), has_y = !beta.is_zero();
  const Stored rounded = convert<Stored>((has_x & has_y) ? sum : has_x ? ax : has_y ? by : Computed{});
  return (alpha.is_one() & !has_y) ? x : (beta.is_one() & !has_x) ? y : rounded;
}

// Where a call finds its coefficients: one number, or a tensor in the precision that it computes in.
struct Coefficients {
  double number = 1;
  const void* data = nullptr;
  int64_t member_stride = 0, record_stride = 0;  // In elements.
  bool is_complex = false;

  template <class Real>
  TENSOR0_NUMERIC Factor<Real> at(int64_t member, int64_t record) const {
    if (!data) return {static_cast<Real>(number), 0};
    const Real* value = static_cast<const Real*>(data) +
                        (member * member_stride + record * record_stride) * (is_complex ? 2 : 1);
    return {value[0], is_complex ? value[1] : 0};
  }
};

}  // namespace tensor0::stride
