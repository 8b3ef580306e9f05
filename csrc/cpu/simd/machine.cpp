// Executes operations. See [One copy per instruction set] in vector.h.
#include "cpu/machine.h"

#include "core/draws.h"
#include "core/gamma_slope.h"
#include "cpu/kernels.h"
#include "cpu/simd/entry_points.h"
#include "cpu/simd/lanes.h"

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

template <class T>
struct Machine {
  using M = Lanes<T>;
  using Real = typename M::Real;
  static constexpr int kLineVectors = kRegisterAlignment / kVectorBytes;

  TENSOR0_INLINE static Real flag(auto mask) { return mask ? M::splat(1) : M::splat(0); }

  TENSOR0_INLINE static Real each_lane(Real x, auto function) {
    for (int lane = 0; lane < M::kCount; ++lane) x[lane] = static_cast<T>(function(x[lane], lane));
    return x;
  }

  TENSOR0_INLINE static Real op_add(Real a, Real b) { return a + b; }
  TENSOR0_INLINE static Real op_sub(Real a, Real b) { return a - b; }
  TENSOR0_INLINE static Real op_mul(Real a, Real b) { return a * b; }
  TENSOR0_INLINE static Real op_div(Real a, Real b) { return a / b; }
  TENSOR0_INLINE static Real op_fma(Real a, Real b, Real c) { return M::fma(a, b, c); }
  TENSOR0_INLINE static Real op_scale(Real a, Real b) { return a == M::splat(0) ? M::splat(0) : a * b; }
  TENSOR0_INLINE static Real op_guard(Real a, Real b) { return b != M::splat(0) ? a : M::nan(); }
  TENSOR0_INLINE static Real op_neg(Real a) { return -a; }
  TENSOR0_INLINE static Real op_abs(Real a) { return M::abs(a); }
  TENSOR0_INLINE static Real op_floor(Real a) { return M::floor(a); }
  TENSOR0_INLINE static Real op_min(Real a, Real b) { return b != b ? b : (b < a ? b : a); }
  TENSOR0_INLINE static Real op_max(Real a, Real b) { return b != b ? b : (b > a ? b : a); }
  TENSOR0_INLINE static Real op_sqrt(Real a) { return M::sqrt(a); }
  TENSOR0_INLINE static Real op_exp(Real a) { return M::exp(a); }
  TENSOR0_INLINE static Real op_expm1(Real a) { return M::expm1(a); }
  TENSOR0_INLINE static Real op_log(Real a) { return M::log(a); }
  TENSOR0_INLINE static Real op_log1p(Real a) { return M::log1p(a); }
  TENSOR0_INLINE static Real op_tanh(Real a) { return M::tanh(a); }
  TENSOR0_INLINE static Real op_lt(Real a, Real b) { return flag(a < b); }
  TENSOR0_INLINE static Real op_le(Real a, Real b) { return flag(a <= b); }
  TENSOR0_INLINE static Real op_eq(Real a, Real b) { return flag(a == b); }
  TENSOR0_INLINE static Real op_where(Real a, Real b, Real c) { return a != M::splat(0) ? b : c; }
  static Real op_gamma_slope(Real a, Real b) { return gamma_slope<M>(a, b); }
  static Real op_pow(Real a, Real b) {
    return each_lane(a, [&](T x, int lane) {
      return M::kDouble ? __builtin_pow(x, b[lane]) : __builtin_powf(x, b[lane]);
    });
  }
  template <bool kSine>
  [[gnu::noinline]] static Real far_wave(Real a, Real near) {
    const Real far = each_lane(a, [](T x, int) { return kSine ? __builtin_sin(x) : __builtin_cos(x); });
    return M::abs(a) > M::splat(M::kLargestAngle) ? far : near;
  }
  template <bool kSine>
  TENSOR0_INLINE static Real wave(Real a) {
    Real sine, cosine;
    M::sincos(a, sine, cosine);
    const Real near = kSine ? sine : cosine;
    return M::any(M::abs(a) > M::splat(M::kLargestAngle)) ? far_wave<kSine>(a, near) : near;
  }
  TENSOR0_INLINE static Real op_sin(Real a) { return wave<true>(a); }
  TENSOR0_INLINE static Real op_cos(Real a) { return wave<false>(a); }
  static Real op_atan(Real a) {
    return each_lane(a, [](T x, int) { return M::kDouble ? __builtin_atan(x) : __builtin_atanf(x); });
  }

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

  TENSOR0_INLINE static Real identity(Real a) { return a; }
  TENSOR0_INLINE static void copy(char* to, const char* from, int64_t bytes) {
    apply<1, identity>(to, from, nullptr, nullptr, bytes);
  }

  TENSOR0_INLINE static Noise<M> noise_at(const Tile& tile, int64_t byte) {
    Noise<M> noise;
    M::path_words(tile.first_path + byte / sizeof(T), noise.path_low, noise.path_high);
    noise.key = tile.key;
    return noise;
  }

