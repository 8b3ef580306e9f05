// The operations that cross the entries of arrays, on a tile of paths or on values that all paths share.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/array_shapes.h"
#include "cpu/kernels.h"

namespace tensor0::cpu {

// Entry e of path p is data[e * entry + p * lane]. `lane` is 1, or 0 for an array that all paths share.
template <class T>
struct ArrayView {
  T* data;
  int64_t entry, lane;

  T* at(int64_t position) const { return data + position * entry; }
  bool is_shared() const { return lane == 0; }
};

// A product is taken this many rows and columns at a time.
inline constexpr int64_t kBlockRows = 252, kBlockColumns = 128;
inline constexpr int64_t kProductScratchBytes =
    kPanelBytes + kBlockColumns * kRegisterBytes + kBlockRows * kBlockColumns * sizeof(double);

template <class T>
class ArrayOperations {
 public:
  using View = ArrayView<T>;

  // A register has `lanes` values. `scratch` has kProductScratchBytes, if there is any product.
  ArrayOperations(int64_t lanes, char* scratch) : lanes_(lanes), scratch_(scratch) {}

  void gather(View result, int32_t size, View table, int32_t table_size, View index) const {
    for (int32_t e = 0; e < size; ++e) {
      T* const to = result.at(e);
      const T* const where = index.at(e);
      if (index.is_shared() && !table.is_shared()) {
        std::memcpy(to, table.at(entry_at(*where, table_size)), lanes_ * sizeof(T));
        continue;
      }
      for (int64_t lane = 0; lane < lanes_; ++lane)
        to[lane] = table.at(entry_at(where[lane * index.lane], table_size))[lane * table.lane];
    }
  }

  // Adds the amounts of the first `paths` paths to `result`, in which they may all share their entries.
  template <class Sum>
  static void scatter(ArrayView<Sum> result, int32_t size, View amounts, View index, int32_t count,
                      int64_t paths) {
    for (int32_t e = 0; e < count; ++e) {
      const T *const from = amounts.at(e), *const where = index.at(e);
      for (int64_t lane = 0; lane < paths; ++lane)
        result.at(entry_at(where[lane * index.lane], size))[lane * result.lane] += from[lane * amounts.lane];
    }
  }

  void multiply(View result, View left, View right, const ProductShape& shape) const {
    const int64_t columns = shape.right.count;
    if (left.is_shared() && right.is_shared()) {
      for (int64_t first = 0; first < columns; first += kBlockColumns) {
        panel({shape.left.count,
               std::min(kBlockColumns, columns - first),
               shape.depth,
               bytes(left.data),
               bytes(right.at(first * shape.right.outer)),
               bytes(result.at(first)),
               {shape.left.outer, shape.left.inner},
               {shape.right.inner, shape.right.outer},
               columns,
               scratch_});
      }
    } else if (left.is_shared()) {
      apply_matrix(result, columns, 1, left, shape.left, right, shape.right, shape.depth);
    } else if (right.is_shared()) {
      apply_matrix(result, 1, columns, right, shape.right, left, shape.left, shape.depth);
    } else {
      multiply_in_each_lane(result, left, right, shape);
    }
  }

  // Adds the products of the first `paths` paths to `sums`. The paths are one more axis to sum over.
  void add_product(double* sums, View left, View right, const ProductShape& shape, int64_t paths) const {
    // Vectors run along the columns of a panel, so the longer side goes there.
    const int64_t columns = shape.right.count;
    for (int64_t k = 0; k < shape.depth; ++k) {
      const Vectors a{left.at(k * shape.left.inner), shape.left.count, shape.left.outer * left.entry,
                      columns};
      const Vectors b{right.at(k * shape.right.inner), columns, shape.right.outer * right.entry, 1};
      const bool swaps = a.count > b.count && b.count < kLeastUsefulColumns;
      add_outer(sums, swaps ? b : a, swaps ? a : b, paths);
    }
  }

 private:
  static constexpr int64_t kLeastUsefulColumns = 32;

  // Registers that lie `pitch` values apart, and whose sums lie `sum_stride` apart.
  struct Vectors {
    T* data;
    int64_t count, pitch, sum_stride;
  };

