// The policy that runs the portable formulas on one path, and the arithmetic of generated kernels.
namespace tensor0 {

template <class T>
struct DeviceMath : ScalarWords {
  static constexpr bool kDouble = sizeof(T) == 8;
  using Scalar = T;
  using Real = T;

  // Written as a shift, the high half costs an extra instruction.
  static TENSOR0_FORMULA void multiply_wide(Word a, unsigned b, Word& high, Word& low) {
    asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
        : "=r"(low), "=r"(high)
        : "r"(a), "r"(b));
  }

  static TENSOR0_FORMULA T splat(double value) { return static_cast<T>(value); }
  static TENSOR0_FORMULA T nan() { return __int_as_float(0x7FC00000); }
  static TENSOR0_FORMULA T infinity() { return __int_as_float(0x7F800000); }
  static TENSOR0_FORMULA T epsilon() { return kDouble ? 0x1p-52 : 0x1p-23; }
  static TENSOR0_FORMULA bool any(bool pending) { return pending; }
  static TENSOR0_FORMULA T fma(T a, T b, T c) { return ::fma(a, b, c); }
  static TENSOR0_FORMULA T sqrt(T x) { return ::sqrt(x); }
  static TENSOR0_FORMULA T abs(T x) { return ::fabs(x); }
  static TENSOR0_FORMULA T floor(T x) { return ::floor(x); }
  static TENSOR0_FORMULA T exp(T x) { return ::exp(x); }
  static TENSOR0_FORMULA T expm1(T x) { return ::expm1(x); }
  static TENSOR0_FORMULA T log(T x) { return ::log(x); }
  static TENSOR0_FORMULA T log1p(T x) { return ::log1p(x); }

  static TENSOR0_FORMULA T unit(Word high, Word low) {
    if constexpr (kDouble) {
      return __hiloint2double(0x3FF00000 | high >> 12, high << 20 | low >> 12) - (1 - 0x1p-53);
    } else {
      return fminf(fmaf(static_cast<float>(static_cast<int>(high >> 1)), 0x1p-31f, 0x1p-32f), 1 - 0x1p-24f);
    }
  }

  // The hardware logarithm has an absolute error, which would swamp a result near 0; a series serves there.
  static TENSOR0_FORMULA T minus_log_unit(T u) {
    if constexpr (kDouble) {
      return -::log(u);
    } else {
      float bits;
      asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(bits) : "f"(u));
      const float gap = 1 - u;
      const float series = fmaf(fmaf(fmaf(0.25f, gap, 1.0f / 3), gap, 0.5f), gap, 1.0f);
      const bool near_one = gap < 0.03125f;
      return (near_one ? series : bits) * (near_one ? gap : -0.6931471805599453f);
    }
  }

  // In float32 this is within an ulp or two, and takes a subnormal for 0.
  static TENSOR0_FORMULA T sqrt_positive(T x) {
    if constexpr (kDouble) {
      return ::sqrt(x);
    } else {
      asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
  }

  // To the last place.
  static TENSOR0_FORMULA void sincos_half_turns(T half_turns, T& sine, T& cosine) {
    if constexpr (kDouble) {
      sincospi(half_turns, &sine, &cosine);
    } else {
      sincospif(half_turns, &sine, &cosine);
    }
  }

  static TENSOR0_FORMULA void sincos_turns(T turns, T& sine, T& cosine) {
    if constexpr (kDouble) {
      sincospi(turns + turns, &sine, &cosine);
    } else {
      __sincosf(turns * 6.283185307179586f, &sine, &cosine);
    }
  }

  // Of unit(high, low) - 1/2 turns.
  static TENSOR0_FORMULA void sincos_bits(Word high, Word low, T& sine, T& cosine) {
    if constexpr (kDouble) {
      sincos_turns(unit(high, low) - 0.5, sine, cosine);
    } else {
      __sincosf(fmaf(static_cast<float>(high), 6.283185307179586f * 0x1p-32f, -3.141592653589793f), &sine,
                &cosine);
    }
  }
};

#define TENSOR0_OP   \
  template <class T> \
  TENSOR0_FORMULA T
// Each inlined copy of an exact range reduction would add a tenth of a second to the compilation.
#define TENSOR0_LONG_OP \
  template <class T>    \
  TENSOR0_LONG_FORMULA T
TENSOR0_OP op_add(T a, T b) { return a + b; }
TENSOR0_OP op_sub(T a, T b) { return a - b; }
TENSOR0_OP op_mul(T a, T b) { return a * b; }
TENSOR0_OP op_div(T a, T b) { return a / b; }
TENSOR0_OP op_fma(T a, T b, T c) { return fma(a, b, c); }
TENSOR0_OP op_scale(T a, T b) { return a == 0 ? T(0) : a * b; }
TENSOR0_OP op_guard(T a, T b) { return b != 0 ? a : DeviceMath<T>::nan(); }
TENSOR0_OP op_neg(T a) { return -a; }
TENSOR0_OP op_abs(T a) { return fabs(a); }
TENSOR0_OP op_floor(T a) { return floor(a); }
TENSOR0_OP op_min(T a, T b) { return b < a || b != b ? b : a; }
TENSOR0_OP op_max(T a, T b) { return b > a || b != b ? b : a; }
TENSOR0_OP op_sqrt(T a) { return sqrt(a); }
TENSOR0_OP op_exp(T a) { return exp(a); }
TENSOR0_OP op_expm1(T a) { return expm1(a); }
TENSOR0_OP op_log(T a) { return log(a); }
TENSOR0_OP op_log1p(T a) { return log1p(a); }
TENSOR0_OP op_pow(T a, T b) { return pow(a, b); }
TENSOR0_LONG_OP op_sin(T a) { return sin(a); }
TENSOR0_LONG_OP op_cos(T a) { return cos(a); }
TENSOR0_OP op_atan(T a) { return atan(a); }
TENSOR0_OP op_tanh(T a) { return tanh(a); }
TENSOR0_OP op_lt(T a, T b) { return a < b ? T(1) : T(0); }
TENSOR0_OP op_le(T a, T b) { return a <= b ? T(1) : T(0); }
TENSOR0_OP op_eq(T a, T b) { return a == b ? T(1) : T(0); }
TENSOR0_OP op_where(T a, T b, T c) { return a != 0 ? b : c; }
TENSOR0_OP op_gamma_slope(T a, T b) { return gamma_slope<DeviceMath<T>>(a, b); }

#if __CUDA_ARCH__ >= 800
TENSOR0_FORMULA float op_min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TENSOR0_FORMULA float op_max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace tensor0
