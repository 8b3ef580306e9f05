// The kernels of one instruction set, and the choice among sets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/machine.h"

namespace tensor0::cpu {

// A rectangle of items to copy. Strides are in items.
struct Rectangle {
  int64_t rows, columns;
  int64_t src_row, src_column;
  int64_t dst_row, dst_column;
};

struct Kernels {
  const char* isa;
  int vector_bytes;
  void (*run_operations)(bool double_precision, const Operation* code, size_t count, const Tile& tile);
  // For items of 1, 2, 4, 8 or 16 bytes. The two sides must not overlap.
  void (*copy_rectangle)(int64_t item_bytes, char* dst, const char* src, const Rectangle& rectangle);
};

// The best set that this CPU has, or the one that TENSOR0_CPU_ISA named at the first call.
const Kernels& kernels();

}  // namespace tensor0::cpu
