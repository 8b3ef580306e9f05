// The operator network. docs/operators.md is its reference.
#include "bindings/network_op.h"

#include <algorithm>

#include "bindings/boxed.h"
#include "bindings/matmul_op.h"
#include "core/error.h"
#include "core/integer.h"
#include "core/stride/placement.h"
#include "cpu/stride/primitives.h"
#include "cuda/stride/device_table.h"
#include "cuda/stride/primitives.h"

namespace tensor0::bindings {
namespace {

using stride::Action;
using stride::Network;
using stride::Placement;

constexpr const char* kOperation = "network";
constexpr const char* kMemoryRemedy = "Contract in another order, or use smaller spaces or a smaller batch.";

// The number of members of the batch.
int64_t check_operands(const Network& network, const std::vector<Tensor>& operands) {
  if (std::ssize(operands) != network.operands())
    reject(kOperation, ": it takes ", network.operands(), " operands, got ", operands.size(), ".");
  const Place place(operands[0]);
  const ScalarType dtype = operands[0].scalar_type();
  const auto leading = sizes(operands[0]);
  for (size_t index = 0; index < operands.size(); ++index) {
    const Tensor& operand = operands[index];
    place.require_here(operand, kOperation, "an operand", "the first");
    if (operand.scalar_type() != dtype || !has_products(dtype)) {
      reject(kOperation, ": operand ", index, " is ", dtype_name(operand.scalar_type()), " and operand 0 is ",
             dtype_name(dtype), ". Give all one of float32, float64, complex64 and complex128.");
    }
    const auto shape = sizes(operand);
    if (shape.empty() || shape.back() != network.sizes[index] ||
        !std::ranges::equal(shape.first(shape.size() - 1), leading.first(leading.size() - 1))) {
      reject(kOperation, ": operand ", index, " has shape ", tuple_text(shape), ", but it must be (*batch, ",
             network.sizes[index], "), with one batch for all.");
    }
  }
  if (network.is_complex && !is_complex(dtype)) {
    reject(kOperation, ": it has complex coefficients, but the operands are ", dtype_name(dtype),
           ". Make them complex.");
  }
  int64_t members = 1;
  for (const int64_t size : leading.first(leading.size() - 1)) members = saturating_product(members, size);
  if (saturating_product(members, std::max<int64_t>(network.volume, 1)) > stride::kMaxSize) {
    reject(kOperation, ": a batch of ", members, " makes more than 2^48 elements. Use a smaller batch.");
  }
  return members;
}

// The coefficients of all steps, one after another, in the precision `Real`.
template <class Real>
std::vector<Real> all_coefficients(const Network& network) {
  std::vector<Real> all;
  for (const stride::Step& step : network.steps)
    all.insert(all.end(), step.coefficients.begin(), step.coefficients.end());
  return all;
}

template <class Real>
const void* coefficients_on(const Network& network, const cpu::Threads&) {
  return network.memo<std::vector<Real>>({}, [&] { return all_coefficients<Real>(network); }).data();
}

template <class Real>
const void* coefficients_on(const Network& network, const cuda::Queue& queue) {
  struct Uploaded {
    explicit Uploaded(const Network& network) { table.append(all_coefficients<Real>(network)); }
    cuda::DeviceTable table;
  };
  return network.memo<Uploaded>({sizeof(Real)}, [&] { return Uploaded(network); }).table.on(queue);
}

struct Run {
  const Network& network;
  const Placement& placement;
  int64_t members;
  ScalarType dtype;
  std::span<const Region> values;

