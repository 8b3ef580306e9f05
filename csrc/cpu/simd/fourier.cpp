// One Fourier transform at a time; fourier_tables.h gives the method. See [One copy per instruction set] in
// vector.h.
#include "core/fourier.h"

#include <utility>

#include "cpu/simd/entry_points.h"
#include "cpu/simd/lanes.h"

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

template <class T>
struct Transform {
  static constexpr int kLanes = fourier_lanes(kVectorBytes, sizeof(T));

  struct Policy {
    using Real = Vector<T, kLanes * sizeof(T)>;
    TENSOR0_INLINE static Real splat(double value) { return static_cast<T>(value) - Real{}; }
    TENSOR0_INLINE static Real fma(Real a, Real b, Real c) { return multiply_add(a, b, c); }
  };
  using Real = typename Policy::Real;
  using Value = Phasor<Policy>;

  TENSOR0_INLINE static Value get(const T* place, int64_t pitch) {
    return {load<Real>(place), load<Real>(place + pitch)};
  }
  TENSOR0_INLINE static void put(T* place, int64_t pitch, Value value) {
    store(place, value.re);
    store(place + pitch, value.im);
  }

  template <int kRadix>
  TENSOR0_INLINE static void butterfly(T* first, int64_t stride, int64_t pitch, const T* twiddles) {
    Value values[kRadix];
    TENSOR0_UNROLL
    for (int q = 0; q < kRadix; ++q) values[q] = get(first + q * stride, pitch);
    short_transform<kRadix>(values);
    TENSOR0_UNROLL
    for (int q = 0; q < kRadix; ++q) {
      if (twiddles && q)
        values[q] = values[q] * Value{twiddles[2 * q - 2] - Real{}, twiddles[2 * q - 1] - Real{}};
      put(first + q * stride, pitch, values[q]);
    }
  }

  // Depth first, so each part is finished while it is in cache, whatever the size of the cache.
  static void passes(T* data, int64_t vectors, int64_t pitch, const T* twiddles) {
    if (vectors == kLongestLeaf) return butterfly<kLongestLeaf>(data, kLanes, pitch, nullptr);
    const int64_t quarter = vectors / 4;
    if (!twiddles) __builtin_unreachable();
    for (int64_t j = 0; j < quarter; ++j)
      butterfly<4>(data + j * kLanes, quarter * kLanes, pitch, twiddles + 6 * j);
    for (T* part = data; part < data + vectors * kLanes; part += quarter * kLanes) {
      quarter == kLongestLeaf / 2 ? butterfly<kLongestLeaf / 2>(part, kLanes, pitch, nullptr)
                                  : passes(part, quarter, pitch, twiddles + 6 * quarter);
    }
  }

  // Swaps bit kBit of the lane with that bit of the row.
  template <int kBit, int... kLane>
  TENSOR0_INLINE static void swap_bit(Real& low, Real& high, std::integer_sequence<int, kLane...>) {
    const Real first = shuffle<(kLane & kBit ? kLanes + kLane - kBit : kLane)...>(low, high);
    high = shuffle<(kLane & kBit ? kLanes + kLane : kLane + kBit)...>(low, high);
    low = first;
  }

  template <int kBit = kLanes / 2>
  TENSOR0_INLINE static void transpose(Value* rows) {
    TENSOR0_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row & kBit) continue;
      swap_bit<kBit>(rows[row].re, rows[row | kBit].re, std::make_integer_sequence<int, kLanes>());
      swap_bit<kBit>(rows[row].im, rows[row | kBit].im, std::make_integer_sequence<int, kLanes>());
    }
    if constexpr (kBit > 1) transpose<kBit / 2>(rows);
  }

  // `from` is used up.
  [[gnu::noinline]] static void run(T* from, T* to, const FourierTables tables) {
    const int64_t vectors = tables.length / kLanes, pitch = tables.pitch;
    passes(from, vectors, pitch, static_cast<const T*>(tables.passes));
    const T* twiddles = static_cast<const T*>(tables.across);
    for (int64_t block = 0; block < vectors; block += kLanes) {
      Value values[kLanes];
      TENSOR0_UNROLL
      for (int j = 0; j < kLanes; ++j)
        values[j] = get(from + int64_t{tables.order[block + j]} * kLanes, pitch);
      transpose(values);
      TENSOR0_UNROLL
      for (int lane = 1; lane < kLanes; ++lane, twiddles += 2 * kLanes)
        values[lane] = values[lane] * get(twiddles, kLanes);
      short_transform<kLanes>(values);
      TENSOR0_UNROLL
      for (int q = 0; q < kLanes; ++q) put(to + block + q * vectors, pitch, values[q]);
    }
  }
};

template <class T>
struct Job : FourierItem {
  using Value = typename Transform<T>::Value;
  static constexpr int kLanes = Transform<T>::kLanes;

  const int64_t length = tables.length, pitch = tables.pitch;
  T *const first = reinterpret_cast<T*>(buffers), *const second = first + 2 * pitch,
           *const kept = second + 2 * pitch;

