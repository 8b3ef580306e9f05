#include "bindings/torch_abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <future>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0::bindings {
namespace {

// Kernels store a fresh result in packets of up to this many bytes.
constexpr int64_t kResultAlignment = 16;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 46;

thread_local std::vector<Tensor> offered;

std::vector<int64_t> row_major_strides(std::span<const int64_t> shape) {
  std::vector<int64_t> steps(shape.size());
  int64_t span = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    steps[axis] = span;
    span = saturating_product(span, std::max<int64_t>(shape[axis], 1));
  }
  return steps;
}

int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t length : shape) count = saturating_product(count, length);
  return count;
}

int32_t shim_dtype(ScalarType dtype) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
}

// Looked up, not linked, so that the library also loads beside a torch without CUDA.
template <class... Arguments>
auto cuda_shim(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function)
    fail("unavailable", "this torch lacks ", name, ". Install a CUDA build of torch 2.11 or later.");
  return reinterpret_cast<AOTITorchError (*)(Arguments...)>(function);
}

void* current_stream(int32_t device) {
  static const auto get = cuda_shim<int32_t, void**>("aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return stream;
}

Tensor scratch_tensor(const Place& place, int64_t bytes) {
  const int64_t shape[] = {bytes};
  return place.empty(shape, ScalarType::Byte, "Lower the batch budget or the size of the call.");
}

// torch.compile's CUDA graphs route all that the calling thread allocates to a private pool, and later hand
// out again whatever is not a result. Another thread's allocation comes from the ordinary pool.
std::shared_ptr<void> allocate_lasting(const Place& place, void* stream, int64_t bytes) {
  const auto allocate = [&] {
    const torch::stable::accelerator::DeviceGuard guard(place.index());
    adopt_stream(place, stream);
    return std::make_shared<Tensor>(scratch_tensor(place, bytes));
  };
  const std::shared_ptr<Tensor> owner = std::async(std::launch::async, allocate).get();
  return {owner, owner->mutable_data_ptr()};
}

}  // namespace

std::string_view Text::view() const {
  const char* data = nullptr;
  size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle_.get(), &data));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle_.get(), &length));
  return {data, length};
}

std::string dtype_name(ScalarType dtype) {
  static constexpr std::pair<ScalarType, const char*> kNames[] = {{ScalarType::Byte, "uint8"},
                                                                  {ScalarType::Char, "int8"},
                                                                  {ScalarType::Short, "int16"},
                                                                  {ScalarType::Int, "int32"},
                                                                  {ScalarType::Long, "int64"},
                                                                  {ScalarType::Half, "float16"},
                                                                  {ScalarType::Float, "float32"},
                                                                  {ScalarType::Double, "float64"},
                                                                  {ScalarType::ComplexHalf, "complex32"},
                                                                  {ScalarType::ComplexFloat, "complex64"},
                                                                  {ScalarType::ComplexDouble, "complex128"}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return concat("torch.", name);
  }
  std::string name = concat("torch.", torch::headeronly::toString(dtype));
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

void* data_of(const Tensor& tensor, const char* name) {
  if (tensor.numel() == 0) return nullptr;
  // A storage can be shrunk, or freed, under a tensor that still has its shape.
  int64_t last = tensor.storage_offset(), storage_bytes = 0;
  const auto shape = sizes(tensor), steps = strides(tensor);
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * steps[axis];
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &storage_bytes));
  if (last >= storage_bytes / static_cast<int64_t>(tensor.element_size())) {
    reject(name, " has shape ", tuple_text(shape), " but its storage holds only ", storage_bytes,
           " bytes. Pass a tensor that has its data.");
  }
  return const_cast<void*>(tensor.const_data_ptr());
}

Place::Place(const Tensor& tensor)
    : is_cuda_(tensor.is_cuda()), index_(is_cuda_ ? tensor.get_device_index() : -1) {
#ifndef TENSOR0_WITH_CUDA
  if (is_cuda_)
    reject(
        "this build of torch-tensor0 has no CUDA kernels. Install a wheel, or build it with nvcc on the "
        "path and TENSOR0_CUDA=1.");
#endif
}

std::string Place::name() const { return is_cuda_ ? concat("cuda:", index_) : "cpu"; }

