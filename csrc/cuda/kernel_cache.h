// Compiled kernels on disk.
#pragma once

#include <string>

namespace tensor0::cuda {

// TENSOR0_CACHE_DIR, else torch-tensor0 under XDG_CACHE_HOME or ~/.cache. Empty if none of them is set.
std::string cache_folder();

struct CompiledKernel {
  std::string code;
  bool from_disk;
};

// Code for `source` that a card of `architecture` (90 for sm_90) can load. The disk only saves time: an entry
// that is missing, damaged or cannot be written costs a compilation and nothing else.
CompiledKernel compile_cached(const std::string& source, int architecture);

}  // namespace tensor0::cuda
