#include "cpu/host.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/sysinfo.h>
#endif

#include <algorithm>

#include "core/error.h"
#include "core/token_reader.h"
#include "cpu/kernels.h"

namespace tensor0::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

constexpr int64_t kCacheLineBytes = 64;

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> sets = {&baseline::kKernels};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512::kKernels);
  }
#endif
  return sets;
}

const Kernels& choose_kernels() {
  const char* wanted = std::getenv("TENSOR0_CPU_ISA");
  if (!wanted || !*wanted) return *runnable_kernels().back();
  std::string names;
  for (const Kernels* set : runnable_kernels()) {
    if (std::string_view(set->isa) == wanted) return *set;
    names += concat(names.empty() ? "" : ", ", set->isa);
  }
  reject("TENSOR0_CPU_ISA is '", TokenReader::printable(wanted), "', but this CPU runs only ", names,
         ". Name one of them, or unset it.");
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Kernels* set : runnable_kernels()) names.emplace_back(set->isa);
  return names;
}

Hardware hardware(int64_t threads) {
  HardwareProperties properties;
  properties.name = std::string("CPU (") + kernels().isa + ")";
  properties.backend = "cpu";
  properties.plane_size_min = properties.plane_size_max = 1;
  properties.workers = properties.max_units_per_cube = threads;
  properties.load_bytes = kernels().vector_bytes;
  properties.transaction_bytes = kCacheLineBytes;
  return Hardware(std::move(properties));
}

void keep_freed_pages() {
  // glibc returns freed memory to the system beyond twice the largest block that it has seen freed, so a
  // chain of like temporaries is faulted in afresh on every pass. Freeing one untouched block raises that
  // mark.
  [[maybe_unused]] static const bool is_done = [] {
    void* volatile block = std::malloc(30 << 20);
    std::free(block);
    return true;
  }();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (4 << 20)) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: failing is harmless.
#endif
}

int64_t memory_bytes() {
  static const int64_t bytes = []() -> int64_t {
#ifdef __linux__
    struct sysinfo info;
    return sysinfo(&info) == 0 ? static_cast<int64_t>(info.totalram + info.totalswap) * info.mem_unit
                               : INT64_MAX;
#else
    // macOS adds swap as it is needed, so there is no total to ask for.
    return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
#endif
  }();
  return bytes;
}

Scratch::Scratch(int64_t bytes) {
  if (bytes <= std::ssize(small_)) return;
  void* data = nullptr;
  if (bytes > memory_bytes() || posix_memalign(&data, kCacheLineBytes, bytes) != 0) {
    fail("memory", "could not allocate ", bytes,
         " bytes of scratch on cpu. Lower the batch budget or the size of the call.");
  }
  data_.reset(static_cast<char*>(data));
  prefer_huge_pages(data, bytes);
}

}  // namespace tensor0::cpu
