#include "cuda/device.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "core/error.h"

namespace tensor0::cuda {
namespace {

struct Description {
  Hardware hardware;
  int architecture;
};

Description query(int device) {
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
  properties.max_shared_memory = reported.sharedMemPerMultiprocessor;
  properties.reserved_shared_memory = reported.reservedSharedMemPerBlock;
  properties.shared_f32_atomic_add = true;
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

}  // namespace

const Hardware& hardware(int device) { return describe(device).hardware; }
int architecture(int device) { return describe(device).architecture; }

void check(int status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next call would report it again.
  fail("launch", "CUDA failed while ", action, ": ", cudaGetErrorString(static_cast<cudaError_t>(status)),
       ".");
}

void upload(const Queue& queue, void* to, const void* from, int64_t bytes) {
  constexpr int kSmall = 256, kLarge = 8000;  // A kernel's arguments may take up to 32 KiB.
  const auto sender = bytes / 4 <= kSmall ? send<kSmall> : send<kLarge>;
  sender(queue, static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), bytes / 4);
}

}  // namespace tensor0::cuda
