// What each file in simd/ adds to the table of kernels.
#pragma once

#include "cpu/kernels.h"

namespace tensor0::cpu::TENSOR0_ISA {

void run_operations(bool double_precision, const Operation* code, size_t count, const Tile& tile);
double sum_lanes(bool double_precision, const void* values, int64_t count, bool of_squares);
void copy_rectangle(int64_t item_bytes, char* dst, const char* src, const Rectangle& rectangle);
const RunKernels& run_kernels(stride::Arithmetic arithmetic);
void multiply_panel(bool double_precision, bool is_complex, const Panel& panel);
void draw_pair(bool double_precision, const FourierItem& item);
void convolve_row(bool double_precision, const FourierItem& item);

}  // namespace tensor0::cpu::TENSOR0_ISA
