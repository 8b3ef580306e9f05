// Decodes programs, renders them for CUDA, and runs them on the CPU with buffers of exactly their size.
#include <cmath>

#include "cpu/paths.h"
#include "cuda/path_source.h"
#include "harness.h"

namespace tensor0::fuzz {
namespace {

constexpr int64_t kMostRows = 2048, kMostWork = 1 << 16;
// No program is likely to compute this, and it is exact in float32.
constexpr double kUnwritten = -0x1.5A5A5Ap77;

template <class T>
struct Run {
  std::vector<std::vector<T>> fields;
  std::vector<std::vector<double>> parameters;
  std::vector<T> first_paths;  // What was stored for path 0.

  Run(const Program& program, int64_t paths, int64_t steps, std::optional<std::span<const int64_t>> at,
      std::optional<int64_t> replicates) {
    uint64_t key[] = {7, 0};
    PathCall call{&program, sizeof(T) == 8,       1,  paths, 0,         steps, at,
                  1 << 20,  {key, 0, 0, 1, 0, 0}, {}, {},    replicates};
    for (const Port& port : program.inputs)
      call.inputs.push_back(channel(port, call, [](int64_t i) { return 0.25 + i % 7 * 0.125; }));
    const size_t first_field = fields.size(), first_parameter = parameters.size();
    for (const Port& port : program.outputs)
      call.outputs.push_back(channel(port, call, [](int64_t) { return kUnwritten; }));
    cpu::run_paths(call, serial_threads());

    const auto is_written = [](const auto& values) { return std::ranges::count(values, kUnwritten) == 0; };
    require(std::all_of(fields.begin() + first_field, fields.end(), is_written) &&
                std::all_of(parameters.begin() + first_parameter, parameters.end(), is_written),
            "every output is written");
    for (size_t port = 0; port < program.outputs.size(); ++port) {
      if (!program.outputs[port].per_path()) continue;
      const T* const row = static_cast<T*>(call.outputs[port].data);
      first_paths.insert(first_paths.end(), row, row + call.outputs[port].path / call.path_stride());
    }
  }

  Channel channel(const Port& port, const PathCall& call, auto value_at) {
    std::vector<int64_t> strides = port_shape(port, call);
    int64_t count = 1;
    for (auto stride = strides.rbegin(); stride != strides.rend(); ++stride)
      count *= std::exchange(*stride, count);
    const auto filled = [&](auto& buffers) -> void* {
      auto& values = buffers.emplace_back(count);
      for (int64_t i = 0; i < count; ++i) values[i] = value_at(i);
      return values.data();
    };
    const bool is_parameter = port.kind == Kind::param;
    return port_channel(port, is_parameter ? filled(parameters) : filled(fields), strides, false,
                        is_parameter || sizeof(T) == 8, call.replicates);
  }
};

template <class T>
void check_runs(const Program& program, int64_t steps, std::optional<std::span<const int64_t>> at) {
  const Run<T> alone(program, 1, steps, at, std::nullopt), among_others(program, 37, steps, at, 3);
  require(std::ranges::equal(alone.first_paths, among_others.first_paths,
                             [](T a, T b) { return a == b || (std::isnan(a) && std::isnan(b)); }),
          "a path does not depend on the others");
}

void check_program(const Program& program) {
  const size_t choice = std::hash<std::string>()(program.text);
  cuda::render_paths(program, choice & 1, cuda::Rows(choice % 3), some_gpu());
  int64_t rows = program.states;
  for (const auto& ports : {program.inputs, program.outputs}) {
    for (const Port& port : ports) rows += port.rows();
  }
  int64_t work = 0;
  for (const Instruction& in : program.instructions)
    work += int64_t{in.size} * (in.op == Op::product ? in.slot : 1);
  if (rows > kMostRows || work > kMostWork) return;
  constexpr int64_t kSteps[] = {0, 1, 5, 18};
  const int64_t steps = kSteps[choice >> 2 & 3], points[] = {steps / 2, steps};
  const auto at = choice & 16 ? std::optional(std::span(points).last(steps ? 2 : 1)) : std::nullopt;
  choice & 1 ? check_runs<double>(program, steps, at) : check_runs<float>(program, steps, at);
}

}  // namespace
}  // namespace tensor0::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::shared_ptr<const tensor0::Program> program;
  if (tensor0::fuzz::accepts([&] { program = tensor0::load_program({data, size}); }))
    tensor0::fuzz::check_program(*program);
  return 0;
}
