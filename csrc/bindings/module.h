// The parts of the Python module torch_tensor0._native. It does not link torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace tensor0::bindings {

namespace py = pybind11;

void define_hardware(py::module_& module);
void define_layouts(py::module_& module);
void define_networks(py::module_& module);
void define_caches(py::module_& module);
void define_symmetry(py::module_& module);
void define_programs(py::module_& module);

}  // namespace tensor0::bindings
