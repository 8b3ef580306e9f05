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

// Of the CUDA runtime that is linked in, such as "12.8".
std::string runtime_release();

// Raises "unavailable" if there is no such device, or no driver that is new enough.
const Hardware& hardware(int device);

// The compute capability: 90 for sm_90.
int architecture(int device);

// Raises "unavailable" if this build has no code that `device` can run. The caller has made it current.
void require_kernels(int device);

// Raises "memory" or "launch" unless `status`, a cudaError_t, is success.
void check(int status, const char* action);

// Raises the fault, if one has left `device` unusable. The caller has made it current.
void report_earlier_fault(int device);

// Lets a test plan for a smaller card than it has. It must come before the first use of a device.
void limit_shared_memory(int64_t bytes);

// Copies host memory to the device as kernel arguments. Unlike a memcpy this never waits for the stream,
// and a captured graph keeps its own copy of the bytes. `bytes` is a multiple of 4.
void upload(const Queue& queue, void* to, const void* from, int64_t bytes);

}  // namespace tensor0::cuda
