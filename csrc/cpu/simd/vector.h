// The vector type that CPU kernels are written against, and the few operations that need an intrinsic.
//
// [One copy per instruction set] The files in simd/ are compiled once for each instruction set. All that
// they define lives in the namespace TENSOR0_ISA, and they instantiate no library template: the linker
// keeps one copy of a shared inline function, and it could be the one that an older CPU cannot run.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tensor0::cpu::TENSOR0_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#define TENSOR0_INTRINSIC(name) _mm512_##name
using NativeIntegers = __m512i;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#define TENSOR0_INTRINSIC(name) _mm256_##name
using NativeIntegers = __m256i;
#elif defined(__x86_64__)
inline constexpr int kVectorBytes = 16;
#define TENSOR0_INTRINSIC(name) _mm_##name
using NativeIntegers = __m128i;
#else
inline constexpr int kVectorBytes = 16;
#endif

#define TENSOR0_INLINE [[gnu::always_inline]] inline

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::type;

template <class V>
TENSOR0_INLINE V load(const void* address) {
  V value;
  __builtin_memcpy(&value, address, sizeof(V));
  return value;
}

template <class V>
TENSOR0_INLINE void store(void* address, V value) {
  __builtin_memcpy(address, &value, sizeof(V));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
TENSOR0_INLINE __m256i first_bytes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// Only the first `lanes` are read, and the rest are 0. T has four or eight bytes.
template <class T>
TENSOR0_INLINE Vector<T> load_first(const T* address, int lanes) {
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_loadu_ps((1u << lanes * sizeof(T) / 4) - 1, address);
#elif defined(__AVX2__)
  return (Vector<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(address),
                                       first_bytes(lanes * sizeof(T)));
#else
  Vector<T> value = {};
  for (int lane = 0; lane < lanes; ++lane) value[lane] = address[lane];
  return value;
#endif
}

template <class T>
TENSOR0_INLINE void store_first(T* address, Vector<T> value, int lanes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(address, (1u << lanes * sizeof(T) / 4) - 1, (__m512)value);
#else
#pragma GCC unroll 8
  for (int lane = 0; lane < static_cast<int>(kVectorBytes / sizeof(T)); ++lane) {
    if (lane < lanes) address[lane] = value[lane];
  }
#endif
}

// Lane i of the result is lane kIndex[i] of `a` and `b` side by side.
template <int... kIndex, class V>
TENSOR0_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){kIndex...});
#endif
}

// The full product of the low 32 bits of each lane and `b`.
TENSOR0_INLINE Vector<uint64_t> multiply_low_halves(Vector<uint64_t> a, uint32_t b) {
  const Vector<uint64_t> factor = Vector<uint64_t>{} + b;
#ifdef TENSOR0_INTRINSIC
  return (Vector<uint64_t>)TENSOR0_INTRINSIC(mul_epu32)((NativeIntegers)a, (NativeIntegers)factor);
#elif defined(__aarch64__)
  return (Vector<uint64_t>)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)factor));
#else
  return (a & 0xFFFFFFFFu) * factor;
#endif
}

// Each lane gets the low half of `low`, and above it the low half of `high`.
TENSOR0_INLINE Vector<uint64_t> join_low_halves(Vector<uint64_t> low, Vector<uint64_t> high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Vector<uint64_t>)_mm256_blend_epi32((__m256i)low, (__m256i)(high << 32), 0xAA);
#else
  return (low & 0xFFFFFFFFu) | high << 32;
#endif
}

template <class V>
TENSOR0_INLINE V square_root(V x) {
#ifdef TENSOR0_INTRINSIC
  if constexpr (sizeof(x[0]) == 4) {
    return TENSOR0_INTRINSIC(sqrt_ps)(x);
  } else {
    return TENSOR0_INTRINSIC(sqrt_pd)(x);
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(x[0]) == 4) {
    return (V)vsqrtq_f32((float32x4_t)x);
  } else {
    return (V)vsqrtq_f64((float64x2_t)x);
  }
#else
  for (unsigned i = 0; i < sizeof(V) / sizeof(x[0]); ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
#endif
}

// These two give `b` if the lanes are equal, or if either is NaN.
template <class V>
TENSOR0_INLINE V smaller(V a, V b) {
#ifdef TENSOR0_INTRINSIC
  if constexpr (sizeof(a[0]) == 4) return TENSOR0_INTRINSIC(min_ps)(a, b);
  if constexpr (sizeof(a[0]) == 8) return TENSOR0_INTRINSIC(min_pd)(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
TENSOR0_INLINE V larger(V a, V b) {
#ifdef TENSOR0_INTRINSIC
  if constexpr (sizeof(a[0]) == 4) return TENSOR0_INTRINSIC(max_ps)(a, b);
  if constexpr (sizeof(a[0]) == 8) return TENSOR0_INTRINSIC(max_pd)(a, b);
#endif
  return a > b ? a : b;
}

#if defined(__AVX512F__)
TENSOR0_INLINE __m512 times_power_of_two(__m512 x, __m512 whole) { return _mm512_scalef_ps(x, whole); }
TENSOR0_INLINE __m512d times_power_of_two(__m512d x, __m512d whole) { return _mm512_scalef_pd(x, whole); }
#endif

// One rounding where the instruction set has it. The build turns contraction off, so nothing else fuses.
template <class V>
TENSOR0_INLINE V multiply_add(V a, V b, V c) {
#if defined(__aarch64__)
  if constexpr (sizeof(a[0]) == 4) {
    return (V)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
  } else {
    return (V)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
  }
#elif defined(__FMA__)
  if constexpr (sizeof(a[0]) == 4 && sizeof(V) == 32) {
    return _mm256_fmadd_ps(a, b, c);
  } else if constexpr (sizeof(a[0]) == 4) {
    return TENSOR0_INTRINSIC(fmadd_ps)(a, b, c);
  } else {
    return TENSOR0_INTRINSIC(fmadd_pd)(a, b, c);
  }
#else
  return a * b + c;
#endif
}

template <class Mask>
TENSOR0_INLINE bool any_lane(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi64_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(TENSOR0_INTRINSIC)
  return TENSOR0_INTRINSIC(movemask_epi8)((NativeIntegers)mask) != 0;
#else
  const auto halves = (Vector<uint64_t>)mask;
  return (halves[0] | halves[1]) != 0;
#endif
}

// Bit i is set if lane i is.
template <class Mask>
TENSOR0_INLINE uint32_t lane_bits(Mask mask) {
  constexpr bool kWide = sizeof(mask[0]) == 8;
#if defined(__AVX512F__)
  const auto bits = (__m512i)mask;
  return kWide ? _mm512_test_epi64_mask(bits, bits) : _mm512_test_epi32_mask(bits, bits);
#elif defined(TENSOR0_INTRINSIC)
  return kWide ? TENSOR0_INTRINSIC(movemask_pd)((Vector<double>)mask)
               : TENSOR0_INTRINSIC(movemask_ps)((Vector<float>)mask);
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < (kWide ? 2 : 4); ++lane) bits |= (mask[lane] & 1) << lane;
  return bits;
#endif
}

}  // namespace tensor0::cpu::TENSOR0_ISA