void Place::require_here(const Tensor& tensor, const char* operation, std::string_view name,
                         const char* leader) const {
  if (is_cuda_ ? tensor.is_cuda() && tensor.get_device_index() == index_ : tensor.is_cpu()) return;
  reject(operation, ": ", name, " is on ",
         tensor.is_cuda() || tensor.is_cpu() ? Place(tensor).name() : "another device", ", but ", leader,
         " is on ", this->name(), ". Move them to one device.");
}

Tensor Place::empty(std::span<const int64_t> shape, ScalarType dtype, const char* remedy) const {
  const int32_t code = shim_dtype(dtype);
  const auto item_bytes = static_cast<int64_t>(aoti_torch_dtype_element_size(code));
  const std::vector<int64_t> steps = row_major_strides(shape);
  const int64_t bytes = saturating_product(element_count(shape), item_bytes);
  AtenTensorHandle handle = nullptr;
  const int32_t device = is_cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  if (bytes > (is_cuda_ ? kMaxTensorBytes : cpu::memory_bytes()) ||
      aoti_torch_empty_strided(std::ssize(shape), shape.data(), steps.data(), code, device, index_,
                               &handle) != AOTI_TORCH_SUCCESS) {
#ifdef TENSOR0_WITH_CUDA
    // The stable ABI does not say why an allocation failed, so the device is asked whether it still works.
    if (is_cuda_) {
      const torch::stable::accelerator::DeviceGuard guard(index_);
      cuda::report_earlier_fault(index_);
    }
#endif
    fail("memory", "could not allocate a ", dtype_name(dtype), " tensor of shape ", tuple_text(shape), " on ",
         name(), ". ", remedy);
  }
  Tensor tensor(handle);
  if (!is_cuda_) cpu::prefer_huge_pages(tensor.mutable_data_ptr(), bytes);
  return tensor;
}

Tensor Place::result(std::span<const int64_t> shape, ScalarType dtype, const char* remedy) const {
  const auto found = std::ranges::find_if(offered, [&](const Tensor& buffer) {
    return buffer.numel() == element_count(shape) && buffer.scalar_type() == dtype &&
           Place(buffer).index_ == index_;
  });
  if (found == offered.end()) return empty(shape, dtype, remedy);
  const Tensor buffer = *found;
  offered.erase(found);
  void* const data = data_of(buffer, "an offered buffer");
  if (!is_cuda_) cpu::prefer_huge_pages(data, buffer.numel() * buffer.element_size());
  return strided_view(buffer, shape, row_major_strides(shape).data(), 0);
}

Tensor Place::borrowed(void* data, std::span<const int64_t> shape, ScalarType dtype) const {
  const int32_t device = is_cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(data, std::ssize(shape), shape.data(),
                                                            row_major_strides(shape).data(), 0,
                                                            shim_dtype(dtype), device, index_, &handle));
  return Tensor(handle);
}

void offer(std::vector<Tensor> buffers) {
  std::erase_if(buffers, [](const Tensor& buffer) {
    return !(buffer.is_cpu() || buffer.is_cuda()) || !buffer.is_contiguous() ||
           reinterpret_cast<uintptr_t>(data_of(buffer, "an offered buffer")) % kResultAlignment != 0;
  });
  offered = std::move(buffers);
}

Tensor strided_view(const Tensor& tensor, std::span<const int64_t> shape, const int64_t* steps,
                    int64_t offset) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), std::ssize(shape), shape.data(), steps, offset, &handle));
  return Tensor(handle);
}

cpu::Threads torch_threads() {
  const auto run = [](int64_t workers, const std::function<void(int64_t)>& work) {
    torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work(worker);
    });
  };
  return {torch::stable::get_num_threads(), run};
}

void adopt_stream(const Place& place, void* stream) {
  static const auto set_stream = cuda_shim<void*, int32_t>("torch_set_current_cuda_stream");
  if (stream) TORCH_ERROR_CODE_CHECK(set_stream(stream, place.index()));
}

CudaScope::CudaScope(const Place& place) : guard_(place.index()) {
#ifdef TENSOR0_WITH_CUDA
  cuda::require_kernels(place.index());
#endif
  void* const stream = current_stream(place.index());
  queue_ = {place.index(), stream,
            [this, place](int64_t bytes) {
              return scratch_.emplace_back(scratch_tensor(place, bytes)).mutable_data_ptr();
            },
            [place, stream](int64_t bytes) { return allocate_lasting(place, stream, bytes); }};
}

}  // namespace tensor0::bindings
