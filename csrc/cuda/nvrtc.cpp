#include "cuda/nvrtc.h"

#include <dlfcn.h>

#include <atomic>
#include <climits>
#include <filesystem>
#include <memory>
#include <mutex>

#include "core/error.h"

namespace tensor0::cuda {
namespace {

std::mutex search_mutex;
std::vector<int> search_majors;
std::vector<std::string> search_folders;
std::atomic<int> newest_target = INT_MAX;

void* open_library() {
  const std::lock_guard lock(search_mutex);
  std::string names;
  for (const int major : search_majors) {
    const std::string name = concat("libnvrtc.so.", major);
    // One that is loaded already, as torch's own may be, comes first.
    if (void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return library;
    for (const std::string& folder : search_folders) {
      if (void* library = dlopen(concat(folder, "/", name).c_str(), RTLD_LAZY)) return library;
    }
    if (void* library = dlopen(name.c_str(), RTLD_LAZY)) return library;
    names += concat(names.empty() ? "" : " or ", name);
  }
  fail("compile", "NVRTC (", names, ") was not found. Install a CUDA build of torch, which brings it, or ",
       "`pip install nvidia-cuda-nvrtc-cu12`.");
}

// Declared here because not every toolkit that has nvcc has nvrtc.h. Each function returns 0 on success.
struct Nvrtc {
  using Handle = void*;

  void* library = open_library();
  std::string release;

  template <class... Arguments>
  auto find(const char* name) const -> int (*)(Arguments...) {
    void* symbol = dlsym(library, name);
    if (!symbol) fail("compile", "the NVRTC library lacks ", name, ". Install a newer one.");
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  int (*version)(int*, int*) = find<int*, int*>("nvrtcVersion");
  int (*create)(Handle*, const char*, const char*, int, const char**, const char**) =
      find<Handle*, const char*, const char*, int, const char**, const char**>("nvrtcCreateProgram");
  int (*destroy)(Handle*) = find<Handle*>("nvrtcDestroyProgram");
  int (*compile)(Handle, int, const char**) = find<Handle, int, const char**>("nvrtcCompileProgram");

  // NVRTC opens its companion library by name alone, which fails in a wheel's folder unless it is loaded.
  Nvrtc() {
    int major = 0, minor = 0;
    version(&major, &minor);
    release = concat(major, ".", minor);
    if (Dl_info found; dladdr(reinterpret_cast<void*>(version), &found)) {
      dlopen(
          std::filesystem::path(found.dli_fname).replace_filename("libnvrtc-builtins.so." + release).c_str(),
          RTLD_LAZY);
    }
  }

  std::vector<int> architectures() const {
    int count = 0;
    find<int*>("nvrtcGetNumSupportedArchs")(&count);
    std::vector<int> known(count);
    find<int*>("nvrtcGetSupportedArchs")(known.data());
    return known;
  }

  // `what` is "ProgramLog", "CUBIN" or "PTX". A text comes with its terminating zero.
  std::string read(Handle program, const char* what) const {
    size_t size = 0;
    find<Handle, size_t*>(concat("nvrtcGet", what, "Size").c_str())(program, &size);
    std::string bytes(size, '\0');
    if (size) find<Handle, char*>(concat("nvrtcGet", what).c_str())(program, bytes.data());
    return bytes;
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

}  // namespace

void set_nvrtc_search(std::vector<int> majors, std::vector<std::string> folders) {
  const std::lock_guard lock(search_mutex);
  search_majors = std::move(majors);
  search_folders = std::move(folders);
}

std::string nvrtc_version() { return nvrtc().release; }

Target nvrtc_target(int architecture) {
  std::vector<int> known = nvrtc().architectures();
  std::erase_if(known, [](int candidate) { return candidate > newest_target; });
  if (const auto target = nearest_target(architecture, known)) return *target;
  fail("compile", "NVRTC ", nvrtc_version(), " could not compile for sm_", architecture,
       ": it knows only newer cards. Use one of those, or device='cpu'.");
}

void limit_nvrtc_targets(int newest) { newest_target = newest; }

std::string nvrtc_compile(const std::string& source, Target target, const std::vector<std::string>& options) {
  Nvrtc::Handle program = nullptr;
  if (const int status = nvrtc().create(&program, source.c_str(), "tensor0_paths.cu", 0, nullptr, nullptr)) {
    fail("compile", "NVRTC could not start (status ", status, ").");
  }
  const std::unique_ptr<Nvrtc::Handle, int (*)(Nvrtc::Handle*)> owner(&program, nvrtc().destroy);
  const std::string architecture = "--gpu-architecture=" + target.name();
  std::vector<const char*> arguments = {architecture.c_str()};
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const int status = nvrtc().compile(program, static_cast<int>(arguments.size()), arguments.data());
  std::string code = status == 0 ? nvrtc().read(program, target.is_ptx ? "PTX" : "CUBIN") : "";
  if (code.empty()) {
    fail("compile", "NVRTC ", nvrtc_version(), " could not compile the kernel (", target.name(), ", status ",
         status, "): ", nvrtc().read(program, "ProgramLog").substr(0, 4000).c_str());
  }
  return code;
}

}  // namespace tensor0::cuda
