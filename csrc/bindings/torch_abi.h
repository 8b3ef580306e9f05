// The one door to LibTorch. It uses only the stable ABI of torch 2.11, so one build serves later releases.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/host.h"
#include "cuda/device.h"

namespace tensor0::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// A `str` argument. The ABI's own conversion to std::string leaks a copy of the text on every call.
class Text {
 public:
  explicit Text(StringHandle handle) : handle_(handle, torch_delete_string) {}
  std::string_view view() const;

 private:
  std::shared_ptr<StringOpaque> handle_;
};

inline std::span<const int64_t> sizes(const Tensor& tensor) {
  const auto values = tensor.sizes();
  return {values.data(), values.size()};
}

inline std::span<const int64_t> strides(const Tensor& tensor) {
  const auto values = tensor.strides();
  return {values.data(), values.size()};
}

// As torch prints it, such as "torch.float32".
std::string dtype_name(ScalarType dtype);

// For reading. Null for a tensor without elements.
void* data_of(const Tensor& tensor, const char* name);

// The device of a call.
class Place {
 public:
  explicit Place(const Tensor& tensor);

  bool is_cuda() const { return is_cuda_; }
  int32_t index() const { return index_; }
  std::string name() const;

  // `name` is the argument that `tensor` is, and `leader` the one that this place came from.
  void require_here(const Tensor& tensor, const char* operation, std::string_view name,
                    const char* leader) const;

  // Contiguous and uninitialised. `remedy` ends the error if there is no room.
  Tensor empty(std::span<const int64_t> shape, ScalarType dtype, const char* remedy) const;

  // The same for an operator's result, which goes into an offered buffer if one has its size.
  Tensor result(std::span<const int64_t> shape, ScalarType dtype, const char* remedy) const;

  // A contiguous tensor on memory that it does not own. Unlike a view, it belongs to no thread's mode.
  Tensor borrowed(void* data, std::span<const int64_t> shape, ScalarType dtype) const;

 private:
  bool is_cuda_;
  int32_t index_;
};

// [Offered buffers] A caller that owns the memory for its results, as XLA does, offers it before it runs any
// number of operators on this thread. Each buffer is taken at most once. An empty list withdraws the rest.
void offer(std::vector<Tensor> buffers);

// Of the memory of `tensor`, from `offset` elements past its start. Nothing is checked.
Tensor strided_view(const Tensor& tensor, std::span<const int64_t> shape, const int64_t* steps,
                    int64_t offset);

cpu::Threads torch_threads();

// Makes `stream` this thread's current one on the CUDA device of `place`. The thread must be one of ours.
void adopt_stream(const Place& place, void* stream);

// Makes a CUDA device current, and owns the scratch of one call on torch's current stream.
class CudaScope {
 public:
  explicit CudaScope(const Place& place);
  const cuda::Queue& queue() const { return queue_; }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  std::vector<Tensor> scratch_;
  cuda::Queue queue_;
};

// Calls `on_cpu(threads)` or `on_cuda(queue)`. The second must be a generic lambda, so that a build
// without CUDA never instantiates it.
void run_on(const Place& place, auto on_cpu, [[maybe_unused]] auto on_cuda) {
  if (!place.is_cuda()) return on_cpu(torch_threads());
#ifdef TENSOR0_WITH_CUDA
  const CudaScope scope(place);
  on_cuda(scope.queue());
#endif
}

}  // namespace tensor0::bindings

template <>
struct torch::stable::detail::ToImpl<tensor0::bindings::Text> {
  static tensor0::bindings::Text call(StableIValue value, uint64_t, bool) {
    return tensor0::bindings::Text(torch::stable::detail::to<StringHandle>(value));
  }
};
