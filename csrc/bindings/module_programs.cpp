// Programs as Python sees them: parsed, rendered and compiled. None of it needs a GPU.
#include "bindings/module.h"
#include "core/fourier_call.h"
#include "core/path_call.h"
#include "core/philox.h"
#include "cuda/fourier_plan.h"
#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"
#include "cuda/path_source.h"

namespace tensor0::bindings {
namespace {

py::list port_list(const std::vector<Port>& ports) {
  py::list list;
  for (const Port& port : ports)
    list.append(py::make_tuple(kKindNames[static_cast<int>(port.kind)], port.name, port.width));
  return list;
}

py::tuple parse_program(std::string_view text) {
  const auto program = read_program(text);
  py::list instructions;
  for (int index = 0; index < kSectionCount; ++index) {
    const auto section = static_cast<Section>(index);
    for (int32_t number = program->begin(section); number < program->end(section); ++number) {
      const Instruction& in = program->instructions[number];
      const std::vector operands(in.operands.begin(), in.operands.begin() + info(in.op).operands);
      py::list fields;
      if (in.op == Op::constant) fields.append(in.value);
      for (int32_t e = 0; in.op == Op::constants && e < in.size; ++e)
        fields.append(program->numbers[in.offset + e]);
      if (info(in.op).fields > 0) fields.append(in.slot);
      if (info(in.op).fields > 1) fields.append(in.row);
      instructions.append(
          py::make_tuple(kSectionNames[index], info(in.op).name, operands, py::tuple(fields), in.size));
    }
  }
  return py::make_tuple(port_list(program->inputs), port_list(program->outputs), instructions,
                        program->origin);
}

}  // namespace

void define_programs(py::module_& module) {
  module.attr("PROGRAM_VERSION") = kProgramVersion;
  module.attr("MAX_INSTRUCTIONS") = kMaxInstructions;
  module.attr("MAX_GRID_POINTS") = kMaxGridPoints;
  module.attr("MAX_PATH_INDEX") = kMaxPathIndex;
  module.attr("MAX_PORTS") = kMaxPorts;
  module.attr("MAX_TURNS") = kMaxTurns;
  module.attr("SHORTEST_TRANSFORM") = 1 << kShortestLogLength;
  module.attr("LONGEST_TRANSFORM") = 1 << kLongestLogLength;
  py::list opcodes;
  for (const OpInfo& op : kOps) opcodes.append(op.name);
  module.attr("OPCODES") = py::tuple(opcodes);

  module.def("parse_program", parse_program);
  module.def("philox", [](std::array<uint32_t, 4> counter, std::array<uint32_t, 2> key) {
    return std::to_array(
        philox<ScalarWords>({{counter[0], counter[1], counter[2], counter[3]}}, {key[0], key[1]}).at);
  });
  module.def(
      "cuda_source", [](std::string_view text, bool double_precision, int rows, const Hardware& hardware) {
        return cuda::render_paths(*load_program(text), double_precision, cuda::Rows(rows), hardware).text;
      });
  module.def("fourier_sources",
             [](int log_length, bool double_precision, int source, int sink, const Hardware& hardware) {
               py::list texts;
               for (const auto& kernel :
                    cuda::plan_fourier(std::clamp(log_length, kShortestLogLength, kLongestLogLength),
                                       double_precision, FourierSource(source), FourierSink(sink), hardware))
                 texts.append(kernel.source_text(hardware));
               return texts;
             });
  module.def("compile_cuda", [](const std::string& source, int architecture) {
    const cuda::CompiledKernel kernel = [&] {
      const py::gil_scoped_release unlocked;
      return cuda::compile_cached(source, architecture);
    }();
    return py::make_tuple(py::bytes(kernel.code), kernel.from_disk);
  });
  module.def("set_nvrtc_search", cuda::set_nvrtc_search);
  module.def("nvrtc_version", cuda::nvrtc_version);
  module.def("limit_nvrtc_targets", cuda::limit_nvrtc_targets);
  module.def("kernel_cache_folder", cuda::cache_folder);
}

}  // namespace tensor0::bindings