  static void copy(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t count) {
    if (to_step == 1 && from_step == -1) {
      for (int64_t i = 0; i < count; ++i) to[i] = from[-i];
    } else {
      copy_rectangle(sizeof(T), reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from),
                     {1, count, 0, from_step, 0, to_step});
    }
  }

  // As in the register machine, Philox and each transform get a loop of their own.
  void draw() const {
    using M = Lanes<T>;
    using Real = typename M::Real;
    const auto* key = row_of<const uint64_t>(work.key, member, 0);
    const uint64_t pair = work.pair(number);
    const Noise<M> noise = {M::word(static_cast<uint32_t>(pair)), M::word(static_cast<uint32_t>(pair >> 32)),
                            draw_key(key[0], key[work.key.row])};
    const int64_t half = length / 2, run = half < 256 ? half : 256, pitch = this->pitch;
    T *const values = first, *const amplitudes = kept;
    for (int64_t begin = 0; begin < half; begin += run) {
      for (int64_t k = begin; k < begin + run; k += M::kCount) {
        typename M::Word position, high;
        M::path_words(k, M::counting_from(0), position, high);
        const Four<Real> u = uniforms(noise, work.site, position, kSpectralAttempt);
        for (int i = 0; i < 4; ++i) store(values + k + i % 2 * pitch + i / 2 * half, u.at[i]);
      }
      for (int64_t k = begin; k < begin + run; k += M::kCount) {
        const Real low = box_muller_radius<M>(load<Real>(values + k)),
                   high = box_muller_radius<M>(load<Real>(values + k + half));
        store(values + k, low * load<Real>(amplitudes + k));
        store(values + k + half, high * load<Real>(amplitudes + k + half));
      }
      for (T* place = values + begin; place < values + begin + run; place += M::kCount) {
        Real z[4];
        for (int i = 0; i < 4; ++i) z[i] = load<Real>(place + i % 2 * pitch + i / 2 * half);
        box_muller_turn<M>(z[0], z[1]);
        box_muller_turn<M>(z[2], z[3]);
        for (int i = 0; i < 4; ++i) store(place + i % 2 * pitch + i / 2 * half, z[i]);
      }
    }
  }

  void draw_pair() const {
    if (has_new_weights) {
      copy(kept, 1, row_of<T>(work.weights, member, 0), work.weights.step, length / 2 + 1);
      copy(kept + length / 2 + 1, 1, kept + length / 2 - 1, -1, length / 2 - 1);
    }
    draw();
    Transform<T>::run(first, second, tables);
    for (int part = 0; part < 2; ++part) {
      const int64_t row = work.first_row(number) + part;
      if (row >= 0 && row < work.rows)
        copy(row_of<T>(work.output, member, row), 1, second + part * pitch, 1, work.n);
    }
  }

  void transform_twisted(const Channel& channel, T* to) const {
    const T* const twist = static_cast<const T*>(tables.twist);
    copy(first, 1, row_of<T>(channel, member, number), channel.step, work.n);
    __builtin_memset(first + work.n, 0, (length - work.n) * sizeof(T));
    for (int64_t j = 0; j < length; j += kLanes) {
      const auto x = load<typename Transform<T>::Real>(first + j);
      const Value turn = Transform<T>::get(twist + j, pitch);
      Transform<T>::put(first + j, pitch, {x * turn.re, x * turn.im});
    }
    Transform<T>::run(first, to, tables);
  }

  void convolve_row() const {
    if (has_new_weights) transform_twisted(work.weights, kept);
    transform_twisted(work.input, second);
    // The inverse is the forward transform between two conjugations, and the second leaves the real part.
    for (int64_t k = 0; k < length; k += kLanes) {
      const Value product = Transform<T>::get(second + k, pitch) * Transform<T>::get(kept + k, pitch);
      Transform<T>::put(second + k, pitch, {product.re, -product.im});
    }
    Transform<T>::run(second, first, tables);
    const T *const twist = static_cast<const T*>(tables.twist), scale = T{1} / length;
    for (int64_t j = 0; j < work.n; j += kLanes)
      store(first + j,
            (Transform<T>::get(first + j, pitch) * Transform<T>::get(twist + j, pitch)).re * scale);
    T* const out = row_of<T>(work.output, member, number);
    work.output.step == 1 ? copy(out, 1, first, 1, work.n)
                          : copy(out + 1 - work.n, 1, first + work.n - 1, -1, work.n);
  }
};

}  // namespace

void draw_pair(bool double_precision, const FourierItem& item) {
  double_precision ? Job<double>{item}.draw_pair() : Job<float>{item}.draw_pair();
}

void convolve_row(bool double_precision, const FourierItem& item) {
  double_precision ? Job<double>{item}.convolve_row() : Job<float>{item}.convolve_row();
}

}  // namespace tensor0::cpu::TENSOR0_ISA
