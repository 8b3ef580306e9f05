// The arithmetic of the stride primitives on contiguous runs. These loops are written for the compiler to
// vectorise. See [One copy per instruction set] in vector.h.
#include "cpu/simd/entry_points.h"
#include "cpu/simd/vector.h"

// An operand may be the output itself, which the compiler's own check for overlap would not vectorise.
#ifdef __clang__
#define TENSOR0_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define TENSOR0_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

using namespace stride;

template <class Stored, class Computed>
struct Runs {
  using Real = RealOf<Computed>;
  // A sum keeps this many running totals on every instruction set, so that all give the same bits.
  static constexpr int kTotals = 128 / sizeof(Computed);

  // Part by part, which the compiler can vectorise.
  TENSOR0_INLINE static Computed read(const char* x, int64_t i) {
    if constexpr (kIsComplex<Stored>) {
      const auto* parts = reinterpret_cast<const RealOf<Stored>*>(x);
      return {parts[2 * i], parts[2 * i + 1]};
    } else {
      return convert<Computed>(reinterpret_cast<const Stored*>(x)[i]);
    }
  }

  TENSOR0_INLINE static void write(char* out, int64_t i, Computed value) {
    if constexpr (kIsComplex<Stored>) {
      auto* parts = reinterpret_cast<RealOf<Stored>*>(out);
      parts[2 * i] = value.re, parts[2 * i + 1] = value.im;
    } else {
      reinterpret_cast<Stored*>(out)[i] = convert<Stored>(value);
    }
  }

  // Decides once, outside the loop, whether the multiplication is real or complex.
  TENSOR0_INLINE static void with_multiplier(Factor<double> given, auto loop) {
    const Factor<Real> real = {static_cast<Real>(given.re), 0};
    if constexpr (kIsComplex<Computed>) {
      const Computed whole = {real.re, static_cast<Real>(given.im)};
      if (given.im != 0) return loop([whole](Computed x) { return whole * x; });
    }
    loop([real](Computed x) { return real.times(x); });
  }

  static void scale(int64_t count, char* out, const char* x, Factor<double> alpha) {
    if (alpha.is_one()) return static_cast<void>(__builtin_memmove(out, x, count * sizeof(Stored)));
    if (alpha.is_zero()) return static_cast<void>(__builtin_memset(out, 0, count * sizeof(Stored)));
    with_multiplier(alpha, [=](auto times) {
      TENSOR0_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < count; ++i) write(out, i, times(read(x, i)));
    });
  }

  static void combine(int64_t count, char* out, const char* x, Factor<double> alpha, const char* y,
                      Factor<double> beta) {
    if (beta.is_zero()) return scale(count, out, x, alpha);
    if (alpha.is_zero()) return scale(count, out, y, beta);
    with_multiplier(alpha, [=](auto times_alpha) {
      with_multiplier(beta, [=](auto times_beta) {
        TENSOR0_INDEPENDENT_ITERATIONS
        for (int64_t i = 0; i < count; ++i) write(out, i, times_alpha(read(x, i)) + times_beta(read(y, i)));
      });
    });
  }

  static void add(int64_t count, char* totals, bool starts, const char* x, Factor<double> factor) {
    using Totals = Runs<Computed, Computed>;
    if (factor.is_zero()) {
      if (starts) __builtin_memset(totals, 0, count * sizeof(Computed));
      return;
    }
    with_multiplier(factor, [=](auto times) {
      if (starts) {
        for (int64_t i = 0; i < count; ++i) Totals::write(totals, i, Computed{} + times(read(x, i)));
      } else {
        for (int64_t i = 0; i < count; ++i)
          Totals::write(totals, i, Totals::read(totals, i) + times(read(x, i)));
      }
    });
  }

  static void narrow(int64_t count, char* out, const char* totals) {
    for (int64_t i = 0; i < count; ++i) write(out, i, Runs<Computed, Computed>::read(totals, i));
  }

  TENSOR0_INLINE static Computed sum_of(int64_t count, auto term) {
    Computed totals[kTotals] = {};
    int64_t first = 0;
    for (; first + kTotals <= count; first += kTotals) {
#pragma GCC unroll 1
      for (int i = 0; i < kTotals; ++i) totals[i] = totals[i] + term(first + i);
    }
    for (int i = 0; i < count - first; ++i) totals[i] = totals[i] + term(first + i);
#pragma GCC unroll 8
    for (int half = kTotals / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) totals[i] = totals[i] + totals[i + half];
    }
    return totals[0];
  }

  static void sum_rows(int64_t rows, int64_t length, char* totals, const char* x, int64_t pitch,
                       Factor<double> factor) {
    if (factor.is_zero()) return static_cast<void>(__builtin_memset(totals, 0, rows * sizeof(Computed)));
    with_multiplier(factor, [=](auto times) {
      // Short rows cannot fill the running totals, but the processor overlaps one row with the next.
      for (int64_t row = 0; row < rows && length < kTotals; ++row) {
        Computed total = {};
#pragma GCC unroll 4
        for (int64_t i = 0; i < length; ++i) total = total + times(read(x, row * pitch + i));
        store(totals + row * sizeof(Computed), total);
      }
      for (int64_t row = 0; row < rows && length >= kTotals; ++row) {
        store(totals + row * sizeof(Computed),
              sum_of(length, [=](int64_t i) { return times(read(x, row * pitch + i)); }));
      }
    });
  }

  static void dot(int64_t count, char* total, const char* x, const char* y, bool conjugate) {
    if (kIsComplex<Computed> && conjugate) {
      return store(total,
                   sum_of(count, [=](int64_t i) { return conjugate_if(true, read(x, i)) * read(y, i); }));
    }
    store(total, sum_of(count, [=](int64_t i) { return read(x, i) * read(y, i); }));
  }

  static constexpr RunKernels kKernels = {combine, add, narrow, sum_rows, dot};
};

}  // namespace

const RunKernels& run_kernels(Arithmetic arithmetic) {
  return with_types(arithmetic, []<class Stored, class Computed>() -> const RunKernels& {
    return Runs<Stored, Computed>::kKernels;
  });
}

}  // namespace tensor0::cpu::TENSOR0_ISA