  static char* bytes(T* data) { return reinterpret_cast<char*>(data); }
  void panel(const Panel& panel) const { kernels_.multiply_panel(sizeof(T) == 8, false, panel); }

  // Entry (i, j) of the result, for i of the matrix and j of the vectors, is at i * own + j * other.
  void apply_matrix(View result, int64_t own, int64_t other, View matrix, Factor matrix_shape, View vectors,
                    Factor vector_shape, int64_t depth) const {
    for (int64_t j = 0; j < vector_shape.count; ++j) {
      panel({matrix_shape.count,
             lanes_,
             depth,
             bytes(matrix.data),
             bytes(vectors.at(j * vector_shape.outer)),
             bytes(result.at(j * other)),
             {matrix_shape.outer, matrix_shape.inner},
             {vector_shape.inner * vectors.entry, 1},
             own * result.entry,
             scratch_});
    }
  }

  // The machine does this, with registers counted from the result.
  void multiply_in_each_lane(View result, View left, View right, const ProductShape& shape) const {
    const int64_t pitch = lanes_ * sizeof(T);
    const Tile tile{bytes(result.data), pitch, pitch, nullptr, 0, 0, false, 0, {}};
    const auto reg = [&](const T* place) { return static_cast<int32_t>((place - result.data) / lanes_); };
    const int32_t first_left = reg(left.data), left_step = left.entry / lanes_;
    const int32_t first_right = reg(right.data), right_step = right.entry / lanes_;
    Operation batch[kLongestChain + 1];
    size_t count = 0;
    const auto append = [&](Operation operation) {
      operation.form = form_of(operation);
      batch[count++] = operation;
    };
    const auto run = [&] {
      append({.action = Action::stop});
      kernels_.run_operations(sizeof(T) == 8, batch, std::exchange(count, 0), tile);
    };
    for (int32_t i = 0, entry = 0; i < shape.left.count; ++i) {
      for (int32_t j = 0; j < shape.right.count; ++j, ++entry) {
        for (int32_t k = 0; k < shape.depth; ++k) {
          const int32_t a = first_left + (i * shape.left.outer + k * shape.left.inner) * left_step;
          const int32_t b = first_right + (j * shape.right.outer + k * shape.right.inner) * right_step;
          const Source sum = k == 0 ? Source::none : count == 0 ? Source::own : Source::latest;
          append({.action = k ? Action::fma : Action::mul,
                  .sources = {Source::own, Source::own, sum},
                  .writes_register = k + 1 == shape.depth || count + 1 == kLongestChain,
                  .result = entry,
                  .operands = {a, b, entry}});
          if (count == kLongestChain) run();
        }
      }
    }
    run();
  }

  void add_outer(double* sums, const Vectors& a, const Vectors& b, int64_t paths) const {
    T* const turned = reinterpret_cast<T*>(scratch_ + kPanelBytes);
    T* const block = reinterpret_cast<T*>(scratch_ + kPanelBytes + kBlockColumns * kRegisterBytes);
    for (int64_t j = 0; j < b.count; j += kBlockColumns) {
      const int64_t columns = std::min(kBlockColumns, b.count - j);
      kernels_.copy_rectangle(sizeof(T), bytes(turned), bytes(b.data + j * b.pitch),
                              {paths, columns, 1, b.pitch, columns, 1});
      for (int64_t i = 0; i < a.count; i += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, a.count - i);
        panel({rows,
               columns,
               paths,
               bytes(a.data + i * a.pitch),
               bytes(turned),
               bytes(block),
               {a.pitch, 1},
               {columns, 1},
               columns,
               scratch_});
        for (int64_t row = 0; row < rows; ++row) {
          double* const to = sums + (i + row) * a.sum_stride + j * b.sum_stride;
          const T* const from = block + row * columns;
          if (b.sum_stride == 1) {
            for (int64_t column = 0; column < columns; ++column) to[column] += from[column];
          } else {
            for (int64_t column = 0; column < columns; ++column) to[column * b.sum_stride] += from[column];
          }
        }
      }
    }
  }

  const Kernels& kernels_ = kernels();
  int64_t lanes_;
  char* scratch_;
};

}  // namespace tensor0::cpu
