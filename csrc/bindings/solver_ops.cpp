#include "bindings/solver_ops.h"

#include <dlfcn.h>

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

// The `kResults` tensors that the operator `name`, or "name.overload", gives. All its arguments must be
// there, defaults too.
template <size_t kResults, class... Arguments>
std::array<Tensor, kResults> aten(std::string_view name, const Arguments&... arguments) {
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string base(name.substr(0, dot)), overload(name.substr(std::min(dot + 1, name.size())));
  std::array<StableIValue, std::max(kResults, sizeof...(arguments))> stack = {
      torch::stable::detail::from(arguments)...};
  if (torch_call_dispatcher(base.c_str(), overload.c_str(), stack.data(), TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS)
    throw TorchFailed{};
  return [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
    return std::array{torch::stable::detail::to<Tensor>(stack[kPlaces])...};
  }(std::make_index_sequence<kResults>());
}

Tensor transposed(const Tensor& matrix) { return torch::stable::transpose(matrix, 0, 1); }

Tensor part(Tensor tensor, int64_t axis, int64_t start, int64_t length) {
  return torch::stable::narrow(tensor, axis, start, length);
}

Tensor reversed(const Tensor& tensor, int64_t axis) {
  return aten<1>("aten::flip", tensor, std::vector{axis})[0];
}

// Of the lower triangle. The vectors are missing if they were not wanted. Both may be wider than `lower`.
struct Eigh {
  Tensor values;
  std::optional<Tensor> vectors;
};

Eigh eigh_of(const Tensor& lower, bool has_vectors) {
  const bool is_rough =
      lower.is_cuda() && lower.scalar_type() == ScalarType::Float && lower.size(0) <= kLargestRoughEigh;
  const Tensor matrix = is_rough ? torch::stable::to(lower, ScalarType::Double) : lower;
  // cuSOLVER may leave values that are equal to rounding out of order.
  const auto sorted = [](const Tensor& values) { return aten<2>("aten::sort", values, int64_t{0}, false); };
  if (!has_vectors) return {sorted(aten<1>("aten::linalg_eigvalsh", matrix, std::string("L"))[0])[0], {}};
  const auto [found, vectors] = aten<2>("aten::linalg_eigh", matrix, std::string("L"));
  const auto [values, order] = sorted(found);
  return {values, aten<1>("aten::index_select", vectors, int64_t{1}, order)[0]};
}

// The unitary whose columns are those of a square `matrix`, each made orthonormal to those before it.
Tensor orthonormalised(const Tensor& matrix) {
  const auto [q, r] = aten<2>("aten::linalg_qr", matrix, std::string("reduced"));
  const Tensor pivots = aten<1>("aten::diagonal", r, int64_t{0}, int64_t{0}, int64_t{1})[0];
  const Tensor ones = torch::stable::fill_(torch::stable::empty_like(pivots), 1);
  const Tensor phases = aten<1>("aten::where.self", aten<1>("aten::logical_not", pivots)[0], ones,
                                aten<1>("aten::sgn", pivots)[0])[0];
  return aten<1>("aten::mul.Tensor", q, phases)[0];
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

// [[0, A'], [A, 0]] has the eigenvalues +s and -s, with the vectors (v, u) and (v, -u). Those of a value near
// 0 mix, by rounding over that value. Making each half orthonormal, from the largest value down, mends that
// and moves A only by rounding. Of cuSOLVER's own SVDs, Jacobi's loses three digits of orthogonality and is
// slow on a tail of noise, and the polar one perturbs a matrix that lacks full rank.
Svd svd_by_eigh(const Tensor& matrix, bool has_vectors) {
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  if (rows < columns) {
    const Svd tall = svd_by_eigh(transposed(matrix), has_vectors);
    return has_vectors ? Svd{transposed(*tall.vh), tall.values, transposed(*tall.u)} : tall;
  }
  if (rows > columns) {
    const auto [q, taus] = aten<2>("aten::geqrf", matrix);
    Svd square = svd_by_eigh(aten<1>("aten::triu", part(q, 0, 0, columns), int64_t{0})[0], has_vectors);
    if (!has_vectors) return square;
    // Q is applied as reflections, since a product would follow torch's setting for TF32.
    const Tensor padded =
        torch::stable::pad(torch::stable::to(*square.u, q.scalar_type()), {0, 0, 0, rows - columns});
    square.u = aten<1>("aten::ormqr", q, taus, padded, true, false)[0];
    return square;
  }
  const Eigh doubled = eigh_of(torch::stable::pad(matrix, {0, rows, rows, 0}), has_vectors);
  const Tensor values = aten<1>("aten::relu", reversed(part(doubled.values, 0, rows, rows), 0))[0];
  if (!has_vectors) return {{}, values, {}};
  const Tensor vectors = reversed(part(*doubled.vectors, 1, rows, rows), 1);
  const Tensor v = orthonormalised(part(vectors, 0, 0, rows));
  return {orthonormalised(part(vectors, 0, rows, rows)), values, transposed(aten<1>("aten::conj", v)[0])};
}

Svd svd_of(const Tensor& matrix, bool has_vectors) {
  if (matrix.is_cuda()) return svd_by_eigh(matrix, has_vectors);
  try {
    return plain_svd(matrix, has_vectors);
  } catch (const TorchFailed&) {
    return svd_by_eigh(matrix, has_vectors);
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
    const Eigh eigh = eigh_of(matrix, has_vectors);
    store(arrays.values, {rank}, real, eigh.values);
    if (has_vectors) store(arrays.left, {rank, rank}, dtype, *eigh.vectors);
  }
}

}  // namespace

cpu::Threads threads_for_lapack() {
  // Null for a torch without MKL. It gives the count that held before.
  static const auto set_mkl_threads =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  if (!set_mkl_threads) return torch_threads();
  const auto run = [](int64_t workers, const std::function<void(int64_t)>& work) {
    torch_threads().run(workers, [&](int64_t worker) {
      torch::stable::get_num_threads();  // A thread's first call of this would undo the next line.
      const int earlier = set_mkl_threads(1);
      work(worker);
      set_mkl_threads(earlier);
    });
  };
  return {torch_threads().count, run};
}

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
