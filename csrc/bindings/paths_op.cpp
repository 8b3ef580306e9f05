// The operator tensor0::paths: checks tensors against a program's ports and hands it to an executor.
#include "bindings/batch.h"
#include "bindings/boxed.h"
#include "cpu/paths.h"
#include "cuda/paths.h"

namespace tensor0::bindings {
namespace {

Channel input_channel(const Tensor& tensor, const Port& port, const PathCall& call, ScalarType dtype,
                      Batch& batch) {
  const ScalarType actual = tensor.scalar_type();
  const bool is_real = actual == ScalarType::Float || actual == ScalarType::Double;
  if (port.kind == Kind::param ? !is_real : actual != dtype) {
    reject("paths: ", port.name, " must be ",
           port.kind == Kind::param ? "torch.float32 or torch.float64" : dtype_name(dtype), ", got ",
           dtype_name(actual), ".");
  }
  const bool batched = batch.join(tensor, port_shape(port, call), port.name);
  return port_channel(port, data_of(tensor, port.name.c_str()), strides(tensor), batched,
                      actual == ScalarType::Double, call.replicates);
}

std::vector<Tensor> paths(Text text, Tensor key, std::vector<Tensor> inputs, int64_t m, int64_t first_path,
                          int64_t n, std::optional<std::vector<int64_t>> at, ScalarType dtype, int64_t budget,
                          std::optional<int64_t> replicates) {
  const auto program = load_program(text.view());
  if (dtype != ScalarType::Float && dtype != ScalarType::Double) {
    reject("paths: dtype must be torch.float32 or torch.float64, got ", dtype_name(dtype), ".");
  }
  if (n < 1 || n > kMaxGridPoints)
    reject("paths: n must be between 1 and ", kMaxGridPoints, ", got ", n, ".");
  if (inputs.size() != program->inputs.size()) {
    reject("paths: the program takes ", program->inputs.size(), " inputs, got ", inputs.size(), ".");
  }
  PathCall call{program.get(), dtype == ScalarType::Double, 1, m, first_path, n - 1, at, budget, {}, {}, {}};
  call.replicates = replicates;
  check_path_extents(call);

  const Place place(key);
  Batch batch("paths");
  for (size_t i = 0; i < inputs.size(); ++i) {
    place.require_here(inputs[i], "paths", program->inputs[i].name, "key");
    call.inputs.push_back(input_channel(inputs[i], program->inputs[i], call, dtype, batch));
  }
  call.key = batch.join_key(key);
  call.members = batch.members(std::max(m, replicates.value_or(0)));

  std::vector<Tensor> outputs;
  for (const Port& port : program->outputs) {
    std::vector<int64_t> shape = port_shape(port, call);
    if (batch.size()) shape.insert(shape.begin(), call.members);
    const ScalarType stored = port.kind == Kind::param ? ScalarType::Double : dtype;
    Tensor& output = outputs.emplace_back(place.result(shape, stored, kFewerPaths));
    const bool has_unreached_steps =
        (port.kind == Kind::curve || port.kind == Kind::stream) && call.steps_taken() < call.steps;
    if (m == 0 || has_unreached_steps) torch::stable::zero_(output);
    call.outputs.push_back(port_channel(port, output.mutable_data_ptr(), strides(output),
                                        batch.size().has_value(), stored == ScalarType::Double, replicates));
  }
  if (m > 0 && call.members > 0) {
    run_on(
        place, [&](const cpu::Threads& threads) { cpu::run_paths(call, threads); },
        [&](const auto& queue) { cuda::run_paths(call, queue); });
  }
  return outputs;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tensor0, library) {
  library.def(
      "paths(str program, Tensor key, Tensor[] inputs, SymInt m, SymInt first_path, SymInt n, int[]? at, "
      "ScalarType dtype, int budget, int? replicates=None) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(tensor0, CPU, library) { library.impl("paths", TENSOR0_BOX(&paths)); }
STABLE_TORCH_LIBRARY_IMPL(tensor0, CUDA, library) { library.impl("paths", TENSOR0_BOX(&paths)); }

}  // namespace tensor0::bindings
