// Work on whole registers of the machine. See [One copy per instruction set] in vector.h.
#pragma once

#include "cpu/machine.h"
#include "cpu/simd/lanes.h"

namespace tensor0::cpu::TENSOR0_ISA {

// Some of the lanes of a register, one bit each.
struct LaneSet {
  uint64_t words[2] = {};

  int size() const { return __builtin_popcountll(words[0]) + __builtin_popcountll(words[1]); }
  bool holds(int lane) const { return words[lane / 64] >> lane % 64 & 1; }

  // Removes the highest lane, and gives it. There must be one.
  int pop() {
    const int word = words[1] != 0, bit = 63 - __builtin_clzll(words[word]);
    words[word] ^= uint64_t{1} << bit;
    return 64 * word + bit;
  }
};
static_assert(kRegisterBytes / sizeof(float) <= 128);

template <class T>
struct Registers {
  using M = Lanes<T>;
  using Real = typename M::Real;
  static constexpr int kLineVectors = kRegisterAlignment / kVectorBytes;

  // A line's loads all come before its stores, so the compiler is free to interleave its vectors.
  template <int kOperands, auto kFunction>
  TENSOR0_INLINE static void apply(char* result, const char* a, const char* b, const char* c, int64_t bytes) {
    for (int64_t line = 0; line < bytes; line += kRegisterAlignment) {
      Real values[kLineVectors];
#pragma GCC unroll 8
      for (int k = 0; k < kLineVectors; ++k) {
        const int64_t i = line + k * kVectorBytes;
        if constexpr (kOperands == 1) values[k] = kFunction(load<Real>(a + i));
        if constexpr (kOperands == 2) values[k] = kFunction(load<Real>(a + i), load<Real>(b + i));
        if constexpr (kOperands == 3)
          values[k] = kFunction(load<Real>(a + i), load<Real>(b + i), load<Real>(c + i));
      }
#pragma GCC unroll 8
      for (int k = 0; k < kLineVectors; ++k) store(result + line + k * kVectorBytes, values[k]);
    }
  }

  // The lanes in the mask that `test` gives for the vector at each byte.
  TENSOR0_INLINE static LaneSet lanes_where(int64_t bytes, auto test) {
    LaneSet set;
    for (int word = 0; word < 2; ++word) {
      const int64_t begin = word * 64 * sizeof(T), end = begin + 64 * sizeof(T);
      for (int64_t i = begin; i < bytes && i < end; i += kVectorBytes)
        set.words[word] |= uint64_t{lane_bits(test(i))} << (i - begin) / sizeof(T);
    }
    return set;
  }

  TENSOR0_INLINE static void swap_lanes(char* reg, int first, int second) {
    const T value = load<T>(reg + first * sizeof(T));
    store(reg + first * sizeof(T), load<T>(reg + second * sizeof(T)));
    store(reg + second * sizeof(T), value);
  }
};

}  // namespace tensor0::cpu::TENSOR0_ISA
