// The draws of draws.h across a tile. See [One copy per instruction set] in vector.h.
//
// Philox and each transform get a loop of their own: a short body lets the processor overlap the long
// dependency chains of neighbouring vectors. The few lanes that need more are gathered into whole vectors.
#pragma once

#include "core/draws.h"
#include "cpu/simd/registers.h"

namespace tensor0::cpu::TENSOR0_ISA {

template <class T>
struct TileDraws {
  using R = Registers<T>;
  using M = Lanes<T>;
  using Real = typename M::Real;
  using Offsets = typename M::Bits;

  TENSOR0_INLINE static Offsets offsets_at(const Tile& tile, int64_t byte) {
    return tile.lanes ? load<Offsets>(tile.lanes + byte) : M::counting_from(byte / sizeof(T));
  }

  TENSOR0_INLINE static Noise<M> noise_of(const Tile& tile, Offsets offsets) {
    Noise<M> noise;
    M::path_words(tile.first_path, offsets * tile.path_stride, noise.path_low, noise.path_high);
    noise.key = tile.key;
    return noise;
  }

  TENSOR0_INLINE static void fill_uniforms(char* block, uint32_t site, uint32_t position, const Tile& tile) {
    for (int64_t i = 0; i < tile.bytes; i += kVectorBytes) {
      const Four<Real> u = uniforms(noise_of(tile, offsets_at(tile, i)), site, position);
      for (int k = 0; k < 4; ++k) store(block + k * tile.pitch + i, u.at[k]);
    }
  }

  TENSOR0_INLINE static void to_normals(char* pair, const Tile& tile) {
    const int64_t pitch = tile.pitch;
    R::template apply<1, box_muller_radius<M>>(pair, pair, nullptr, nullptr, tile.bytes);
    for (char* place = pair; place < pair + tile.bytes; place += 2 * kVectorBytes) {
      char* const places[] = {place, place + pitch, place + kVectorBytes, place + kVectorBytes + pitch};
      Real values[4];
      for (int k = 0; k < 4; ++k) values[k] = load<Real>(places[k]);
      box_muller_turn<M>(values[0], values[1]);
      box_muller_turn<M>(values[2], values[3]);
      for (int k = 0; k < 4; ++k) store(places[k], values[k]);
    }
  }

  [[gnu::noinline]] static void refill(Op op, uint32_t site, char* block, const Tile tile) {
    fill_uniforms(block, site, static_cast<uint32_t>(tile.index / 4), tile);
    for (int k = 0; k < 4; ++k) {
      char* const row = block + k * tile.pitch;
      if (op == Op::exponential)
        R::template apply<1, M::minus_log_unit>(row, row, nullptr, nullptr, tile.bytes);
      if (op == Op::normal && k % 2 == 0) to_normals(row, tile);
    }
  }

  // Sets each of `lanes` in `result` to `draw(noise, a, b)`. Spare lanes of a vector see zeros.
  TENSOR0_INLINE static void for_lanes(LaneSet lanes, char* result, const char* a, const char* b,
                                       const Tile& tile, auto draw) {
    for (int left = lanes.size(); left > 0; left -= M::kCount) {
      const int count = left < M::kCount ? left : M::kCount;
      int places[M::kCount];
      typename M::Unsigned offsets[M::kCount] = {};
      T first[M::kCount] = {}, second[M::kCount] = {};
      for (int k = 0; k < count; ++k) {
        const int lane = lanes.pop();
        places[k] = lane * sizeof(T);
        offsets[k] = tile.lanes ? load<typename M::Unsigned>(tile.lanes + places[k]) : lane;
        first[k] = load<T>(a + places[k]);
        second[k] = load<T>(b + places[k]);
      }
      const Real values = draw(noise_of(tile, load<Offsets>(offsets)), load<Real>(first), load<Real>(second));
      for (int k = 0; k < count; ++k) store(result + places[k], static_cast<T>(values[k]));
    }
  }

  [[gnu::noinline]] static void gammas(char* result, const char* shape, uint32_t site, const Tile tile) {
    const auto step = static_cast<uint32_t>(tile.index);
    const auto is_drawn = [&](int64_t i) { return load<Real>(shape + i) != M::splat(0); };
    alignas(kVectorBytes) char block[4 * kRegisterBytes];
    char* const values = block;
    LaneSet pending = R::lanes_where(tile.bytes, is_drawn);
    const bool is_dense = 4 * pending.size() * static_cast<int64_t>(sizeof(T)) > tile.bytes;
    if (is_dense) {
      fill_uniforms(block, site, step, tile);
      to_normals(block, tile);
      R::template apply<3, gamma_attempt<M>>(values, shape, values, block + 2 * tile.pitch, tile.bytes);
      R::template apply<3, gamma_boost<M>>(values, shape, values, block + 3 * tile.pitch, tile.bytes);
      pending = R::lanes_where(tile.bytes, [&](int64_t i) {
        const Real a = load<Real>(shape + i);
        return is_drawn(i) &&
               !(load<Real>(values + i) >= M::splat(0) && a > M::splat(0) && a < M::infinity());
      });
    }
    for_lanes(pending, values, shape, shape, tile,
              [&](Noise<M> noise, Real a, Real) { return gamma<M>(noise, site, step, a, is_dense); });
    for (int64_t i = 0; i < tile.bytes; i += kVectorBytes)
      store(result + i, is_drawn(i) ? load<Real>(values + i) : M::splat(0));
  }

  [[gnu::noinline]] static void counts(char* result, const char* mean, const char* quantile, uint32_t site,
                                       const Tile tile) {
    alignas(kVectorBytes) char values[kRegisterBytes] = {};
    const auto draw = [&](Noise<M> noise, Real a, Real u) {
      return poisson_in_full<M>(noise, site, static_cast<uint32_t>(tile.index), a, u);
    };
    const LaneSet pending = R::lanes_where(
        tile.bytes, [&](int64_t i) { return may_count<M>(load<Real>(mean + i), load<Real>(quantile + i)); });
    if (3 * pending.size() * static_cast<int64_t>(sizeof(T)) > tile.bytes) {
      for (int64_t i = 0; i < tile.bytes; i += kVectorBytes) {
        store(values + i,
              draw(noise_of(tile, offsets_at(tile, i)), load<Real>(mean + i), load<Real>(quantile + i)));
      }
    } else {
      for_lanes(pending, values, mean, quantile, tile, draw);
    }
    __builtin_memcpy(result, values, tile.bytes);
  }
};

}  // namespace tensor0::cpu::TENSOR0_ISA
