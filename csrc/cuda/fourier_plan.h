// Chooses the Fourier kernels for a call, and renders them. None of it needs a GPU.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "core/hardware.h"
#include "cuda/jit/fourier_launch.h"

namespace tensor0::cuda {

struct FourierKernel {
  bool double_precision, is_pass;
  int log_length, columns;
  FourierSource source;
  FourierSink sink;

  auto operator<=>(const FourierKernel&) const = default;

  // Each unit holds this many entries: 128 bytes.
  int log_depth() const { return double_precision ? 3 : 4; }
  int64_t entry_bytes() const { return double_precision ? 16 : 8; }
  int64_t units() const { return int64_t{columns} << (log_length - log_depth()); }
  bool keeps_roots() const {
    return !is_pass && source == FourierSource::rows && entry_bytes() << log_length <= 16 << 10;
  }
  // The teams' padded slots, and then the RootTables of fourier.cuh.
  int64_t shared_bytes() const {
    const int64_t length = int64_t{1} << log_length;
    return (columns * length + units() + keeps_roots() * 2 * (length + (length >> log_depth()))) *
           entry_bytes();
  }
  std::string source_text(const Hardware& hardware) const;
};

// One kernel that does the whole job if its transform fits in a cube, and otherwise the passes of one
// transform from `source` to `sink`. The choice depends on the length alone, never on the batch.
std::vector<FourierKernel> plan_fourier(int log_length, bool double_precision, FourierSource source,
                                        FourierSink sink, const Hardware& hardware);

}  // namespace tensor0::cuda
