// The store that bounds all native plans, and the weighing of those that Python holds.
#include "bindings/module.h"
#include "core/text_cache.h"

namespace tensor0::bindings {
namespace {

constexpr int kMaxDepth = 200;

py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// About how much memory `value` keeps alive, including what it shares with others. An object with `nbytes`,
// or with a `__sizeof__` of its own, is taken at its word. Any other counts as its items or its attributes.
size_t bytes_of(py::handle value, int depth) {
  static const py::handle size_of = interned("__sizeof__"), nbytes = interned("nbytes");
  static const py::handle plain_size_of =
      py::getattr(reinterpret_cast<PyObject*>(&PyBaseObject_Type), size_of).release();
  PyObject* const object = value.ptr();
  if (PyLong_Check(object) || PyFloat_Check(object) || value.is_none()) return 32;
  if (PyUnicode_Check(object) || PyBytes_Check(object)) return 56 + py::len(value);
  if (PyCallable_Check(object) || depth == kMaxDepth) return 8;
  if (PyTuple_Check(object)) {
    size_t total = 56;
    for (const py::handle item : py::reinterpret_borrow<py::tuple>(value)) total += bytes_of(item, depth + 1);
    return total;
  }
  // These two are copied, since another thread may change them while a `__sizeof__` runs.
  if (PyList_Check(object)) return bytes_of(py::tuple(py::reinterpret_borrow<py::object>(value)), depth + 1);
  if (PyDict_Check(object)) return 64 + bytes_of(py::list(value.attr("items")()), depth + 1);
  const py::handle kind = py::type::handle_of(value);
  if (py::hasattr(kind, nbytes)) return 128 + py::getattr(value, nbytes).cast<size_t>();
  if (const py::object own = py::getattr(kind, size_of); !own.is(plain_size_of))
    return own(value).cast<size_t>();
  return 128 + bytes_of(py::getattr(value, "__dict__", py::none()), depth + 1);
}

}  // namespace

void define_caches(py::module_& module) {
  module.def("bytes_of", [](py::handle value) { return bytes_of(value, 0); });
  module.def("plan_limit", [] { return plan_store().limit(); });
  module.def("set_plan_limit", [](size_t limit) { plan_store().set_limit(limit); });
  module.def("clear_plans", [] { plan_store().clear(); });
  module.def("plan_usage", [] {
    py::list all;
    for (const CacheUsage& usage : plan_store().usage())
      all.append(py::make_tuple(usage.name, usage.hits, usage.misses, usage.bytes));
    return all;
  });
}

}  // namespace tensor0::bindings
