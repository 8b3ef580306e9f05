// Philox4x32-10 (Salmon, Moraes, Dror and Shaw 2011).
//
// [Portable formulas] This file, draws.h and gamma_slope.h are compiled for every CPU instruction set and
// are also part of each generated CUDA kernel, so they include no system header. They are written against
// a policy M: M::Real is one float on CUDA and a vector of floats on a CPU, and M::Word likewise. A branch
// is a select, and a loop runs while M::any lane needs it and leaves the finished lanes alone. A result
// therefore never depends on which paths share a vector.
#ifndef TENSOR0_PHILOX_H
#define TENSOR0_PHILOX_H

#ifdef __CUDACC_RTC__
#define TENSOR0_FORMULA __device__ __forceinline__
#define TENSOR0_LONG_FORMULA __device__ __noinline__
#define TENSOR0_UNROLL _Pragma("unroll")
#else
#define TENSOR0_FORMULA __attribute__((always_inline)) inline
#define TENSOR0_LONG_FORMULA inline
#ifdef __CUDACC__
#define TENSOR0_UNROLL
#else
#define TENSOR0_UNROLL _Pragma("GCC unroll 64")
#endif
#endif

namespace tensor0 {

template <class T>
struct Four {
  T at[4];
};

struct PhiloxKey {
  unsigned low, high;
};

template <class M>
TENSOR0_FORMULA Four<typename M::Word> philox(Four<typename M::Word> c, PhiloxKey key) {
  TENSOR0_UNROLL
  for (int round = 0; round < 10; ++round) {
    typename M::Word high0, low0, high2, low2;
    M::multiply_wide(c.at[0], 0xD2511F53u, high0, low0);
    M::multiply_wide(c.at[2], 0xCD9E8D57u, high2, low2);
    c = {{high2 ^ (c.at[1] ^ M::word(key.low)), low2, high0 ^ (c.at[3] ^ M::word(key.high)), low0}};
    key.low += 0x9E3779B9u;
    key.high += 0xBB67AE85u;
  }
  return c;
}

// The integer half of a policy, one word at a time.
struct ScalarWords {
  using Word = unsigned;
  static TENSOR0_FORMULA Word word(unsigned value) { return value; }
  static TENSOR0_FORMULA void multiply_wide(Word a, unsigned b, Word& high, Word& low) {
    const unsigned long long product = static_cast<unsigned long long>(a) * b;
    high = static_cast<Word>(product >> 32);
    low = static_cast<Word>(product);
  }
};

// The Philox key of draw number `position` in the stream of `seed`.
TENSOR0_FORMULA PhiloxKey draw_key(unsigned long long seed, unsigned long long position) {
  const Four<unsigned> mixed =
      philox<ScalarWords>({{static_cast<unsigned>(position), static_cast<unsigned>(position >> 32), 0u, 0u}},
                          {static_cast<unsigned>(seed), static_cast<unsigned>(seed >> 32)});
  return {mixed.at[0], mixed.at[1]};
}

// A loop stops after this many turns, whatever its condition says.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr unsigned kMaxTurns = 11;  // Most mutated loops never end.
#else
constexpr unsigned kMaxTurns = 1u << 22;
#endif

// A loop draws as if its turns were steps, under a key of its own for each step or outer turn, `index`.
TENSOR0_FORMULA PhiloxKey loop_key(PhiloxKey outer, bool is_nested, unsigned index) {
  return {outer.low + (is_nested ? 0 : index + 1), outer.high + (is_nested ? index + 1 : 0)};
}

}  // namespace tensor0

#endif
