// Executes operations. See [One copy per instruction set] in vector.h.
#include "cpu/machine.h"

#include "core/gamma_slope.h"
#include "cpu/kernels.h"
#include "cpu/simd/entry_points.h"
#include "cpu/simd/tile_draws.h"

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

template <class T>
struct Machine {
  using M = Lanes<T>;
  using Real = typename M::Real;
  using R = Registers<T>;
  using Draws = TileDraws<T>;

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

  TENSOR0_INLINE static Real identity(Real a) { return a; }
  TENSOR0_INLINE static void copy(char* to, const char* from, int64_t bytes) {
    R::template apply<1, identity>(to, from, nullptr, nullptr, bytes);
  }

  // As entry_at, but the positions are found a vector at a time.
  static void read_table(char* result, const char* rows, const T* table, int32_t size, int64_t stride,
                         int64_t bytes) {
    typedef int32_t Positions __attribute__((vector_size(M::kCount * sizeof(int32_t))));
    alignas(kVectorBytes) int32_t positions[kRegisterBytes / sizeof(T)];
    const Real last = M::splat(size - 1);
    for (int64_t i = 0; i < bytes; i += kVectorBytes) {
      const Real row = load<Real>(rows + i), raised = row > M::splat(0) ? row : M::splat(0);
      const Positions found = __builtin_convertvector(raised < last ? raised : last, Positions);
      __builtin_memcpy(positions + i / sizeof(T), &found, sizeof found);
    }
#pragma GCC unroll 8
    for (int64_t lane = 0; lane < bytes / static_cast<int64_t>(sizeof(T)); ++lane)
      store(result + lane * sizeof(T), table[positions[lane] * stride]);
  }

  static void look_up(char* result, const char* rows, const Operation& operation, const Tile& tile) {
    const Channel& input = tile.inputs[operation.site];
    const T* const table =
        static_cast<const T*>(input.data) + input.start_of(tile.member) + tile.step * input.step;
    read_table(result, rows, table, operation.place, input.row, tile.bytes);
  }

  TENSOR0_INLINE static Real next_if(Real condition, Real value, Real old) {
    return condition > M::splat(0) ? value : old;
  }

  // The paths that go on are swapped to the front, so a turn costs only as many lines as they fill. `next`
  // leaves the finished ones among them alone, and in the end the swaps are undone.
  [[gnu::noinline]] static void run_loop(const Operation* loop, const char* condition, Tile tile) {
    constexpr int kLine = kRegisterAlignment / sizeof(T), kLines = kRegisterBytes / kRegisterAlignment;
    alignas(kVectorBytes) char lanes[kRegisterBytes];
    for (int64_t i = 0; i < tile.bytes; i += kVectorBytes) store(lanes + i, Draws::offsets_at(tile, i));
    tile.key = loop_key(tile.key, tile.lanes != nullptr, static_cast<uint32_t>(tile.index));
    tile.lanes = lanes;
    // Of a block, only the draws from `phase` on are still to come.
    const auto swap = [&](int first, int second, int phase) {
      R::swap_lanes(lanes, first, second);
      for (const Operation* kept = loop + 1 + loop->place; kept <= loop + loop->place + loop->site; ++kept) {
        if (kept->op == Op::carry) R::swap_lanes(tile.registers + kept->result * tile.pitch, first, second);
        for (int k = phase; kept->op != Op::carry && k < 4; ++k)
          R::swap_lanes(tile.registers + (kept->place + k) * tile.pitch, first, second);
      }
    };
    // Each swap takes a path out of a line that is then dropped for good.
    uint8_t swaps[kLines * kLine][2];
    int swapped = 0;
    for (tile.index = 0; tile.index < kMaxTurns; ++tile.index) {
      LaneSet going =
          R::lanes_where(tile.bytes, [&](int64_t i) { return load<Real>(condition + i) > M::splat(0); });
      const int count = going.size(), kept = (count + kLine - 1) / kLine * kLine;
      if (count == 0) break;
      for (int hole = 0, lane = going.pop(); lane >= kept; lane = going.size() ? going.pop() : 0) {
        while (going.holds(hole)) ++hole;
        swaps[swapped][0] = hole;
        swaps[swapped++][1] = lane;
        swap(hole++, lane, (tile.index + 3) % 4 + 1);
      }
      tile.bytes = kept * sizeof(T);
      tile.refill = tile.index % 4 == 0;
      run(loop + 1, loop->place, tile);
    }
    while (swapped--) swap(swaps[swapped][0], swaps[swapped][1], 4);
  }

