// Checks the tensors of a stride operator, and puts them in the form that kernels take.
#pragma once

#include <optional>

#include "bindings/torch_abi.h"
#include "core/stride/call.h"
#include "core/stride/overlap.h"
#include "core/stride/roles.h"

namespace tensor0::bindings {

// A storage argument. `tensor` is a plain copy if the argument's strides do not suit the kernels.
struct Storage {
  Tensor tensor;
  stride::Storage view;
  bool is_copy;
};

// `tensor` has at least one axis.
Storage storage_of(const Tensor& tensor, const char* name, bool must_be_contiguous = false);

// A coefficient argument: a tensor, or else a number.
struct Coefficient {
  const char* name;
  const std::optional<Tensor>& tensor;
  double number = 1;
};

// The arguments of one call, checked against its layout and its first tensor.
class StrideArguments {
 public:
  StrideArguments(stride::Primitive primitive, const Text& layout, const Tensor& src, const char* src_name);

  const stride::Layout& layout() const { return *layout_; }
  const Place& place() const { return place_; }
  int64_t members() const { return members_; }

  // For a tensor that the destination fields address. It must have the dtype and the batch of the first.
  void check_destination(const Tensor& tensor, const char* name) const;

  // Of the batch shape, with a last axis of `length` if one is given.
  Tensor output(std::optional<int64_t> length, ScalarType dtype) const;

  // Also checks the dtype and device of each coefficient.
  stride::Arithmetic arithmetic(std::initializer_list<Coefficient> coefficients) const;

  // With `per_record`, the tensor has a last axis that runs over the records.
  stride::Coefficients coefficients(const Coefficient& given, stride::Arithmetic arithmetic, bool per_record);

 private:
  void check_length(const Tensor& tensor, const char* name, int64_t length, const char* field) const;

  const char* operation_;
  const char* src_name_;
  std::shared_ptr<const stride::Layout> layout_;
  Place place_;
  ScalarType dtype_;
  std::span<const int64_t> batch_;
  int64_t members_ = 1;
  std::vector<Tensor> converted_;
};

bool is_complex(ScalarType dtype);
bool is_double(ScalarType dtype);
bool share_memory(const Tensor& a, const Tensor& b);
bool repeats_elements(const Tensor& tensor);

}  // namespace tensor0::bindings
