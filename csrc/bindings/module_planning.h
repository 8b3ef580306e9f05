#pragma once

#include "bindings/module.h"

namespace tensor0::bindings {

void define_caches(py::module_& module);
void define_symmetry(py::module_& module);

}  // namespace tensor0::bindings
