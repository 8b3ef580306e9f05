// One panel of a matrix product. The right factor is packed into strips that stay in the second-level cache,
// and six rows of the left one pass over them all. A complex product is a real one of twice the depth and
// width, in which each entry z of the right factor has become ((re z, im z), (-im z, re z)).
#include "cpu/simd/entry_points.h"
#include "cpu/simd/vector.h"

namespace tensor0::cpu::TENSOR0_ISA {
namespace {

// Their product is the number of totals, which leaves registers for a row of the strip and one factor.
constexpr int kTileRows = kPanelRowGroup, kTileVectors = kVectorBytes == 64 ? 4 : 2;

constexpr int64_t kThinDepth = 16, kThinRows = 2 * kTileRows;

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
struct TileOperands {
  int64_t depth, columns, left_pitch, strip_pitch, out_pitch;
  const T *left, *strip;
  T* out;
  bool adds;
};

template <class T, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const TileOperands<T>& tile) {
  using V = Vector<T>;
  constexpr int kLanes = kVectorBytes / sizeof(T);
  const T *left = tile.left, *strip = tile.strip;
  const int64_t pitch = tile.left_pitch, out_pitch = tile.out_pitch, columns = tile.columns;
  const int64_t strip_pitch = tile.strip_pitch;
  T* const out = tile.out;
  V totals[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    __builtin_prefetch(out + i * out_pitch + columns - 1);
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) totals[i][j] = V{};
  }
  for (const T* const end = left + tile.depth; left != end; ++left, strip += strip_pitch) {
    V row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = load<V>(strip + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const V factor = left[i * pitch] - V{};
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) totals[i][j] = multiply_add(factor, row[j], totals[i][j]);
    }
  }
  const bool adds = tile.adds;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      T* const place = out + i * out_pitch + j * kLanes;
      if (j + 1 < kVectors || columns == kVectors * kLanes) {
        store(place, adds ? load<V>(place) + totals[i][j] : totals[i][j]);
      } else {
        const int lanes = columns - j * kLanes;
        store_first(place, adds ? load_first(place, lanes) + totals[i][j] : totals[i][j], lanes);
      }
    }
  }
}

template <class T, int kRows = kTileRows, int kVectors = kTileVectors>
TENSOR0_INLINE void multiply_any_tile(int64_t rows, const TileOperands<T>& tile) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_any_tile<T, kRows - 1, kVectors>(rows, tile);
  }
  if constexpr (kVectors > 1) {
    if (tile.columns * static_cast<int64_t>(sizeof(T)) <= (kVectors - 1) * kVectorBytes)
      return multiply_any_tile<T, kRows, kVectors - 1>(rows, tile);
  }
  multiply_tile<T, kRows, kVectors>(tile);
}

// `depth` and `columns` count real numbers, and `steps` entries. The strip is padded to whole vectors.
template <class T, int kParts>
void pack_strip(T* strip, const T* right, stride::MatrixStrides steps, int64_t depth, int64_t columns) {
  constexpr int kLanes = kVectorBytes / sizeof(T);
  const int64_t width = (columns + kLanes - 1) / kLanes * kLanes;
  for (int64_t p = 0; p < depth; p += kParts, right += steps.row * kParts, strip += width * kParts) {
    if (kParts == 1 && steps.column == 1) {
      int64_t j = 0;
      for (; j + kLanes <= columns; j += kLanes) store(strip + j, load<Vector<T>>(right + j));
      if (j < columns) store(strip + j, load_first(right + j, columns - j));
      continue;
    }
    for (int part = 1; part <= kParts; ++part) store(strip + part * width - kLanes, Vector<T>{});
    for (int64_t j = 0; j < columns; j += kParts) {
      const T* const entry = right + j * steps.column;
      strip[j] = entry[0];
      if constexpr (kParts == 2)
        strip[j + 1] = entry[1], strip[width + j] = -entry[1], strip[width + j + 1] = entry[0];
    }
  }
}

