// Run-time compilation. NVRTC is opened on first use, so the library loads on machines without it.
#pragma once

#include <string>
#include <vector>

#include "cuda/compatibility.h"

namespace tensor0::cuda {

// The major releases that may be opened, best first, and the folders to search before the system's.
void set_nvrtc_search(std::vector<int> majors, std::vector<std::string> folders);

// Such as "13.0".
std::string nvrtc_version();

// What to compile for a card of `architecture`. Raises "compile" if NVRTC knows nothing that it can run.
Target nvrtc_target(int architecture);

// Lets a test stand in for an NVRTC that knows no architecture after `newest`.
void limit_nvrtc_targets(int newest);

// Machine code or PTX for `source`, as `target` says. Raises "compile".
std::string nvrtc_compile(const std::string& source, Target target, const std::vector<std::string>& options);

}  // namespace tensor0::cuda
