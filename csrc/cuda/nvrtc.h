// Run-time compilation. NVRTC is opened on first use, so the library loads on machines without it.
#pragma once

#include <string>
#include <vector>

namespace tensor0::cuda {

// Folders to search before the system's: those where Python wheels put the library.
void set_nvrtc_folders(std::vector<std::string> folders);

// Such as "13.0".
std::string nvrtc_version();

// Machine code for `source`. Raises "compile".
std::string nvrtc_compile(const std::string& source, const std::vector<std::string>& options);

}  // namespace tensor0::cuda
