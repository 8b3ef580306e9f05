// The matrix products of one block_matmul, validated once. docs/operators.md describes their text.
#pragma once

#include "core/stride/call.h"

namespace tensor0::stride {

// In version 1 the matrices ascend. In version 2 they lie in any order.
inline constexpr int64_t kProductsVersion = 2;

// A (rows, depth) matrix times a (depth, columns) one. The last three are offsets, and no length is 0.
struct Product {
  int64_t rows, columns, depth;
  int64_t left, right, out;
};

struct MatrixStrides {
  int64_t row, column;
};

// In each of the three storages the matrices do not overlap, so any of them can be an output.
struct Products : Memos {
  int64_t left_size, right_size, out_size;
  bool transposes_left, transposes_right;  // That side is stored column by column.
  std::vector<Product> blocks;
  bool covers_all;

  MatrixStrides left_strides(const Product& block) const {
    return transposes_left ? MatrixStrides{1, block.rows} : MatrixStrides{block.depth, 1};
  }
  MatrixStrides right_strides(const Product& block) const {
    return transposes_right ? MatrixStrides{1, block.depth} : MatrixStrides{block.columns, 1};
  }
};

// Parses `text`, or finds it in a bounded cache.
std::shared_ptr<const Products> load_products(std::string_view text);

// There is at least one member. A device's kernel computes the blocks that suit it, and returns the others.
struct ProductCall {
  const Products& products;
  int64_t members;
  Storage left, right, out;
  bool is_double, is_complex;

  int64_t item_bytes() const { return int64_t{4} << is_double << is_complex; }
};

}  // namespace tensor0::stride
