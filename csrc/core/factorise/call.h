// A call that factorises every block of a packed array, as both devices see it.
#pragma once

#include <cstdint>

namespace tensor0::factorise {

enum class Kind { svd, eigh, qr };

// A row-major matrix, and where it and its factors lie within one member of the batch.
struct Block {
  int64_t rows, columns, rank;  // The rank is the shorter side.
  int64_t matrix;
  int64_t left;    // U, the eigenvectors or Q: rows x rank.
  int64_t values;  // `rank` real numbers.
  int64_t right;   // Vh or R: rank x columns.
};

// The lengths of one member.
struct Sizes {
  int64_t matrix = 0, left = 0, values = 0, right = 0;
};

// A factor that the call does not make has a size of 0.
struct Call {
  Kind kind;
  bool is_double, is_complex;
  Sizes sizes;
  const void* source;
  int64_t source_stride;  // Between members, in elements.
  void* scaled;           // Scratch like the source, but contiguous.
  double* units;          // Scratch for each member and block: what it was divided by, or NaN.
  void *left, *values, *right;
};

// One block of one member.
struct Task {
  Block block;
  int64_t member;
  int64_t number;  // Among the units.
};

// The scratch that `solve` needs for a block, in numbers of 64-bit precision.
constexpr int64_t workspace_of(const Block& block) {
  return 2 * block.rows * block.columns + 3 * block.rank * block.rank + 6 * block.rank;
}

}  // namespace tensor0::factorise
