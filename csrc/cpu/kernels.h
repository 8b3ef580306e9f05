// The kernels of one instruction set, and the choice among sets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/stride/numbers.h"
#include "core/stride/products.h"
#include "cpu/fourier_tables.h"
#include "cpu/machine.h"

namespace tensor0::cpu {

// A rectangle of items to copy. Strides are in items.
struct Rectangle {
  int64_t rows, columns;
  int64_t src_row, src_column;
  int64_t dst_row, dst_column;
};

// A panel is summed kPanelDepth real numbers at a time, over kPanelRowGroup rows at a time. Its scratch holds
// that depth of the right factor, in rows that are rounded up to kWidestStripBytes.
inline constexpr int64_t kPanelDepth = 256, kPanelRowGroup = 6, kWidestStripBytes = 256,
                         kPanelBytes = 256 << 10;

// A part of a matrix product. Strides are in entries.
struct Panel {
  int64_t rows, columns, depth;
  const char *left, *right;
  char* out;
  stride::MatrixStrides left_strides, right_strides;
  int64_t out_pitch;
  char* scratch;
};

// On contiguous runs. `totals` are in the type that the arithmetic computes in, and the rest as it stores.
struct RunKernels {
  using Factor = stride::Factor<double>;

  // out = alpha x + beta y. `out` may be `x` or `y`, and an operand with a factor of 0 is not read.
  void (*combine)(int64_t count, char* out, const char* x, Factor alpha, const char* y, Factor beta);
  // totals += factor x, from +0 if it `starts` them.
  void (*add)(int64_t count, char* totals, bool starts, const char* x, Factor factor);
  void (*narrow)(int64_t count, char* out, const char* totals);
  void (*sum_rows)(int64_t rows, int64_t length, char* totals, const char* x, int64_t pitch, Factor factor);
  void (*dot)(int64_t count, char* total, const char* x, const char* y, bool conjugate_x);
};

struct Kernels {
  const char* isa;
  int vector_bytes;
  void (*run_operations)(bool double_precision, const Operation* code, size_t count, const Tile& tile);
  // The sum of `count` values of a register, or of their squares, in float64.
  double (*sum_lanes)(bool double_precision, const void* values, int64_t count, bool of_squares);
  // For items of 1, 2, 4, 8 or 16 bytes. The two sides must not overlap.
  void (*copy_rectangle)(int64_t item_bytes, char* dst, const char* src, const Rectangle& rectangle);
  const RunKernels& (*run_kernels)(stride::Arithmetic arithmetic);
  void (*multiply_panel)(bool double_precision, bool is_complex, const Panel& panel);
  void (*draw_pair)(bool double_precision, const FourierItem& item);
  void (*convolve_row)(bool double_precision, const FourierItem& item);
};

// The best set that this CPU has, or the one that TENSOR0_CPU_ISA named at the first call.
const Kernels& kernels();

}  // namespace tensor0::cpu
