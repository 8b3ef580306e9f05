// The operator network as a handler of XLA's on a CPU. A call back into Python costs more than a small
// network.
#include <cfenv>

#include "bindings/network_op.h"
#include "bindings/xla_ffi.h"
#include "core/error.h"
#include "core/integer.h"

namespace tensor0::bindings {
namespace {

int32_t torch_dtype(xla::Dtype dtype) {
  switch (dtype) {
    case xla::Dtype::f32:
      return aoti_torch_dtype_float32();
    case xla::Dtype::f64:
      return aoti_torch_dtype_float64();
    case xla::Dtype::c64:
      return aoti_torch_dtype_complex64();
    case xla::Dtype::c128:
      return aoti_torch_dtype_complex128();
  }
  reject("network: an array must be float32, float64, complex64 or complex128.");
}

std::vector<Tensor> borrowed(const xla::Buffers& given) {
  std::vector<Tensor> tensors;
  for (const xla::Buffer* buffer : std::span(given.buffers, given.count)) {
    std::vector<int64_t> steps(buffer->rank, 1);
    for (int64_t axis = buffer->rank - 1; axis > 0; --axis)
      steps[axis - 1] = saturating_product(steps[axis], std::max<int64_t>(buffer->shape[axis], 1));
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(buffer->data, buffer->rank, buffer->shape,
                                                              steps.data(), 0, torch_dtype(buffer->dtype),
                                                              aoti_torch_device_type_cpu(), -1, &handle));
    tensors.emplace_back(handle);
  }
  return tensors;
}

// XLA has its threads flush subnormal numbers to zero, and a worker that torch starts would inherit that.
class WithSubnormals {
 public:
  WithSubnormals() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  WithSubnormals(WithSubnormals&&) = delete;
  ~WithSubnormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

void run(const xla::CallFrame& frame) {
  if (frame.attributes.count != 1 || frame.attributes.types[0] != xla::kStringAttribute)
    reject("network: the one attribute of the call must be the text of the network.");
  const auto* text = static_cast<const xla::Bytes*>(frame.attributes.values[0]);
  const WithSubnormals mode;
  run_network(*stride::load_network({text->data, text->length}), borrowed(frame.arguments),
              borrowed(frame.results));
}

}  // namespace
}  // namespace tensor0::bindings

// Gives null, or an error of XLA's.
extern "C" [[gnu::visibility("default")]] void* tensor0_xla_network(tensor0::xla::CallFrame* frame) {
  using namespace tensor0::xla;
  if (Extension* extension = frame->header.extension; extension && extension->type == kMetadataExtension) {
    Metadata& metadata = *reinterpret_cast<MetadataExtension*>(extension)->metadata;
    metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    tensor0::bindings::run(*frame);
    return nullptr;
  } catch (const std::exception& error) {
    ErrorArguments arguments = {{sizeof(ErrorArguments), nullptr}, error.what(), kUnknownError};
    return frame->api->create_error(&arguments);
  }
}
