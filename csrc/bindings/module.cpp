#include "bindings/module.h"

#include "cpu/host.h"
#include "cpu/kernels.h"

PYBIND11_MODULE(_native, module) {
  using namespace tensor0;
#ifdef TENSOR0_WITH_CUDA
  module.attr("WITH_CUDA") = true;
#else
  module.attr("WITH_CUDA") = false;
#endif
  module.def("cpu_isa", [] { return cpu::kernels().isa; });
  module.def("available_cpu_isas", cpu::available_isas);
  bindings::define_hardware(module);
  bindings::define_layouts(module);
  bindings::define_networks(module);
  bindings::define_caches(module);
  bindings::define_symmetry(module);
  bindings::define_programs(module);
}
