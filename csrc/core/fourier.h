// What both devices' Fourier transforms share. See [Portable formulas] in philox.h.
//
// The transforms are ours because a library picks its algorithm by the size of the batch, and a path must
// have the same bits in any batch. Each has N points, a power of two, and the sign exp(-2 pi i j k / N).
//
// [Circulant noise] Paths 2p and 2p + 1 are the real and imaginary parts of the transform of amplitude times
// white noise. Philox block k of pair p gives the complex normals at frequencies k and k + N/2.
//
// [Right-angle convolution] Multiplying entry j by exp(-2 pi i j / 4N) turns a product of transforms into a
// product of polynomials modulo X^N + i. What wraps round lands in the imaginary part, so the real part is
// the causal convolution, with no padding to 2N and no second row to share the transform.
#ifndef TENSOR0_FOURIER_H
#define TENSOR0_FOURIER_H

#ifndef __CUDACC_RTC__
#include "core/channel.h"
#include "core/draws.h"
#endif

namespace tensor0 {

// No draw of a program gets to this attempt, so the two never share a counter.
constexpr unsigned kSpectralAttempt = kMaxAttempts;

struct FourierWork {
  Channel key, input, output;
  Channel weights;  // For noise, the N/2 + 1 amplitudes.
  long long rows, n, first_path;
  long long transforms;  // For each member: one for each row, or for each pair of paths that they touch.
  unsigned site;
  int log_length;

  TENSOR0_FORMULA long long pair(long long transform) const { return first_path / 2 + transform; }
  // Of a pair's real part. It is -1 if only the imaginary part was asked for.
  TENSOR0_FORMULA long long first_row(long long transform) const { return 2 * transform - first_path % 2; }
};

template <class T>
TENSOR0_FORMULA T* row_of(const Channel& channel, long long member, long long row) {
  return static_cast<T*>(channel.data) + member * channel.member + row * channel.path;
}

template <class M>
struct Phasor {
  typename M::Real re, im;

  TENSOR0_FORMULA Phasor operator*(Phasor other) const {
    return {M::fma(re, other.re, -(im * other.im)), M::fma(re, other.im, im * other.re)};
  }
};

// Of k sixteenths of a turn, for k from 0 to 8.
TENSOR0_FORMULA constexpr double cosine_of_sixteenths(int k) {
  const int angle = k > 4 ? 8 - k : k;
  const double value = angle == 0   ? 1
                       : angle == 1 ? 0.9238795325112867
                       : angle == 2 ? 0.7071067811865476
                       : angle == 3 ? 0.3826834323650898
                                    : 0;
  return k > 4 ? -value : value;
}

// Sets out[kIndex] and out[kIndex + kRadix/2], and all that follow them, from the two half transforms.
template <int kRadix, int kIndex, class M>
TENSOR0_FORMULA void join_halves(Phasor<M>* out, const Phasor<M>* even, const Phasor<M>* odd) {
  constexpr int kAngle = kIndex * 16 / kRadix;
  const Phasor<M> a = even[kIndex], b = odd[kIndex];
  Phasor<M>&sum = out[kIndex], &difference = out[kIndex + kRadix / 2];
  if constexpr (kAngle == 0) {
    sum = {a.re + b.re, a.im + b.im}, difference = {a.re - b.re, a.im - b.im};
  } else if constexpr (kAngle == 4) {
    sum = {a.re + b.im, a.im - b.re}, difference = {a.re - b.im, a.im + b.re};
  } else {
    // With the cosine taken out, every product fuses into a sum.
    constexpr double kCosine = cosine_of_sixteenths(kAngle);
    constexpr double kTangent = cosine_of_sixteenths(kAngle > 4 ? kAngle - 4 : 4 - kAngle) / kCosine;
    const auto re = M::fma(M::splat(kTangent), b.im, b.re), im = M::fma(M::splat(-kTangent), b.re, b.im);
    sum = {M::fma(M::splat(kCosine), re, a.re), M::fma(M::splat(kCosine), im, a.im)};
    difference = {M::fma(M::splat(-kCosine), re, a.re), M::fma(M::splat(-kCosine), im, a.im)};
  }
  if constexpr (kIndex + 1 < kRadix / 2) join_halves<kRadix, kIndex + 1>(out, even, odd);
}

// Transforms up to 16 values, kStride apart, in registers and in natural order.
template <int kRadix, int kStride = 1, class M>
TENSOR0_FORMULA void short_transform(Phasor<M>* values) {
  if constexpr (kRadix > 1) {
    Phasor<M> even[kRadix / 2], odd[kRadix / 2], out[kRadix];
    TENSOR0_UNROLL
    for (int k = 0; k < kRadix / 2; ++k)
      even[k] = values[2 * k * kStride], odd[k] = values[(2 * k + 1) * kStride];
    short_transform<kRadix / 2>(even);
    short_transform<kRadix / 2>(odd);
    join_halves<kRadix, 0>(out, even, odd);
    TENSOR0_UNROLL
    for (int k = 0; k < kRadix; ++k) values[k * kStride] = out[k];
  }
}

}  // namespace tensor0

#endif