  // Philox and each transform get a loop of their own: a short body lets the processor overlap the long
  // dependency chains of neighbouring vectors.
  [[gnu::noinline]] static void refill(Op op, uint32_t site, char* block, const Tile tile) {
    const int64_t pitch = tile.pitch;
    for (int64_t i = 0; i < pitch; i += kVectorBytes) {
      const Four<Real> u = uniforms(noise_at(tile, i), site, static_cast<uint32_t>(tile.index / 4));
      for (int k = 0; k < 4; ++k) store(block + k * pitch + i, u.at[k]);
    }
    if (op == Op::exponential) apply<1, M::minus_log_unit>(block, block, nullptr, nullptr, 4 * pitch);
    if (op != Op::normal) return;
    for (char* pair = block; pair < block + 4 * pitch; pair += 2 * pitch) {
      apply<1, box_muller_radius<M>>(pair, pair, nullptr, nullptr, pitch);
      for (char* place = pair; place < pair + pitch; place += 2 * kVectorBytes) {
        char* const places[] = {place, place + pitch, place + kVectorBytes, place + kVectorBytes + pitch};
        Real values[4];
        for (int k = 0; k < 4; ++k) values[k] = load<Real>(places[k]);
        box_muller_turn<M>(values[0], values[1]);
        box_muller_turn<M>(values[2], values[3]);
        for (int k = 0; k < 4; ++k) store(places[k], values[k]);
      }
    }
  }

  template <auto kDraw>
  [[gnu::noinline]] static void draw_by_rejection(char* result, const char* argument, uint32_t site,
                                                  const Tile& tile) {
    for (int64_t i = 0; i < tile.pitch; i += kVectorBytes) {
      store(result + i,
            kDraw(noise_at(tile, i), site, static_cast<uint32_t>(tile.index), load<Real>(argument + i)));
    }
  }

  static void look_up(char* result, const char* rows, const Operation& operation, const Tile& tile) {
    const Channel& input = tile.inputs[operation.site];
    const T* const table =
        static_cast<const T*>(input.data) + tile.member * input.member + tile.step * input.step;
    const T last = static_cast<T>(operation.place - 1);
    for (int64_t i = 0; i < tile.pitch; i += sizeof(T)) {
      const T row = load<T>(rows + i), raised = row > 0 ? row : 0;
      store(result + i, table[static_cast<int64_t>(raised < last ? raised : last) * input.row]);
    }
  }

  TENSOR0_INLINE static Real next_if(Real condition, Real value, Real old) {
    return condition > M::splat(0) ? value : old;
  }

  // Every lane takes each turn that any lane needs, and `next` leaves the finished ones alone.
  [[gnu::noinline]] static void run_loop(const Operation* loop, const char* condition, Tile tile) {
    tile.key = loop_key(tile.key, tile.in_loop, static_cast<uint32_t>(tile.index));
    tile.in_loop = true;
    for (tile.index = 0; tile.index < kMaxTurns; ++tile.index) {
      auto pending = load<Real>(condition) > M::splat(0);
      for (int64_t i = kVectorBytes; i < tile.pitch; i += kVectorBytes)
        pending |= load<Real>(condition + i) > M::splat(0);
      if (!M::any(pending)) return;
      tile.refill = tile.index % 4 == 0;
      run(loop + 1, loop->place, tile);
    }
  }

  static void run(const Operation* code, size_t count, const Tile& tile) {
    char* const registers = tile.registers;
    const int64_t pitch = tile.pitch;
    for (const Operation* operation = code; operation != code + count; ++operation) {
      char* const result = registers + operation->result * pitch;
      const char* const a = registers + operation->operands[0] * pitch;
      const char* const b = registers + operation->operands[1] * pitch;
      const char* const c = registers + operation->operands[2] * pitch;
      const int64_t place = operation->place * pitch;
      switch (operation->op) {
#define X(name, operands)                               \
  case Op::name:                                        \
    apply<operands, op_##name>(result, a, b, c, pitch); \
    break;
        TENSOR0_MATH_OPCODES(X)
#undef X
        case Op::uniform:
        case Op::normal:
        case Op::exponential:
          if (tile.refill) refill(operation->op, operation->site, registers + place, tile);
          copy(result, registers + place + tile.index % 4 * pitch, pitch);
          break;
        case Op::gamma:
          draw_by_rejection<gamma<M>>(result, a, operation->site, tile);
          break;
        case Op::poisson:
          draw_by_rejection<poisson<M>>(result, a, operation->site, tile);
          break;
        case Op::index:
          for (int64_t i = 0; i < pitch; i += kVectorBytes) store(result + i, M::splat(tile.index));
          break;
        case Op::lookup:
          look_up(result, a, *operation, tile);
          break;
        case Op::loop:
          run_loop(operation, a, tile);
          operation += operation->place;
          break;
        case Op::next:
          apply<3, next_if>(result, a, b, c, pitch);
          break;
        case Op::carry:
        case Op::set:
          copy(result, a, pitch);
          break;
        case Op::load:
          copy(result, registers + place + tile.stage * pitch, pitch);
          break;
        case Op::store:
          copy(registers + place + tile.stage * pitch, a, pitch);
          break;
        case Op::save:
          copy(tile.tape + place, a, pitch);
          break;
        case Op::restore:
          copy(result, tile.tape + place, pitch);
          break;
        default:  // The other opcodes never reach the machine: they name registers that the executor fills.
          break;
      }
    }
  }
};

}  // namespace

void run_operations(bool double_precision, const Operation* code, size_t count, const Tile& tile) {
  double_precision ? Machine<double>::run(code, count, tile) : Machine<float>::run(code, count, tile);
}

}  // namespace tensor0::cpu::TENSOR0_ISA
