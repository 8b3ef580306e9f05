#include "cuda/fourier.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/integer.h"
#include "cuda/fourier_plan.h"
#include "cuda/kernel_cache.h"

namespace tensor0::cuda {
namespace {

// More scratch than this makes long transforms no faster.
constexpr int64_t kMostWaveBytes = 256 << 20;
constexpr int64_t kLongestRun = 16, kMostCubes = 1 << 30;

// The library is never unloaded: a captured graph may launch its kernel at any later time.
cudaKernel_t loaded(const FourierKernel& kernel, int device) {
  static std::mutex mutex;
  static std::map<std::pair<FourierKernel, int>, cudaKernel_t> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({kernel, device}); found != known.end()) return found->second;
  const CompiledKernel compiled = compile_cached(kernel.source_text(hardware(device)), architecture(device));
  constexpr const char* kAction = "loading a Fourier kernel";
  cudaLibrary_t library;
  cudaKernel_t handle;
  check(cudaLibraryLoadData(&library, compiled.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        kAction);
  check(cudaLibraryGetKernel(&handle, library, "tensor0_fourier"), kAction);
  check(cudaKernelSetAttributeForDevice(handle, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(kernel.shared_bytes()), device),
        kAction);
  return known[{kernel, device}] = handle;
}

void launch_kernel(const FourierKernel& kernel, int64_t teams, FourierLaunch& launch, const Queue& queue) {
  void* arguments[] = {&launch};
  check(cudaLaunchKernel(static_cast<const void*>(loaded(kernel, queue.device)),
                         dim3(ceil_div(teams, kernel.columns)), dim3(kernel.units()), arguments,
                         kernel.shared_bytes(), static_cast<cudaStream_t>(queue.stream)),
        "launching a Fourier kernel");
}

void run_whole(const FourierCall& call, const FourierKernel& kernel, const Queue& queue) {
  const int64_t filling = hardware(queue.device).cubes_to_fill(kernel.units()).value_or(1) * kernel.columns;
  FourierLaunch launch{};
  launch.work = call.work;
  launch.run =
      call.convolves ? static_cast<int>(std::clamp<int64_t>(call.items() / filling, 1, kLongestRun)) : 1;
  for (; launch.first_item < call.items(); launch.first_item += kMostCubes) {
    launch.items = std::min<int64_t>(call.items() - launch.first_item, kMostCubes);
    launch_kernel(kernel, ceil_div(launch.items, launch.run), launch, queue);
  }
}

// Transforms that do not fit in a cube, a wave of items at a time.
class LongTransforms {
 public:
  LongTransforms(const FourierCall& call, int64_t entry_bytes, size_t passes, const Queue& queue)
      : call_(call), queue_(queue) {
    const int64_t count = call.convolves ? 3 : std::min<int64_t>(passes - 1, 2),
                  bytes = call.length() * entry_bytes;
    wave_ = std::clamp<int64_t>(std::min(call.budget, kMostWaveBytes) / (count * bytes), 1, call.items());
    char* const memory = static_cast<char*>(queue.allocate(count * wave_ * bytes));
    for (int64_t index = 0; index < count; ++index) buffers_[index] = memory + index * wave_ * bytes;
  }

  void run() {
    const Channel& weights = call_.work.weights;
    const bool are_shared =
        (weights.member == 0 || call_.members == 1) && (weights.path == 0 || call_.work.rows == 1);
    FourierLaunch launch{};
    launch.work = call_.work;
    for (; launch.first_item < call_.items(); launch.first_item += wave_) {
      launch.items = std::min<int64_t>(wave_, call_.items() - launch.first_item);
      if (!call_.convolves) {
        transform(launch, FourierSource::noise, FourierSink::pair);
        continue;
      }
      if (!are_shared || launch.first_item == 0) {
        FourierLaunch of_weights = launch;
        of_weights.work.input = weights;
        if (are_shared) of_weights.items = 1;
        transform(of_weights, FourierSource::rows, FourierSink::scratch);
        std::swap(buffers_[1], buffers_[2]);
      }
      launch.factors = buffers_[2];
      launch.factor_stride = are_shared ? 0 : call_.length();
      transform(launch, FourierSource::rows, FourierSink::scratch);
      transform(launch, FourierSource::product, FourierSink::row);
    }
  }

 private:
  // A pass reads buffer 1 and writes buffer 0, and then the two change places.
  void transform(FourierLaunch launch, FourierSource source, FourierSink sink) {
    const int log_length = call_.work.log_length;
    for (const FourierKernel& pass :
         plan_fourier(log_length, call_.double_precision, source, sink, hardware(queue_.device))) {
      launch.to = buffers_[0], launch.from = buffers_[1];
      launch_kernel(pass, launch.items << (log_length - pass.log_length), launch, queue_);
      launch.log_done += pass.log_length;
      std::swap(buffers_[0], buffers_[1]);
    }
  }

  const FourierCall& call_;
  const Queue& queue_;
  int64_t wave_;
  void* buffers_[3] = {};
};

}  // namespace

void run_fourier(const FourierCall& call, const Queue& queue) {
  const auto kernels =
      plan_fourier(call.work.log_length, call.double_precision,
                   call.convolves ? FourierSource::rows : FourierSource::noise,
                   call.convolves ? FourierSink::row : FourierSink::pair, hardware(queue.device));
  if (!kernels[0].is_pass) return run_whole(call, kernels[0], queue);
  LongTransforms(call, kernels[0].entry_bytes(), kernels.size(), queue).run();
}

}  // namespace tensor0::cuda
