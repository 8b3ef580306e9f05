#include "cpu/simd/entry_points.h"
#include "cpu/simd/vector.h"

#define TENSOR0_QUOTE(name) #name
#define TENSOR0_NAME_OF(macro) TENSOR0_QUOTE(macro)

namespace tensor0::cpu::TENSOR0_ISA {

extern constinit const Kernels kKernels = {TENSOR0_NAME_OF(TENSOR0_ISA),
                                           kVectorBytes,
                                           run_operations,
                                           sum_lanes,
                                           copy_rectangle,
                                           run_kernels,
                                           multiply_panel,
                                           draw_pair,
                                           convolve_row};

}  // namespace tensor0::cpu::TENSOR0_ISA
