#include "bindings/solver_ops.h"

#include <array>
#include <mutex>

#include "core/error.h"
#include "core/factorise/stages.h"

namespace tensor0::bindings {
namespace {

using factorise::Kind;

// In float32 and up to this side, torch's eigh on a GPU stops at errors of a thousand roundings.
constexpr int64_t kLargestRoughEigh = 512;

// The stable ABI tells us only that an operator failed, and not why.
struct TorchFailed {};

// The `kResults` tensors that the operator `name` gives. All its arguments must be there, defaults too.
template <size_t kResults, class... Arguments>
std::array<Tensor, kResults> aten(const char* name, const Arguments&... arguments) {
  std::array<StableIValue, std::max(kResults, sizeof...(arguments))> stack = {
      torch::stable::detail::from(arguments)...};
  if (torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS)
    throw TorchFailed{};
  return [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
    return std::array{torch::stable::detail::to<Tensor>(stack[kPlaces])...};
  }(std::make_index_sequence<kResults>());
}

Tensor transposed(const Tensor& matrix) { return torch::stable::transpose(matrix, 0, 1); }

// The square R of what geqrf gave for a tall matrix.
Tensor triangle_of(Tensor reflections) {
  return aten<1>("aten::triu", torch::stable::narrow(reflections, 0, 0, reflections.size(1)), int64_t{0})[0];
}

// U and Vh are missing if only the values were wanted.
struct Svd {
  std::optional<Tensor> u;
  Tensor values;
  std::optional<Tensor> vh;
};

Svd plain_svd(const Tensor& matrix, bool has_vectors) {
  if (!has_vectors) return {{}, aten<1>("aten::linalg_svdvals", matrix, std::nullopt)[0], {}};
  const auto [u, values, vh] = aten<3>("aten::linalg_svd", matrix, false, std::nullopt);
  return {u, values, vh};
}

// With matrix = Q R and transpose(R) = P T, the transpose of T has the same values and is nearer to diagonal.
// That saves cuSOLVER's Jacobi method most of its sweeps, and sets LAPACK another and easier problem.
// Q and P are applied as reflections, since a product would follow torch's setting for TF32.
Svd svd_after_two_qrs(const Tensor& matrix, bool has_vectors) {
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  if (rows < columns) {
    const Svd tall = svd_after_two_qrs(transposed(matrix), has_vectors);
    return has_vectors ? Svd{transposed(*tall.vh), tall.values, transposed(*tall.u)} : tall;
  }
  const auto [q, q_taus] = aten<2>("aten::geqrf", matrix);
  const auto [p, p_taus] = aten<2>("aten::geqrf", transposed(triangle_of(q)));
  const Svd inner = plain_svd(transposed(triangle_of(p)), has_vectors);
  if (!has_vectors) return inner;
  const Tensor padded = torch::stable::pad(*inner.u, {0, 0, 0, rows - columns});
  return {aten<1>("aten::ormqr", q, q_taus, padded, true, false)[0], inner.values,
          transposed(aten<1>("aten::ormqr", p, p_taus, transposed(*inner.vh), true, false)[0])};
}

Svd svd_of(const Tensor& matrix, bool has_vectors) {
  if (matrix.is_cuda()) return svd_after_two_qrs(matrix, has_vectors);
  try {
    return plain_svd(matrix, has_vectors);
  } catch (const TorchFailed&) {
    return svd_after_two_qrs(matrix, has_vectors);
  }
}

template <class Stored>
void solve(const Place& place, const factorise::Call& call, const factorise::Task& task) {
  const factorise::Arrays<Stored> arrays(call, task);
  const int64_t rows = task.block.rows, columns = task.block.columns, rank = task.block.rank;
  const ScalarType real = call.is_double ? ScalarType::Double : ScalarType::Float;
  const ScalarType complex = call.is_double ? ScalarType::ComplexDouble : ScalarType::ComplexFloat;
  const ScalarType dtype = call.is_complex ? complex : real;
  const auto store = [&](void* data, const std::vector<int64_t>& shape, ScalarType type,
                         const Tensor& factor) {
    Tensor target = place.borrowed(data, shape, type);
    torch::stable::copy_(target, factor);
  };
  const Tensor matrix = place.borrowed(arrays.scaled, std::array{rows, columns}, dtype);
  const bool has_vectors = arrays.left != nullptr;
  if (call.kind == Kind::qr) {
    const auto [q, r] = aten<2>("aten::linalg_qr", matrix, std::string("reduced"));
    store(arrays.left, {rows, rank}, dtype, q);
    store(arrays.right, {rank, columns}, dtype, r);
  } else if (call.kind == Kind::svd) {
    const Svd svd = svd_of(matrix, has_vectors);
    store(arrays.values, {rank}, real, svd.values);
    if (has_vectors) store(arrays.left, {rows, rank}, dtype, *svd.u);
    if (has_vectors) store(arrays.right, {rank, columns}, dtype, *svd.vh);
  } else {
    const bool is_rough = place.is_cuda() && dtype == ScalarType::Float && rank <= kLargestRoughEigh;
    const Tensor lower = is_rough ? torch::stable::to(matrix, ScalarType::Double) : matrix;
    if (has_vectors) {
      const auto [values, vectors] = aten<2>("aten::linalg_eigh", lower, std::string("L"));
      store(arrays.values, {rank}, real, values);
      store(arrays.left, {rank, rank}, dtype, vectors);
    } else {
      store(arrays.values, {rank}, real, aten<1>("aten::linalg_eigvalsh", lower, std::string("L"))[0]);
    }
  }
}

}  // namespace

void load_gpu_solvers(const Place& place) {
  static std::once_flag is_loaded;
  std::call_once(is_loaded, [&] {
    Tensor matrix = place.empty(std::array<int64_t, 2>{1, 1}, ScalarType::Float, "Free some memory.");
    try {
      aten<2>("aten::geqrf", torch::stable::zero_(matrix));
    } catch (const TorchFailed&) {
      fail("unavailable", "torch could not load cuSOLVER. Check that torch.linalg.qr runs on ", place.name(),
           ".");
    }
  });
}

void solve_with_torch(const Place& place, const factorise::Call& call, const factorise::Task& task) {
  try {
    factorise::with_stored_type(call, [&]<class Stored>() { solve<Stored>(place, call, task); });
  } catch (const TorchFailed&) {
    throw std::runtime_error(concat("torch could not factorise a block of ", task.block.rows, " by ",
                                    task.block.columns, " on ", place.name(),
                                    ". Its solver ran out of memory or did not converge. Try smaller spaces, "
                                    "a smaller batch or float64."));
  }
}

}  // namespace tensor0::bindings
