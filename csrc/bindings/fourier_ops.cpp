// The operators that make noise with memory. docs/memory.md is their reference.
#include <bit>

#include "bindings/batch.h"
#include "bindings/boxed.h"
#include "cpu/fourier.h"
#include "cuda/fourier.h"

namespace tensor0::bindings {
namespace {

constexpr int64_t kShortest = int64_t{1} << kShortestLogLength, kLongest = int64_t{1} << kLongestLogLength;

void check_real(const char* operation, const Tensor& tensor, const char* name) {
  const ScalarType dtype = tensor.scalar_type();
  if (dtype != ScalarType::Float && dtype != ScalarType::Double)
    reject(operation, ": ", name, " must be torch.float32 or torch.float64, got ", dtype_name(dtype), ".");
}

// The kernels take rows whose entries are neighbours.
Tensor with_unit_step(const Place& place, const Tensor& tensor, const char* name) {
  if (!data_of(tensor, name) || sizes(tensor).back() == 1 || strides(tensor).back() == 1) return tensor;
  Tensor plain = place.empty(sizes(tensor), tensor.scalar_type(), kFewerPaths);
  return torch::stable::copy_(plain, tensor);
}

// Of a tensor that ends with (member, row, entry), as far as it has them. An axis of length 1 is shared.
Channel rows_of(const Tensor& tensor, const char* name, bool has_rows) {
  const auto stride = [&](int64_t from_end) {
    const int64_t axis = tensor.dim() - from_end;
    return axis >= 0 && sizes(tensor)[axis] > 1 ? strides(tensor)[axis] : 0;
  };
  return {data_of(tensor, name), stride(2 + has_rows), has_rows ? stride(2) : 0, 0, 1, 0};
}

void run(const Place& place, const FourierCall& call) {
  run_on(
      place, [&](const cpu::Threads& threads) { cpu::run_fourier(call, threads); },
      [&](const auto& queue) { cuda::run_fourier(call, queue); });
}

Tensor circulant_noise(Tensor key, Tensor amplitudes, int64_t m, int64_t first_path, int64_t n, int64_t site,
                       int64_t budget) {
  constexpr const char* kName = "circulant_noise";
  const Place place(key);
  place.require_here(amplitudes, kName, "amplitudes", "key");
  check_real(kName, amplitudes, "amplitudes");
  const int64_t count = amplitudes.dim() ? sizes(amplitudes).back() : 0;
  const int64_t length = count > kLongest ? 0 : 2 * (count - 1);
  if (length < kShortest || length > kLongest || !std::has_single_bit<uint64_t>(length)) {
    reject(kName, ": amplitudes has shape ", tuple_text(sizes(amplitudes)),
           ". Its last axis must be N/2 + 1, for a power of two N from ", kShortest, " to ", kLongest, ".");
  }
  if (n < 0 || n > length) reject(kName, ": n must be between 0 and N = ", length, ", got ", n, ".");
  if (site < 0 || site >= kMaxSlots)
    reject(kName, ": site must be between 0 and ", kMaxSlots - 1, ", got ", site, ".");
  check_path_range(kName, m, first_path);
  check_budget(kName, budget);
  Batch batch(kName);
  batch.join(amplitudes, {&count, 1}, "amplitudes");
  const Channel keys = batch.join_key(key);
  const int64_t members = batch.members(m), shape[] = {members, m, n};
  const Tensor out =
      place.result(std::span(shape).subspan(!batch.size()), amplitudes.scalar_type(), kFewerPaths);
  if (out.numel() == 0) return out;
  const Tensor weights = with_unit_step(place, amplitudes, "amplitudes");
  run(place, {false,
              out.scalar_type() == ScalarType::Double,
              members,
              budget,
              {keys,
               {},
               {out.mutable_data_ptr(), m * n, n, 0, 1, 0},
               rows_of(weights, "amplitudes", false),
               m,
               n,
               first_path,
               (first_path % 2 + m + 1) / 2,
               static_cast<unsigned>(site),
               std::countr_zero<uint64_t>(length)}});
  return out;
}

Channel reversed(Channel channel, int64_t n, size_t item_bytes) {
  channel.data = static_cast<char*>(channel.data) + (n - 1) * item_bytes;
  channel.step = -1;
  return channel;
}

Tensor convolve(Tensor x, Tensor weights, bool adjoint, int64_t budget) {
  constexpr const char* kName = "convolve";
  const Place place(x);
  place.require_here(x, kName, "x", "x");
  place.require_here(weights, kName, "weights", "x");
  check_real(kName, x, "x");
  check_budget(kName, budget);
  if (weights.scalar_type() != x.scalar_type()) {
    reject(kName, ": weights is ", dtype_name(weights.scalar_type()), ", but x is ",
           dtype_name(x.scalar_type()), ". Convert one of them.");
  }
  int64_t shape[3] = {};
  bool fits = x.dim() == 3 && weights.dim() == 3;
  for (int axis = 0; fits && axis < 3; ++axis) {
    const int64_t ours = sizes(x)[axis], theirs = sizes(weights)[axis];
    shape[axis] = ours == 1 ? theirs : ours;
    fits = ours == theirs || (axis < 2 && (ours == 1 || theirs == 1));
  }
  const auto [members, rows, n] = shape;
  if (!fits || n > kLongest) {
    reject(kName, ": x has shape ", tuple_text(sizes(x)), " and weights ", tuple_text(sizes(weights)),
           ". Both must be (members, rows, n), with the same n of at most ", kLongest,
           "; the other axes broadcast.");
  }
  const Tensor out = place.result(shape, x.scalar_type(), kFewerPaths);
  if (out.numel() == 0) return out;
  const Tensor input = with_unit_step(place, x, "x"), taps = with_unit_step(place, weights, "weights");
  FourierWork work = {{},
                      rows_of(input, "x", true),
                      {out.mutable_data_ptr(), rows * n, n, 0, 1, 0},
                      rows_of(taps, "weights", true),
                      rows,
                      n,
                      0,
                      rows,
                      0,
                      std::max<int>(std::bit_width<uint64_t>(n - 1), kShortestLogLength)};
  if (adjoint)
    work.input = reversed(work.input, n, x.element_size()),
    work.output = reversed(work.output, n, x.element_size());
  run(place, {true, x.scalar_type() == ScalarType::Double, members, budget, work});
  return out;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("circulant_noise", TENSOR0_BOX(&circulant_noise));
  library.impl("convolve", TENSOR0_BOX(&convolve));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def(
      "circulant_noise(Tensor key, Tensor amplitudes, SymInt m, SymInt first_path, SymInt n, int site, int "
      "budget) -> Tensor");
  library.def("convolve(Tensor x, Tensor weights, bool adjoint, int budget) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { implement(library); }

}  // namespace tensor0::bindings
