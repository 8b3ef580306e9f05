// A CUDA device as the kernels see it. Callers need no CUDA header.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/hardware.h"

namespace tensor0::cuda {

// Where a call runs. The caller has made `device` current.
struct Queue {
  int device;
  void* stream;
  // Device memory from the caller's allocator, good for the work that this call puts on `stream`.
  std::function<void*(int64_t bytes)> allocate;
  // The same, but good for later work on `stream` too, for as long as it is held.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate_lasting;
};

// Raises "unavailable" if there is no such device, or no driver.
const Hardware& hardware(int device);

// The compute capability: 90 for sm_90.
int architecture(int device);

// Raises "launch" unless `status`, a cudaError_t, is success.
void check(int status, const char* action);

// Copies host memory to the device as kernel arguments. Unlike a memcpy this never waits for the stream,
// and a captured graph keeps its own copy of the bytes. `bytes` is a multiple of 4.
void upload(const Queue& queue, void* to, const void* from, int64_t bytes);

}  // namespace tensor0::cuda