// A few rows of little depth times a wide right factor, which is read where it lies: the time goes to memory
// and to the loops. `tile.columns` is at least a vector, and the last vector steps back over finished ones.
template <class T, int kRows = kTileRows>
void multiply_thin(int64_t rows, int64_t left_column, const TileOperands<T>& tile) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_thin<T, kRows - 1>(rows, left_column, tile);
  }
  using V = Vector<T>;
  constexpr int64_t kLanes = kVectorBytes / sizeof(T);
  const int64_t depth = tile.depth, last = tile.columns - kLanes;
  const int64_t right_pitch = tile.strip_pitch, out_pitch = tile.out_pitch;
  const T* const right = tile.strip;
  T* const out = tile.out;
  V factors[kThinDepth][kRows];
  for (int64_t p = 0; p < depth; ++p) {
    for (int i = 0; i < kRows; ++i) factors[p][i] = tile.left[i * tile.left_pitch + p * left_column] - V{};
  }
  for (int64_t start = 0; start < last + kLanes; start += 2 * kLanes) {
    const int64_t first = least(start, last), second = least(start + kLanes, last);
    V firsts[kRows] = {}, seconds[kRows] = {};
    for (int64_t p = 0; p < depth; ++p) {
      const V a = load<V>(right + p * right_pitch + first), b = load<V>(right + p * right_pitch + second);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        firsts[i] = multiply_add(factors[p][i], a, firsts[i]);
        seconds[i] = multiply_add(factors[p][i], b, seconds[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      store(out + i * out_pitch + first, firsts[i]);
      store(out + i * out_pitch + second, seconds[i]);
    }
  }
}

template <class T, int kParts>
void multiply(const Panel& panel) {
  constexpr int64_t kLanes = kVectorBytes / sizeof(T), kStripWidth = kTileVectors * kLanes;
  const int64_t columns = panel.columns * kParts, whole_depth = panel.depth * kParts;
  const int64_t slices = (whole_depth + kPanelDepth - 1) / kPanelDepth;
  const int64_t slice = (panel.depth + slices - 1) / slices * kParts;
  const auto [left_row, left_column] = panel.left_strides;
  if (kParts == 1 && panel.depth <= kThinDepth && panel.rows <= kThinRows && columns >= kLanes &&
      panel.right_strides.column == 1) {
    for (int64_t i = 0; i < panel.rows; i += kTileRows) {
      multiply_thin<T>(
          panel.rows - i, left_column,
          {panel.depth, columns, left_row, panel.right_strides.row, panel.out_pitch,
           reinterpret_cast<const T*>(panel.left) + i * left_row, reinterpret_cast<const T*>(panel.right),
           reinterpret_cast<T*>(panel.out) + i * panel.out_pitch, false});
    }
    return;
  }
  T* const strips = reinterpret_cast<T*>(panel.scratch);
  T turned[kTileRows * kPanelDepth];
  // A strip that one group of rows reads once is not worth packing, if it lies in whole vectors already.
  const bool packs =
      kParts > 1 || panel.rows > kTileRows || panel.right_strides.column != 1 || columns % kLanes != 0;
  for (int64_t start = 0; start < whole_depth; start += slice) {
    const int64_t depth = least(slice, whole_depth - start);
    const T* const right = reinterpret_cast<const T*>(panel.right) + start * panel.right_strides.row;
    for (int64_t j = 0; packs && j < columns; j += kStripWidth) {
      pack_strip<T, kParts>(strips + j * depth, right + j * panel.right_strides.column, panel.right_strides,
                            depth, least(kStripWidth, columns - j));
    }
    for (int64_t i = 0; i < panel.rows; i += kTileRows) {
      const int64_t rows = least(kTileRows, panel.rows - i);
      const T* const left =
          reinterpret_cast<const T*>(panel.left) + i * left_row * kParts + start * left_column;
      TileOperands<T> tile = {depth, 0,       left_row * kParts, 0,        panel.out_pitch * kParts,
                              left,  nullptr, nullptr,           start > 0};
      if (left_column != 1) {
        for (int64_t p = 0; p < depth; p += kParts) {
          for (int64_t row = 0; row < rows; ++row)
            __builtin_memcpy(turned + row * depth + p, left + row * kParts + p * left_column,
                             kParts * sizeof(T));
        }
        tile.left = turned, tile.left_pitch = depth;
      }
      for (int64_t j = 0; j < columns; j += kStripWidth) {
        tile.columns = least(kStripWidth, columns - j);
        tile.strip = packs ? strips + j * depth : right + j;
        tile.strip_pitch = packs ? (tile.columns + kLanes - 1) / kLanes * kLanes : panel.right_strides.row;
        tile.out = reinterpret_cast<T*>(panel.out) + i * tile.out_pitch + j;
        multiply_any_tile(rows, tile);
      }
    }
  }
}

}  // namespace

void multiply_panel(bool double_precision, bool is_complex, const Panel& panel) {
  if (double_precision) return is_complex ? multiply<double, 2>(panel) : multiply<double, 1>(panel);
  is_complex ? multiply<float, 2>(panel) : multiply<float, 1>(panel);
}

}  // namespace tensor0::cpu::TENSOR0_ISA
