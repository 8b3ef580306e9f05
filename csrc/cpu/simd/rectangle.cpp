// Copies a strided rectangle. See [One copy per instruction set] in vector.h.
#include <utility>

#include "cpu/simd/entry_points.h"
#include "cpu/simd/vector.h"

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

// Shuffles are cheap only within a 16-byte piece of a vector, so a transpose lets its loads put the pieces
// in place and shuffles no further than that.
constexpr int kPieceBytes = 16;
constexpr int64_t kLineBytes = 64, kPageBytes = 4096, kPrefetchBytes = 2048;

template <int kBytes>
TENSOR0_INLINE Vector<uint8_t, kBytes> load_pieces(const char* first, [[maybe_unused]] int64_t stride) {
  using Result = Vector<uint8_t, kBytes>;
#if defined(__AVX512F__)
  if constexpr (kBytes == 64) {
    const __m512i low = _mm512_castsi256_si512((__m256i)load_pieces<32>(first, stride));
    return (Result)_mm512_mask_inserti64x4(low, 0xFF, low,
                                           (__m256i)load_pieces<32>(first + 2 * stride, stride), 1);
  }
#endif
#if defined(__AVX2__)
  if constexpr (kBytes == 32)
    return (Result)_mm256_set_m128i(load<__m128i>(first + stride), load<__m128i>(first));
#endif
  return load<Result>(first);
}

// Interleaves the low (or high) halves of each piece of `a` and `b`.
template <int kHalf, class V, int... kLane>
TENSOR0_INLINE V zip_pieces(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kItems = kPieceBytes / sizeof(a[0]), kLanes = sizeof...(kLane);
  return shuffle<(kLane / kItems * kItems + kHalf * kItems / 2 + kLane % kItems / 2 + kLane % 2 * kLanes)...>(
      a, b);
}

// Writes a piece's worth of rows, one vector each, from a vector's worth of source lines.
template <class Item, int kBytes>
TENSOR0_INLINE void transpose_block(char* dst, int64_t dst_pitch, const char* src, int64_t src_pitch) {
  constexpr int kItems = kPieceBytes / sizeof(Item);
  constexpr auto kLanes = std::make_integer_sequence<int, kBytes / sizeof(Item)>();
  using V = Vector<Item, kBytes>;
  V rows[kItems], zipped[kItems];
#pragma GCC unroll 16
  for (int i = 0; i < kItems; ++i) rows[i] = (V)load_pieces<kBytes>(src + i * src_pitch, kItems * src_pitch);
#pragma GCC unroll 4
  for (int round = 1; round < kItems; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kItems / 2; ++i) {
      zipped[2 * i] = zip_pieces<0>(rows[i], rows[i + kItems / 2], kLanes);
      zipped[2 * i + 1] = zip_pieces<1>(rows[i], rows[i + kItems / 2], kLanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kItems; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kItems; ++i) store(dst + i * dst_pitch, rows[i]);
}

// For unit `src_row` and `dst_column`. False if the rectangle is smaller than any block. A ragged edge is
// covered by a block that steps back over items already copied.
template <class Item, int kBytes = kVectorBytes>
bool transpose(char* dst, const char* src, const Rectangle r) {
  constexpr int64_t kSize = sizeof(Item), kRows = kPieceBytes / kSize, kColumns = kBytes / kSize;
  if (r.rows < kRows) return false;
  if (r.columns < kColumns) {
    if constexpr (kBytes > kPieceBytes) return transpose<Item, kBytes / 2>(dst, src, r);
    return false;
  }
  for (int64_t i = 0; i < r.rows; i += kRows) {
    const int64_t row = i + kRows > r.rows ? r.rows - kRows : i;
    for (int64_t j = 0; j < r.columns; j += kColumns) {
      const int64_t column = j + kColumns > r.columns ? r.columns - kColumns : j;
      transpose_block<Item, kBytes>(dst + (row * r.dst_row + column) * kSize, r.dst_row * kSize,
                                    src + (row + column * r.src_column) * kSize, r.src_column * kSize);
    }
  }
  return true;
}

// Copies in chunks of kChunk bytes, the last stepping back. Short runs are common, and a call to memcpy
// costs more than they do.
template <int kChunk>
void copy_runs(char* dst, int64_t dst_pitch, const char* src, int64_t src_pitch, int64_t rows,
               int64_t bytes) {
  if constexpr (kChunk > 1) {
    if (bytes < kChunk) return copy_runs<kChunk / 2>(dst, dst_pitch, src, src_pitch, rows, bytes);
  }
  // The processor follows a run only after its first lines have missed, and never from one page to the next.
  const int64_t ahead =
      src_pitch >= kPageBytes && 0 < bytes && bytes < kPageBytes ? 1 + kPrefetchBytes / bytes : rows;
  for (int64_t row = 0; row < rows; ++row, dst += dst_pitch, src += src_pitch) {
    for (int64_t i = 0; i < bytes && row + ahead < rows; i += kLineBytes)
      __builtin_prefetch(src + ahead * src_pitch + i, 0, 2);
    for (int64_t i = 0; i < bytes - kChunk; i += kChunk)
      store(dst + i, load<Vector<uint8_t, kChunk>>(src + i));
    store(dst + bytes - kChunk, load<Vector<uint8_t, kChunk>>(src + bytes - kChunk));
  }
}

template <class Item>
void copy_items(char* dst, const char* src, Rectangle r) {
  constexpr int64_t kSize = sizeof(Item);
  if (r.columns == 1 || (r.dst_row == 1 && r.rows > 1)) {
    r = {r.columns, r.rows, r.src_column, r.src_row, r.dst_column, r.dst_row};
  }
  if (r.dst_column == 1 && r.src_column == 1) {
    return copy_runs<kVectorBytes>(dst, r.dst_row * kSize, src, r.src_row * kSize, r.rows, r.columns * kSize);
  }
  if constexpr (kSize < kPieceBytes) {
    if (r.dst_column == 1 && r.src_row == 1 && transpose<Item>(dst, src, r)) return;
  }
  for (int64_t row = 0; row < r.rows; ++row) {
    char* const to = dst + row * r.dst_row * kSize;
    const char* const from = src + row * r.src_row * kSize;
    if (r.dst_column == 1 && r.src_column == 0) {
      const Item value = load<Item>(from);
      for (int64_t i = 0; i < r.columns; ++i) store(to + i * kSize, value);
    } else {
      for (int64_t i = 0; i < r.columns; ++i)
        store(to + i * r.dst_column * kSize, load<Item>(from + i * r.src_column * kSize));
    }
  }
}

}  // namespace

void copy_rectangle(int64_t item_bytes, char* dst, const char* src, const Rectangle& rectangle) {
  switch (item_bytes) {
    case 1:
      return copy_items<uint8_t>(dst, src, rectangle);
    case 2:
      return copy_items<uint16_t>(dst, src, rectangle);
    case 4:
      return copy_items<uint32_t>(dst, src, rectangle);
    case 8:
      return copy_items<uint64_t>(dst, src, rectangle);
    default:
      return copy_items<Vector<uint64_t, 16>>(dst, src, rectangle);
  }
}

}  // namespace tensor0::cpu::TENSOR0_ISA
