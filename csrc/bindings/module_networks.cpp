// Network preparation and inspection.
#include <pybind11/numpy.h>

#include "bindings/module.h"
#include "core/stride/network.h"

namespace tensor0::bindings {
namespace {

using namespace stride;
using Numbers = py::array_t<double, py::array::c_style | py::array::forcecast>;
// The action, the two values, the text of the layout or the products, and the coefficients.
using StepFields = std::tuple<std::string_view, int64_t, int64_t, std::string_view, std::optional<Numbers>>;

Step from_fields(const StepFields& fields) {
  const auto& [name, first, second, text, coefficients] = fields;
  Step step = {action_named(name), first, second};
  if (step.action == Action::product) {
    step.products = load_products(text);
  } else if (step.action != Action::add) {
    step.layout = load_layout(text);
  }
  if (coefficients)
    step.coefficients.assign(coefficients->data(), coefficients->data() + coefficients->size());
  return step;
}

}  // namespace

void define_networks(py::module_& module) {
  py::class_<NetworkAlias>(module, "NetworkAlias")
      .def(py::init(
          [](std::vector<int64_t> sizes, const std::vector<StepFields>& given, std::vector<int64_t> results) {
            std::vector<Step> steps;
            for (const StepFields& fields : given) steps.push_back(from_fields(fields));
            return std::make_unique<NetworkAlias>(
                std::make_shared<Network>(std::move(sizes), std::move(steps), std::move(results)));
          }))
      .def_readonly("text", &NetworkAlias::text);
  module.def("network_sizes", [](std::string_view text) { return load_network(text)->sizes; });
}

}  // namespace tensor0::bindings
