// The operator _factorise. `packed` holds row-major blocks back to back, and `shapes` their rows and columns.
// It gives the packed left factors, values and right factors. Those that `method` does not make are empty.
#include <algorithm>

#include "bindings/boxed.h"
#include "bindings/solver_ops.h"
#include "bindings/stride_arguments.h"
#include "core/error.h"
#include "core/integer.h"
#include "core/token_reader.h"
#include "cpu/factorise.h"
#include "cuda/factorise.h"

namespace tensor0::bindings {
namespace {

using factorise::Block;
using factorise::Kind;
using factorise::Task;

constexpr const char* kOperation = "factorise";
constexpr const char* kMemoryRemedy = "Use smaller spaces or a smaller batch.";
// Blocks times members. Each is a thread block on a GPU, and has a task of 72 bytes.
constexpr int64_t kMostTasks = int64_t{1} << 27;

struct Method {
  std::string_view name;
  Kind kind;
  bool has_left, has_values, has_right;
};

const Method& method_called(std::string_view name) {
  static constexpr Method kMethods[] = {{"svd", Kind::svd, true, true, true},
                                        {"svd_values", Kind::svd, false, true, false},
                                        {"eigh", Kind::eigh, true, true, false},
                                        {"eigh_values", Kind::eigh, false, true, false},
                                        {"qr", Kind::qr, true, false, true}};
  const auto found = std::ranges::find(kMethods, name, &Method::name);
  if (found == std::end(kMethods)) {
    reject(kOperation, ": method must be svd, svd_values, eigh, eigh_values or qr, got '",
           TokenReader::printable(name), "'.");
  }
  return *found;
}

// The blocks of `shapes`, which fill `length` entries. `sizes` becomes the lengths of the arrays.
std::vector<Block> blocks_of(std::span<const int64_t> shapes, int64_t length, const Method& method,
                             factorise::Sizes& sizes) {
  if (shapes.size() % 2)
    reject(kOperation, ": shapes has ", shapes.size(), " numbers. Give two for each block.");
  std::vector<Block> blocks;
  for (size_t place = 0; place < shapes.size(); place += 2) {
    const int64_t rows = shapes[place], columns = shapes[place + 1], rank = std::min(rows, columns);
    if (rank < 1 || (method.kind == Kind::eigh && rows != columns)) {
      reject(kOperation, ": block ", place / 2, " is ", rows, " by ", columns,
             ". Sides must be positive, and equal for eigh.");
    }
    if (saturating_product(rows, columns) > length - sizes.matrix)
      reject(kOperation, ": packed has ", length, " entries, which end within block ", place / 2,
             ". Check shapes.");
    blocks.push_back({rows, columns, rank, sizes.matrix, sizes.left, sizes.values, sizes.right});
    sizes.matrix += rows * columns;
    sizes.left += method.has_left ? rows * rank : 0;
    sizes.values += method.has_values ? rank : 0;
    sizes.right += method.has_right ? rank * columns : 0;
  }
  if (sizes.matrix != length)
    reject(kOperation, ": packed has ", length, " entries, but the blocks have ", sizes.matrix,
           ". Check shapes.");
  return blocks;
}

std::vector<Task> largest_first(std::vector<Block> blocks, int64_t members) {
  std::ranges::stable_sort(blocks, std::greater(), factorise::work_of);
  std::vector<Task> tasks;
  tasks.reserve(blocks.size() * members);
  for (const Block& block : blocks) {
    for (int64_t member = 0; member < members; ++member) tasks.push_back({block, member, std::ssize(tasks)});
  }
  return tasks;
}

std::tuple<Tensor, Tensor, Tensor> factorise_blocks(Tensor packed, std::vector<int64_t> shapes, Text name) {
  const Method& method = method_called(name.view());
  const Place place(packed);
  const ScalarType dtype = packed.scalar_type();
  const ScalarType real = is_double(dtype) ? ScalarType::Double : ScalarType::Float;
  if (packed.dim() == 0 ||
      !(dtype == real || dtype == ScalarType::ComplexFloat || dtype == ScalarType::ComplexDouble)) {
    reject(kOperation, ": packed is ", dtype_name(dtype), " of shape ", tuple_text(sizes(packed)),
           ". Give (*batch, size) in float32, float64, complex64 or complex128.");
  }
  factorise::Sizes lengths;
  const std::vector<Block> blocks = blocks_of(shapes, sizes(packed).back(), method, lengths);
  const int64_t members = blocks.empty() ? 0 : packed.numel() / lengths.matrix;
  if (members * std::ssize(blocks) > kMostTasks) {
    reject(kOperation, ": ", members, " members of ", blocks.size(), " blocks are over the limit of ",
           kMostTasks, " matrices. Use a smaller batch.");
  }
  const auto array = [&](int64_t length, ScalarType type) {
    std::vector<int64_t> shape(sizes(packed).begin(), sizes(packed).end());
    shape.back() = length;
    return place.empty(shape, type, kMemoryRemedy);
  };
  const Tensor left = array(lengths.left, dtype), values = array(lengths.values, real),
               right = array(lengths.right, dtype);
  if (members == 0) return {left, values, right};

  const Storage source = storage_of(packed, "packed");
  const std::vector<Task> tasks = largest_first(blocks, members);
  const Tensor scaled = array(lengths.matrix, dtype);
  const Tensor units =
      place.empty(std::array<int64_t, 1>{std::ssize(tasks)}, ScalarType::Double, kMemoryRemedy);
  const factorise::Call call = {.kind = method.kind,
                                .is_double = is_double(dtype),
                                .is_complex = is_complex(dtype),
                                .sizes = lengths,
                                .source = source.view.data,
                                .source_stride = source.view.member_stride,
                                .scaled = scaled.mutable_data_ptr(),
                                .units = static_cast<double*>(units.mutable_data_ptr()),
                                .left = left.mutable_data_ptr(),
                                .values = values.mutable_data_ptr(),
                                .right = right.mutable_data_ptr()};
  const auto solve_large = [&](const Task& task) { solve_with_torch(place, call, task); };
  run_on(
      place,
      [&](const cpu::Threads&) { cpu::factorise_blocks(call, tasks, threads_for_lapack(), solve_large); },
      [&](const auto& queue) {
        const auto adopt = [&](void* stream) {
          adopt_stream(place, stream);
          load_gpu_solvers(place);
        };
        cuda::factorise_blocks(call, tasks, queue, adopt, solve_large);
      });
  return {left, values, right};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def("_factorise(Tensor packed, int[] shapes, str method) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) {
  library.impl("_factorise", TENSOR0_BOX(&factorise_blocks));
}
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) {
  library.impl("_factorise", TENSOR0_BOX(&factorise_blocks));
}

}  // namespace tensor0::bindings
