#include "bindings/module.h"
#include "core/hardware.h"
#include "cpu/host.h"
#include "cuda/compatibility.h"
#include "cuda/device.h"

namespace tensor0::bindings {
namespace {

// Properties cross as a dict, so that their public form and its documentation stay in Python.
void for_each_property(auto& p, auto visit) {
  visit("name", p.name);
  visit("backend", p.backend);
  visit("plane_size_min", p.plane_size_min);
  visit("plane_size_max", p.plane_size_max);
  visit("plane_ops", p.plane_ops);
  visit("max_units_per_cube", p.max_units_per_cube);
  visit("max_cube_dim_x", p.max_cube_dim_x);
  visit("max_cube_dim_y", p.max_cube_dim_y);
  visit("workers", p.workers);
  visit("units_per_worker", p.units_per_worker);
  visit("max_shared_memory", p.max_shared_memory);
  visit("reserved_shared_memory", p.reserved_shared_memory);
  visit("load_bytes", p.load_bytes);
  visit("max_vector_values", p.max_vector_values);
  visit("transaction_bytes", p.transaction_bytes);
  visit("shared_f32_atomic_add", p.shared_f32_atomic_add);
  visit("bulk_tensor_copy", p.bulk_tensor_copy);
  visit("unit_async_copy", p.unit_async_copy);
  visit("barrier_ops", p.barrier_ops);
  visit("accumulator_as_a", p.accumulator_as_a);
}

Hardware from_dict(const py::dict& values) {
  HardwareProperties properties;
  for_each_property(properties, [&]<class T>(const char* name, T& field) {
    if (!values.contains(name)) return;
    try {
      field = values[name].cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(py::str("Hardware: {} cannot be {!r}; see HardwareProperties for its type.")
                               .format(name, values[name]));
    }
  });
  return Hardware(std::move(properties));
}

py::dict to_dict(const Hardware& hardware) {
  py::dict values;
  for_each_property(hardware.properties(),
                    [&](const char* name, const auto& field) { values[name] = field; });
  return values;
}

}  // namespace

void define_hardware(py::module_& module) {
  py::class_<Hardware>(module, "Hardware")
      .def(py::init(&from_dict))
      .def("properties", to_dict)
      .def("plane_dim", &Hardware::plane_dim)
      .def("plane_size", &Hardware::plane_size)
      .def("dispatch_plane_size", &Hardware::dispatch_plane_size)
      .def("full_cube_planes", &Hardware::full_cube_planes)
      .def("cube_dim_1d", &Hardware::cube_dim_1d)
      .def("strip_budget", &Hardware::strip_budget)
      .def("plane_count_per_cube", &Hardware::plane_count_per_cube)
      .def("workers", &Hardware::workers)
      .def("units_to_fill", &Hardware::units_to_fill)
      .def("cubes_to_fill", &Hardware::cubes_to_fill)
      .def("shared_memory_budget", &Hardware::shared_memory_budget)
      .def("load_values", &Hardware::load_values)
      .def("vector_ceiling", &Hardware::vector_ceiling)
      .def("transaction_bytes", &Hardware::transaction_bytes)
      .def("staggered_pitch", &Hardware::staggered_pitch)
      .def("shared_f32_atomic_add", &Hardware::shared_f32_atomic_add)
      .def("bulk_tensor_copy", &Hardware::bulk_tensor_copy)
      .def("unit_async_copy", &Hardware::unit_async_copy)
      .def("barrier_ops", &Hardware::barrier_ops)
      .def("accumulator_as_a", &Hardware::accumulator_as_a);
  module.attr("HOST_MEMORY_BYTES") = cpu::memory_bytes();
  module.def("cpu_hardware", cpu::hardware);
  module.def("driver_problem", cuda::driver_problem);
  module.def("unserved_card", cuda::unserved_card);
  module.def("nvrtc_target", [](int card, const std::vector<int>& known) {
    const auto target = cuda::nearest_target(card, known);
    return target ? std::optional(target->name()) : std::nullopt;
  });
#ifdef TENSOR0_WITH_CUDA
  module.attr("CUDA_RUNTIME") = cuda::runtime_release();
  module.def("cuda_hardware", cuda::hardware);
  module.def("require_cuda_kernels", cuda::require_kernels);
  module.def("limit_shared_memory", cuda::limit_shared_memory);
#endif
}

}  // namespace tensor0::bindings