  // There are as many running totals on every instruction set, so that all give the same bits.
  template <bool kSquares>
  static double sum_lanes(const T* values, int64_t count) {
    constexpr int kTotals = 16;
    const auto term = [&](int64_t lane) {
      const double value = values[lane];
      return kSquares ? value * value : value;
    };
    double totals[kTotals] = {};
    int64_t first = 0;
    for (; first + kTotals <= count; first += kTotals) {
#pragma GCC unroll 16
      for (int i = 0; i < kTotals; ++i) totals[i] += term(first + i);
    }
    double rest = 0;
    for (; first < count; ++first) rest += term(first);
#pragma GCC unroll 4
    for (int half = kTotals / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < half; ++i) totals[i] += totals[i + half];
    }
    return totals[0] + rest;
  }

  static double sum_lanes(const void* values, int64_t count, bool of_squares) {
    const T* const typed = static_cast<const T*>(values);
    return of_squares ? sum_lanes<true>(typed, count) : sum_lanes<false>(typed, count);
  }

  static void run(const Operation* code, size_t count, const Tile& tile) {
    char* const registers = tile.registers;
    const int64_t pitch = tile.pitch, bytes = tile.bytes;
    for (const Operation* operation = code; operation != code + count; ++operation) {
      char* const result = registers + operation->result * pitch;
      const char* const a = registers + operation->operands[0] * pitch;
      const char* const b = registers + operation->operands[1] * pitch;
      const char* const c = registers + operation->operands[2] * pitch;
      const int64_t place = operation->place * pitch;
      switch (operation->op) {
#define X(name, operands)                                           \
  case Op::name:                                                    \
    R::template apply<operands, op_##name>(result, a, b, c, bytes); \
    break;
        TENSOR0_MATH_OPCODES(X)
#undef X
        case Op::uniform:
        case Op::normal:
        case Op::exponential:
          if (tile.refill) Draws::refill(operation->op, operation->site, registers + place, tile);
          copy(result, registers + place + tile.index % 4 * pitch, bytes);
          break;
        case Op::gamma:
          Draws::gammas(result, a, operation->site, tile);
          break;
        case Op::poisson:
          Draws::counts(result, a, b, operation->site, tile);
          break;
        case Op::index:
          for (int64_t i = 0; i < bytes; i += kVectorBytes) store(result + i, M::splat(tile.index));
          break;
        case Op::column:
          for (int64_t i = 0; i < bytes; i += kVectorBytes) store(result + i, M::splat(tile.column));
          break;
        case Op::lookup:
          look_up(result, a, *operation, tile);
          break;
        case Op::gather:
          read_table(result, b, static_cast<const T*>(tile.shared) + operation->site, operation->place, 1,
                     bytes);
          break;
        case Op::loop:
          run_loop(operation, a, tile);
          operation += operation->place + operation->site;
          break;
        case Op::next:
          R::template apply<3, next_if>(result, a, b, c, bytes);
          break;
        case Op::carry:
        case Op::set:
          copy(result, a, bytes);
          break;
        case Op::load:
          copy(result, registers + place + tile.stage * pitch, bytes);
          break;
        case Op::store:
          copy(registers + place + tile.stage * pitch, a, bytes);
          break;
        case Op::save:
          copy(tile.tape + place, a, bytes);
          break;
        case Op::restore:
          copy(result, tile.tape + place, bytes);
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

double sum_lanes(bool double_precision, const void* values, int64_t count, bool of_squares) {
  return double_precision ? Machine<double>::sum_lanes(values, count, of_squares)
                          : Machine<float>::sum_lanes(values, count, of_squares);
}

}  // namespace tensor0::cpu::TENSOR0_ISA
