// Executes operations. See [One copy per instruction set] in vector.h.
#include "cpu/machine.h"

#include "cpu/kernels.h"
#include "cpu/simd/chains.h"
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
        for (uint32_t k = kept->site == 4 ? phase : 0; k < kept->site; ++k)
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

  static bool is_met(const char* condition, bool holds, int64_t bytes) {
    auto is_zero = load<Real>(condition) == M::splat(0), is_always_zero = is_zero;
    for (int64_t i = kVectorBytes; i < bytes; i += kVectorBytes) {
      is_zero |= load<Real>(condition + i) == M::splat(0);
      is_always_zero &= load<Real>(condition + i) == M::splat(0);
    }
    return M::any(holds ? ~is_always_zero : is_zero);
  }

  static void run(const Operation* code, size_t count, const Tile& tile) {
    char* const registers = tile.registers;
    const int64_t pitch = tile.pitch, bytes = tile.bytes;
    for (const Operation* operation = code; operation != code + count; ++operation) {
      if (is_chained(*operation)) operation = run_chain<T>(operation, tile);
      char* const result = registers + operation->result * pitch;
      const char* const a = registers + operation->operands[0] * pitch;
      const char* const b = registers + operation->operands[1] * pitch;
      const char* const c = registers + operation->operands[2] * pitch;
      switch (operation->action) {
#define X(name, operands)                                                             \
  case Action::name:                                                                  \
    if constexpr (!is_cheap_math(Action::name))                                       \
      R::template apply<operands, MathOpcodes<T>::op_##name>(result, a, b, c, bytes); \
    break;
        TENSOR0_MATH_OPCODES(X)
#undef X
        case Action::draw:
        case Action::draw_late:
          Draws::refill(operation->law, operation->site, registers + operation->place * pitch, tile);
          break;
        case Action::gamma:
          Draws::gammas(result, a, operation->site, tile);
          break;
        case Action::poisson:
          Draws::counts(result, a, b, operation->site, tile);
          break;
        case Action::lookup:
          look_up(result, a, *operation, tile);
          break;
        case Action::gather:
          read_table(result, a, static_cast<const T*>(tile.shared) + operation->site, operation->place, 1,
                     bytes);
          break;
        case Action::skip:
          if (!is_met(a, operation->site, bytes)) operation += operation->place;
          break;
        case Action::loop:
          run_loop(operation, a, tile);
          operation += operation->place + operation->site;
          break;
        case Action::next:
          R::template apply<3, next_if>(result, a, b, c, bytes);
          break;
        default:  // A `stop`, as the others never end a chain.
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