  // `device` is the threads or the queue, whose namespace has the kernels.
  void on(const auto& device) const {
    using stride::Arithmetic;
    const bool is_wide = is_double(dtype);
    const Arithmetic arithmetic = is_complex(dtype) ? (is_wide ? Arithmetic::c128 : Arithmetic::c64)
                                                    : (is_wide ? Arithmetic::f64 : Arithmetic::f32);
    const char* unused_coefficients = nullptr;
    int64_t value = network.operands();
    for (const stride::Step& step : network.steps) {
      const Region &first = values[step.first], &second = values[step.second], &out = values[value];
      const int64_t count = placement.is_shared[value] ? 1 : members;
      stride::Coefficients coefficients;
      if (!step.coefficients.empty()) {
        if (!unused_coefficients) {
          unused_coefficients = static_cast<const char*>(is_wide ? coefficients_on<double>(network, device)
                                                                 : coefficients_on<float>(network, device));
        }
        coefficients = {.data = unused_coefficients,
                        .record_stride = 1,
                        .is_complex = step.action == Action::accumulate_complex};
        unused_coefficients += step.coefficients.size() * (is_wide ? sizeof(double) : sizeof(float));
      }
      const int64_t size = network.sizes[value++];
      if (size == 0) continue;
      Region written = out;  // Its readers see a shared value with a stride of 0.
      written.view.member_stride = size;
      if (step.action == Action::product) {
        multiply_blocks(*step.products, count, dtype, first, second, written, device);
        continue;
      }
      const stride::Call call = {*step.layout, count, first.view, written.view};
      if (step.action == Action::copy) {
        copy(call, stored_bytes(arithmetic), device);
      } else if (step.action == Action::add) {
        update(call, stride::Update{arithmetic, {1}, {1}, second.view.data}, device);
      } else {
        sum(call, arithmetic, coefficients, device);
      }
    }
  }
};

std::vector<Tensor> network(std::vector<Tensor> operands, Text text) {
  return run_network(*stride::load_network(text.view()), operands);
}

}  // namespace

std::vector<Tensor> run_network(const Network& network, const std::vector<Tensor>& operands,
                                std::vector<Tensor> results) {
  const int64_t members = check_operands(network, operands);
  const Place place(operands[0]);
  const ScalarType dtype = operands[0].scalar_type();
  std::vector<Storage> storages;
  std::vector<bool> is_shared;
  storages.reserve(operands.size());
  for (size_t index = 0; index < operands.size(); ++index) {
    storages.push_back(storage_of(operands[index], "an operand", network.is_dense[index]));
    is_shared.push_back(members > 1 && storages.back().view.member_stride == 0 && !network.is_dense[index]);
  }
  if (!results.empty() && results.size() != network.results.size())
    reject(kOperation, ": it gives ", network.results.size(), " results, not ", results.size(), ".");
  std::vector<int64_t> shape(sizes(operands[0]).begin(), sizes(operands[0]).end());
  for (size_t index = 0; index < network.results.size(); ++index) {
    shape.back() = network.sizes[network.results[index]];
    if (index == results.size()) {
      results.push_back(place.result(shape, dtype, kMemoryRemedy));
    } else if (results[index].scalar_type() != dtype || !std::ranges::equal(sizes(results[index]), shape)) {
      reject(kOperation, ": result ", index, " must be ", dtype_name(dtype), " of shape ", tuple_text(shape),
             ".");
    }
  }
  if (members == 0) return results;

  const auto placed = [&] { return Placement(network, members, is_shared); };
  std::optional<Placement> for_batch;
  const Placement& placement =
      members == 1 ? network.memo<Placement>({}, placed) : for_batch.emplace(placed());
  if (!place.is_cuda()) cpu::keep_freed_pages();
  const auto scratch = [&](int64_t length) {
    return length ? place.empty(std::span(&length, 1), dtype, kMemoryRemedy) : results.back();
  };
  const Tensor lower = scratch(placement.fence - placement.lent),
               upper = scratch(placement.end - placement.fence);
  const auto item_bytes = static_cast<int64_t>(upper.element_size());
  const auto region = [&](const Tensor& tensor, int64_t offset, int64_t value) -> Region {
    char* const data = static_cast<char*>(tensor.mutable_data_ptr());
    return {
        &tensor, offset, {data + offset * item_bytes, placement.is_shared[value] ? 0 : network.sizes[value]}};
  };
  std::vector<Region> values(network.sizes.size());
  for (size_t index = 0; index < operands.size(); ++index)
    values[index] = {&storages[index].tensor, 0, storages[index].view};
  for (size_t index = 0; index < results.size(); ++index)
    values[network.results[index]] = region(results[index], 0, network.results[index]);
  for (size_t value = 0; value < values.size(); ++value) {
    if (const int64_t address = placement.addresses[value]; address >= 0) {
      values[value] = address < placement.lent    ? region(results.back(), address, value)
                      : address < placement.fence ? region(lower, address - placement.lent, value)
                                                  : region(upper, address - placement.fence, value);
    }
  }
  const auto run = [&](const auto& device) { Run{network, placement, members, dtype, values}.on(device); };
  run_on(place, run, run);
  return results;
}

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def("network(Tensor[] operands, str network) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { library.impl("network", TENSOR0_BOX(&network)); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { library.impl("network", TENSOR0_BOX(&network)); }

}  // namespace tensor0::bindings
