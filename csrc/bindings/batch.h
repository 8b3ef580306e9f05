// The batch axis that the arguments of a random operator share, and its key.
#pragma once

#include <algorithm>

#include "bindings/torch_abi.h"
#include "core/error.h"
#include "core/path_call.h"

namespace tensor0::bindings {

// Each argument may have the axis or go without.
class Batch {
 public:
  explicit Batch(const char* operation) : operation_(operation) {}

  // Whether `tensor` is `shape` with a batch axis before it, rather than `shape` itself.
  bool join(const Tensor& tensor, std::span<const int64_t> shape, std::string_view name) {
    const auto actual = sizes(tensor);
    const bool batched = actual.size() == shape.size() + 1;
    if (!std::ranges::equal(actual.subspan(batched), shape)) {
      reject(operation_, ": ", name, " has shape ", tuple_text(actual), ", but it must be ",
             tuple_text(shape), ", with at most one batch axis before that.");
    }
    if (batched && size_ && *size_ != actual[0]) {
      reject(operation_, ": ", name, " has a batch of ", actual[0], ", but an earlier argument has one of ",
             *size_, ". Give them the same length.");
    }
    if (batched) size_ = actual[0];
    return batched;
  }

  Channel join_key(const Tensor& key) {
    if (key.scalar_type() != ScalarType::Long)
      reject(operation_, ": key must be torch.int64, got ", dtype_name(key.scalar_type()), ".");
    constexpr int64_t kShape[] = {2};
    const bool batched = join(key, kShape, "key");
    return port_channel({Kind::param, "key", 2}, data_of(key, "key"), strides(key), batched, false);
  }

  std::optional<int64_t> size() const { return size_; }

  // The length of the batch, or 1, once it is known that `paths` for each are not too many.
  int64_t members(int64_t paths) const {
    const int64_t count = size_.value_or(1);
    if (count > 0 && paths > kMaxPathIndex / count)
      reject(operation_, ": a batch of ", count, " with m = ", paths,
             " makes more than 2^48 paths. Ask for fewer.");
    return count;
  }

 private:
  const char* operation_;
  std::optional<int64_t> size_;
};

inline constexpr const char* kFewerPaths =
    "Ask for fewer paths, store fewer points with at=, or use sample_map or expectation.";

}  // namespace tensor0::bindings
