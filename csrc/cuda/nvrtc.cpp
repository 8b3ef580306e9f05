#include "cuda/nvrtc.h"

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <mutex>

#include "core/error.h"

namespace tensor0::cuda {
namespace {

std::mutex folders_mutex;
std::vector<std::string> search_folders;

void* open_library() {
  const std::lock_guard lock(folders_mutex);
  const char* const names[] = {"libnvrtc.so.13", "libnvrtc.so.12"};
  // One that torch has loaded comes first: it matches the driver that torch runs on.
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  for (const char* name : names) {
    for (const std::string& folder : search_folders) {
      if (void* library = dlopen(concat(folder, "/", name).c_str(), RTLD_LAZY)) return library;
    }
    if (void* library = dlopen(name, RTLD_LAZY)) return library;
  }
  fail("compile",
       "NVRTC (libnvrtc.so.13 or .12) was not found. Install a CUDA build of torch, which brings it, ",
       "or `pip install nvidia-cuda-nvrtc`.");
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

  // `what` is "ProgramLog" or "CUBIN".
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

void set_nvrtc_folders(std::vector<std::string> folders) {
  const std::lock_guard lock(folders_mutex);
  search_folders = std::move(folders);
}

std::string nvrtc_version() { return nvrtc().release; }

std::string nvrtc_compile(const std::string& source, const std::vector<std::string>& options) {
  Nvrtc::Handle program = nullptr;
  if (const int status = nvrtc().create(&program, source.c_str(), "tensor0_paths.cu", 0, nullptr, nullptr)) {
    fail("compile", "NVRTC could not start (status ", status, ").");
  }
  const std::unique_ptr<Nvrtc::Handle, int (*)(Nvrtc::Handle*)> owner(&program, nvrtc().destroy);
  std::vector<const char*> arguments;
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const int status = nvrtc().compile(program, static_cast<int>(arguments.size()), arguments.data());
  std::string code = status == 0 ? nvrtc().read(program, "CUBIN") : "";
  if (code.empty()) {
    fail("compile", "NVRTC ", nvrtc_version(), " could not compile the kernel (", options.front(),
         ", status ", status, "): ", nvrtc().read(program, "ProgramLog").substr(0, 4000).c_str());
  }
  return code;
}

}  // namespace tensor0::cuda
