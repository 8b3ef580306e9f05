// Runs chains of operations; see [Chains] in machine.h, and [One copy per instruction set] in vector.h.
//
// Each form of an operation is a function that ends by calling that of the next operation. The compiler makes
// the call a jump, and the latest result, which is an argument, stays in vector registers.
#pragma once

#include "cpu/machine.h"
#include "cpu/simd/math_opcodes.h"

namespace tensor0::cpu::TENSOR0_ISA {

// A chain works on a *strip* of each register, which has one vector for each `k`.
template <class T, int... k>
class Chains {
 public:
  static constexpr int64_t kStripBytes = sizeof...(k) * kVectorBytes;

  // Takes the strip from byte `first` through the chain at `operation`, and gives the operation that ends it.
  static const Operation* run(const Operation* operation, int64_t first, const Tile& tile) {
    return kLinks.of_form[operation->form](operation, tile.registers + first, tile.pitch,
                                           static_cast<T*>(tile.shared), tile, Part<k>{}...);
  }

 private:
  using M = Lanes<T>;
  using Real = typename M::Real;
  template <int>
  using Part = Real;
  using Link = const Operation* (*)(const Operation*, char*, int64_t, T*, const Tile&, Part<k>...);

  template <Source kSource>
  TENSOR0_INLINE static Real read(const char* place, int vector, Real latest) {
    if constexpr (kSource == Source::own) return load<Real>(place + vector * kVectorBytes);
    if constexpr (kSource == Source::shared) return load<T>(place) - Real{};
    return latest;
  }

  TENSOR0_INLINE static void write(char* place, Part<k>... values) {
    (store(place + k * kVectorBytes, values), ...);
  }

  template <Action kAction, Source kA, Source kB, Source kC>
  static const Operation* link(const Operation* operation, char* strip, int64_t pitch, T* shared,
                               const Tile& tile, Part<k>... latest) {
    constexpr Operation kForm{.action = kAction, .sources = {kA, kB, kC}};
    const auto locate = [&](Source source, int32_t number) __attribute__((always_inline)) {
      return source == Source::shared ? reinterpret_cast<char*>(shared + number) : strip + number * pitch;
    };
    [[maybe_unused]] const char *const a = locate(kA, operation->operands[0]),
                                       *const b = locate(kB, operation->operands[1]),
                                       *const c = locate(kC, operation->operands[2]);
    [[maybe_unused]] const auto result = [&](int vector, Real before) __attribute__((always_inline)) {
      return MathOpcodes<T>::template apply<kAction>(read<kA>(a, vector, before), read<kB>(b, vector, before),
                                                     read<kC>(c, vector, before));
    };
    [[maybe_unused]] const int64_t place = operation->place * pitch;
    [[maybe_unused]] const char* from = nullptr;

    if constexpr (is_math(kAction) && gives_shared(kForm)) {
      shared[operation->result] = result(0, Real{})[0];
    } else if constexpr (kAction == Action::where && kA == Source::shared) {
      if (load<T>(a) != 0) {
        ((latest = read<kB>(b, k, latest)), ...);
      } else {
        ((latest = read<kC>(c, k, latest)), ...);
      }
    } else if constexpr (is_math(kAction) || kAction == Action::copy) {
      ((latest = result(k, latest)), ...);
    } else if constexpr (kAction == Action::pick) {
      from = strip + place + (tile.index & 3) * pitch;
    } else if constexpr (kAction == Action::load) {
      from = strip + place + tile.stage * pitch;
    } else if constexpr (kAction == Action::restore) {
      from = tile.tape + place + (strip - tile.registers);
    } else if constexpr (kAction == Action::store) {
      write(strip + place + tile.stage * pitch, result(k, latest)...);
    } else if constexpr (kAction == Action::save) {
      write(tile.tape + place + (strip - tile.registers), result(k, latest)...);
    } else if constexpr (kAction == Action::index || kAction == Action::column) {
      shared[operation->result] = static_cast<T>(kAction == Action::index ? tile.index : tile.column);
    } else if constexpr (kAction == Action::gather) {
      const T row = load<T>(a) > 0 ? load<T>(a) : 0, last = static_cast<T>(operation->place - 1);
      shared[operation->result] = shared[operation->site + static_cast<int32_t>(row < last ? row : last)];
    } else if constexpr (kAction == Action::skip) {
      if ((load<T>(a) != 0) != operation->site) operation += operation->place;
    } else if constexpr (kAction == Action::draw) {
      if (tile.refill) return operation;
    } else if constexpr (kAction == Action::expire) {
      if (tile.refill) store(tile.registers + place, static_cast<T>(__builtin_nan("")));
    } else {
      static_assert(kAction == Action::draw_late);
      if (__builtin_isnan(load<T>(tile.registers + place))) return operation;
    }

    if constexpr (gives_latest(kForm)) {
      if constexpr (kA == Source::none) ((latest = read<Source::own>(from, k, latest)), ...);
      if (operation->writes_register) write(strip + operation->result * pitch, latest...);
    }
    ++operation;
    return kLinks.of_form[operation->form](operation, strip, pitch, shared, tile, latest...);
  }

  static const Operation* end(const Operation* operation, char*, int64_t, T*, const Tile&, Part<k>...) {
    return operation;
  }

  struct Links {
    Link of_form[kForms] = {};

    constexpr Links() { add_actions<0>(); }

    template <int kAction>
    constexpr void add_actions() {
      add<static_cast<Action>(kAction)>();
      if constexpr (kAction < static_cast<int>(Action::stop)) add_actions<kAction + 1>();
    }

    // Adds the forms whose first sources are `kChosen`.
    template <Action kAction, Source... kChosen>
    constexpr void add() {
      constexpr Operation kForm{.action = kAction, .sources = {kChosen...}};
      if constexpr (sizeof...(kChosen) < operand_count(kAction)) {
        add<kAction, kChosen..., Source::own>();
        add<kAction, kChosen..., Source::shared>();
        add<kAction, kChosen..., Source::latest>();
      } else if constexpr (is_chained(kForm)) {
        of_form[form_of(kForm)] = link<kAction, kForm.sources[0], kForm.sources[1], kForm.sources[2]>;
      } else {
        of_form[form_of(kForm)] = end;
      }
    }
  };

  static const Links kLinks;
};

template <class T, int... k>
constinit const typename Chains<T, k...>::Links Chains<T, k...>::kLinks;

template <class T, int kVectors, int... k>
struct ChainsOfWidth : ChainsOfWidth<T, kVectors - 1, kVectors - 1, k...> {};
template <class T, int... k>
struct ChainsOfWidth<T, 0, k...> : Chains<T, k...> {};

// Takes all of `tile` through the chain at `operation`, and gives the operation that ends it.
template <class T>
TENSOR0_INLINE const Operation* run_chain(const Operation* operation, const Tile& tile) {
  // Calling conventions pass at most eight vectors in registers.
  using Wide = ChainsOfWidth<T, 8>;
  using Line = ChainsOfWidth<T, kRegisterAlignment / kVectorBytes>;
  const Operation* end = nullptr;
  int64_t first = 0;
  for (; first + Wide::kStripBytes <= tile.bytes; first += Wide::kStripBytes)
    end = Wide::run(operation, first, tile);
  for (; first < tile.bytes; first += Line::kStripBytes) end = Line::run(operation, first, tile);
  return end;
}

}  // namespace tensor0::cpu::TENSOR0_ISA
