#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "cuda/side_streams.h"

namespace tensor0::cuda {
namespace {

constexpr int64_t kMostStreams = 8;

// The same ones for every call, since the caller's allocator keeps memory by stream.
std::vector<void*> lasting_streams(int device, int64_t count) {
  static std::mutex mutex;
  static std::map<int, std::vector<void*>> by_device;
  const std::lock_guard lock(mutex);
  std::vector<void*>& streams = by_device[device];
  while (std::ssize(streams) < count) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    streams.push_back(stream);
  }
  return {streams.begin(), streams.begin() + count};
}

// Later work on `follower` waits for what `leader` holds now.
void follow(void* follower, void* leader) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, static_cast<cudaStream_t>(leader)), "recording an event");
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(follower), event), "joining streams");
}

}  // namespace

SideStreams::SideStreams(const Queue& queue, int64_t jobs) : main_(queue.stream), jobs_(jobs) {
  if (jobs < 2) return;
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(main_), &capture), "querying a stream");
  if (capture != cudaStreamCaptureStatusNone) return;
  streams_ = lasting_streams(queue.device, std::min(jobs, kMostStreams));
  for (void* const stream : streams_) follow(stream, main_);
}

void SideStreams::share(const std::function<void(void*)>& adopt,
                        const std::function<void(int64_t)>& run) const {
  if (streams_.empty()) {
    for (int64_t job = 0; job < jobs_; ++job) run(job);
    return;
  }
  // Stream k starts with job k, so jobs of like sizes find their memory there again.
  std::atomic<int64_t> next = std::ssize(streams_);
  std::vector<std::future<void>> workers;
  for (int64_t first = 0; first < std::ssize(streams_); ++first) {
    workers.push_back(std::async(std::launch::async, [&, first] {
      adopt(streams_[first]);
      for (int64_t job = first; job < jobs_; job = next++) run(job);
    }));
  }
  for (const std::future<void>& worker : workers) worker.wait();
  for (void* const stream : streams_) follow(main_, stream);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace tensor0::cuda
