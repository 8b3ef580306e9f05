#include "cuda/device.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "core/error.h"
#include "cuda/compatibility.h"

namespace tensor0::cuda {
namespace {

struct Description {
  Hardware hardware;
  int architecture;
};

std::atomic<int64_t> shared_memory_limit = INT64_MAX;

Description query(int device) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (const auto problem = driver_problem(driver, CUDART_VERSION))
    fail("unavailable", "cuda:", device, " is not available: ", *problem);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("unavailable", "cuda:", device, " is not available: ", cudaGetErrorString(status),
         ". Check the NVIDIA driver, or use device='cpu'.");
  }
  if (device < 0 || device >= count) {
    fail("unavailable", "cuda:", device, " is not available: this machine has ", count, " CUDA device(s).");
  }
  cudaDeviceProp reported;
  check(cudaGetDeviceProperties(&reported, device), "reading the device's properties");
  HardwareProperties properties;
  properties.name = reported.name;
  properties.plane_size_min = properties.plane_size_max = reported.warpSize;
  properties.plane_ops = true;
  properties.max_units_per_cube = reported.maxThreadsPerBlock;
  properties.max_cube_dim_x = reported.maxThreadsDim[0];
  properties.max_cube_dim_y = reported.maxThreadsDim[1];
  properties.workers = reported.multiProcessorCount;
  properties.units_per_worker = reported.maxThreadsPerMultiProcessor;
  properties.max_shared_memory = std::min<int64_t>(reported.sharedMemPerBlockOptin, shared_memory_limit) +
                                 reported.reservedSharedMemPerBlock;
  properties.reserved_shared_memory = reported.reservedSharedMemPerBlock;
  properties.shared_f32_atomic_add = properties.accumulator_as_a = true;
  properties.barrier_ops = properties.unit_async_copy = reported.major >= 8;
  properties.bulk_tensor_copy = reported.major >= 9;
  return {Hardware(std::move(properties)), 10 * reported.major + reported.minor};
}

const Description& describe(int device) {
  static std::mutex mutex;
  static std::map<int, Description> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(device);
  if (found == known.end()) found = known.emplace(device, query(device)).first;
  return found->second;
}

// In words. A kernel's arguments may take up to 32 KiB.
constexpr int kSmallParcel = 256, kLargeParcel = 8000;

template <int kWords>
struct Parcel {
  uint32_t words[kWords];
};

template <int kWords>
__global__ void unpack(uint32_t* to, int count, const __grid_constant__ Parcel<kWords> parcel) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = parcel.words[i];
}

template <int kWords>
void send(const Queue& queue, uint32_t* to, const uint32_t* from, int64_t words) {
  for (int64_t done = 0; done < words; done += kWords) {
    const int count = static_cast<int>(std::min<int64_t>(kWords, words - done));
    Parcel<kWords> parcel{};
    std::memcpy(parcel.words, from + done, count * sizeof(uint32_t));
    const auto units = static_cast<unsigned>(hardware(queue.device).cube_dim_1d(count));
    unpack<<<1, units, 0, static_cast<cudaStream_t>(queue.stream)>>>(to + done, count, parcel);
    check(cudaGetLastError(), "uploading a table");
  }
}

std::vector<int> built_architectures() {
  std::vector<int> architectures = {__CUDA_ARCH_LIST__};
  for (int& architecture : architectures) architecture /= 10;
  return architectures;
}

// The ways in which the driver says that it found neither machine code nor PTX that it could use.
bool lacks_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound ||
         status == cudaErrorJitCompilationDisabled;
}

const char* advice_for(cudaError_t status) {
  switch (status) {
    case cudaErrorAssert:
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchTimeout:
      return " The fault may be that of any earlier kernel, and the device is unusable until the process "
             "restarts. Set CUDA_LAUNCH_BLOCKING=1 to find the kernel.";
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
      return " Update the NVIDIA driver.";
    default:
      return "";
  }
}

}  // namespace

std::string runtime_release() { return release_text(CUDART_VERSION); }
const Hardware& hardware(int device) { return describe(device).hardware; }
int architecture(int device) { return describe(device).architecture; }

// All kernels are built for the same architectures, so one of them answers for the rest.
void require_kernels(int device) {
  static std::mutex mutex;
  static std::set<int> served;
  const std::lock_guard lock(mutex);
  if (served.contains(device)) return;
  const Description& card = describe(device);
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, unpack<kSmallParcel>);
  if (lacks_code(status)) {
    cudaGetLastError();
    fail("unavailable", "cuda:", device, " is not available: ",
         unserved_card(card.hardware.properties().name, card.architecture, built_architectures(),
                       cudaGetErrorString(status)));
  }
  check(status, "loading the kernels");
  served.insert(device);
}

void check(int status, const char* action) {
  const auto error = static_cast<cudaError_t>(status);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next call would report it again.
  fail(error == cudaErrorMemoryAllocation ? "memory" : "launch", "CUDA failed while ", action, ": ",
       cudaGetErrorString(error), ".", advice_for(error));
}

// After a fault every call that needs the context fails with it. This one neither waits nor ends a capture.
void report_earlier_fault(int device) {
  describe(device);
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "allocating memory");
}

void limit_shared_memory(int64_t bytes) { shared_memory_limit = bytes; }

void upload(const Queue& queue, void* to, const void* from, int64_t bytes) {
  const auto sender = bytes / 4 <= kSmallParcel ? send<kSmallParcel> : send<kLargeParcel>;
  sender(queue, static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), bytes / 4);
}

}  // namespace tensor0::cuda
