// Sectors, fusion trees and the planning of moves.
#include "bindings/module.h"

#include <pybind11/complex.h>
#include <pybind11/numpy.h>

#include "core/error.h"
#include "core/symmetry/moves.h"

namespace tensor0::bindings {
namespace {

using namespace symmetry;
using Legs = std::vector<size_t>;

int64_t integer_of(py::handle number) {
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  if (overflow) reject("A charge or a degeneracy of a sector is beyond 2^62. Use smaller ones.");
  return value;
}

void read_label(const Symmetry& symmetry, py::handle given, std::vector<int64_t>& label) {
  if (!PyTuple_Check(given.ptr()) || py::len(given) != symmetry.width())
    reject("A label must be a tuple of ", symmetry.width(), " integers.");
  label.resize(symmetry.width());
  for (size_t place = 0; place < label.size(); ++place)
    label[place] = integer_of(PyTuple_GET_ITEM(given.ptr(), place));
  symmetry.check(label);
}

py::tuple tuple_of(Label label) {
  py::tuple entries(label.size());
  for (size_t place = 0; place < label.size(); ++place)
    PyTuple_SET_ITEM(entries.ptr(), place, py::int_(label[place]).release().ptr());
  return entries;
}

// `given` is None, or has the name, places, unit, dual and fuse of the ruled part.
Rules rules_of(const py::object& given) {
  if (given.is_none()) return {};
  const auto [name, places, unit, dual, fuse] =
      given.cast<std::tuple<std::string, Legs, RuledLabel, py::function, py::function>>();
  return {name, places, unit,
          [dual = dual](const RuledLabel& a) { return dual(tuple_of(a)).cast<RuledLabel>(); },
          [fuse = fuse](const RuledLabel& a, const RuledLabel& b) {
            return fuse(tuple_of(a), tuple_of(b)).cast<Rules::Channels>();
          }};
}

py::tuple vertices_of(const RuledTree& tree) {
  py::tuple vertices(tree.size());
  for (size_t leg = 0; leg < tree.size(); ++leg)
    vertices[leg] = py::make_tuple(tuple_of(tree[leg].leg), tuple_of(tree[leg].coupled), tree[leg].copy);
  return vertices;
}

RuledTree ruled_tree_of(py::handle vertices) {
  RuledTree tree;
  for (const py::handle vertex : vertices) {
    auto [leg, coupled, copy] = vertex.cast<std::tuple<RuledLabel, RuledLabel, int32_t>>();
    tree.push_back({std::move(leg), std::move(coupled), copy});
  }
  return tree;
}

// `given` is None, or a move that its repr identifies, and that takes a row tree and a column tree to terms.
RuledMove ruled_move_of(const py::object& given) {
  if (given.is_none()) return {};
  return {py::repr(given), [given](const RuledTree& row, const RuledTree& column) {
            std::vector<RuledTerm> terms;
            for (const py::handle term : given(vertices_of(row), vertices_of(column))) {
              const auto [above, below, share] =
                  term.cast<std::tuple<py::object, py::object, std::complex<double>>>();
              terms.push_back({ruled_tree_of(above), ruled_tree_of(below), share});
            }
            return terms;
          }};
}

py::list sorted_labels(const Symmetry& symmetry, const py::list& given) {
  Labels labels(symmetry.width());
  std::vector<int64_t> label;
  for (const py::handle item : given) {
    read_label(symmetry, item, label);
    labels.append(label);
  }
  py::list sorted;
  for (const int32_t index : symmetry.sorted(labels)) sorted.append(given[index]);
  return sorted;
}

py::tuple dual_label(const Symmetry& symmetry, py::handle given) {
  std::vector<int64_t> label;
  read_label(symmetry, given, label);
  symmetry.take_dual(label);
  return tuple_of(label);
}

// A table has a label and a degeneracy for each sector, in the order of sectors.
std::shared_ptr<Leg> leg_of(std::shared_ptr<Symmetry> symmetry, const py::tuple& table) {
  Labels labels(symmetry->width());
  std::vector<int64_t> label, counts;
  for (const py::handle row : table) {
    const auto [given, count] = row.cast<std::pair<py::object, py::object>>();
    read_label(*symmetry, given, label);
    labels.append(label);
    counts.push_back(integer_of(count));
  }
  return std::make_shared<Leg>(std::move(symmetry), labels, counts);
}

py::tuple table_of(const Labels& labels, const std::vector<int32_t>& order, auto degeneracy) {
  py::tuple table(order.size());
  for (size_t row = 0; row < order.size(); ++row)
    table[row] = py::make_tuple(tuple_of(labels[order[row]]), degeneracy(order[row]));
  return table;
}

// The label of each block, and its offset, rows and columns, as they are stored.
std::pair<py::list, py::list> blocks_of(const Packing& packing) {
  py::list labels, places;
  for (const int32_t index : packing.order) {
    const Block& block = packing.blocks[index];
    labels.append(tuple_of(packing.label(block)));
    places.append(tuple_of(std::array{block.offset, block.rows, block.columns}));
  }
  return {labels, places};
}

// For each tree, the labels of its legs, what the first 0, 1, 2, ... of them fuse to, and which copy each
// fusion gives. The last is empty where there can be no multiplicities.
py::list spelt_out(const Trees& trees) {
  py::list all;
  for (int32_t tree = 0; tree < trees.size(); ++tree) {
    py::tuple uncoupled(trees.legs()), lines(trees.legs() + 1);
    for (size_t leg = 0; leg < trees.legs(); ++leg)
      uncoupled[leg] = tuple_of(trees.fusion.legs[leg]->labels[trees.vertices(tree)[leg].choice]);
    for (size_t legs = 0; legs <= trees.legs(); ++legs) lines[legs] = tuple_of(trees.line(tree, legs));
    py::tuple copies(trees.fusion.symmetry->is_ruled() ? trees.legs() : 0);
    for (size_t leg = 0; leg < copies.size(); ++leg) copies[leg] = trees.copy(tree, leg);
    all.append(py::make_tuple(uncoupled, lines, copies));
  }
  return all;
}

// The row trees, the column trees, and the indices among those of each pair as it is stored.
py::tuple trees_of(const Packing& packing) {
  const Subblocks subblocks(packing);
  py::list pairs;
  for (const Pair pair : subblocks.stored_pairs()) pairs.append(py::make_tuple(pair.row, pair.column));
  return py::make_tuple(spelt_out(subblocks.rows), spelt_out(subblocks.columns), pairs);
}

// A row for each pair as it is stored: its offset, its shape and its strides.
py::array_t<int64_t> subblocks_of(const Packing& packing) {
  const Subblocks subblocks(packing);
  const size_t legs = packing.numind();
  py::array_t<int64_t> table({static_cast<size_t>(subblocks.size()), 1 + 2 * legs});
  int64_t* entry = table.mutable_data();
  for (const Pair pair : subblocks.stored_pairs()) {
    *entry++ = subblocks.offset(pair);
    for (size_t leg = 0; leg < legs; ++leg) *entry++ = subblocks.vertex(pair, leg).size;
    for (size_t leg = 0; leg < legs; ++leg) *entry++ = subblocks.vertex(pair, leg).stride;
  }
  return table;
}

// None if there are none, and a real array if all are real.
py::object array_of(const std::vector<std::complex<double>>& numbers) {
  if (numbers.empty()) return py::none();
  if (std::ranges::any_of(numbers, [](std::complex<double> number) { return number.imag() != 0; }))
    return py::array_t<std::complex<double>>(numbers.size(), numbers.data());
  py::array_t<double> reals(numbers.size());
  std::ranges::transform(numbers, reals.mutable_data(),
                         [](std::complex<double> number) { return number.real(); });
  return reals;
}

py::object fields_of(const std::optional<Move>& move) {
  if (!move) return py::none();
  return py::make_tuple(move->layout, move->records, array_of(move->coefficients), move->adds);
}

void define_spaces(py::module_& module) {
  py::class_<Symmetry, std::shared_ptr<Symmetry>>(module, "Symmetry")
      .def(py::init([](std::vector<int64_t> moduli, Legs spins, Legs parities, const py::object& rules) {
        return std::make_shared<Symmetry>(std::move(moduli), std::move(spins), std::move(parities),
                                          rules_of(rules));
      }))
      .def("sorted", sorted_labels)
      .def("dual", dual_label);
  py::class_<Leg, std::shared_ptr<Leg>>(module, "Leg")
      .def(py::init(&leg_of))
      .def("dual", &Leg::dual)
      .def("sectors", [](const Leg& leg) {
        return table_of(leg.labels, leg.order, [&](int32_t choice) { return leg.degeneracies[choice]; });
      });
  py::class_<Fusion, std::shared_ptr<Fusion>>(module, "Fusion")
      .def(py::init([](std::shared_ptr<Symmetry> symmetry, const std::vector<std::shared_ptr<Leg>>& legs) {
        return std::make_shared<Fusion>(std::move(symmetry),
                                        std::vector<std::shared_ptr<const Leg>>(legs.begin(), legs.end()));
      }))
      .def("__sizeof__", &Fusion::bytes)
      .def("sectors", [](const Fusion& fusion) {
        const Labels& labels = fusion.coupled().labels.labels();
        return table_of(labels, fusion.symmetry->sorted(labels),
                        [&](int32_t sector) { return fusion.coupled().sectors[sector].degeneracy; });
      });
  py::class_<Packing>(module, "Packing")
      .def(py::init<std::shared_ptr<Fusion>, std::shared_ptr<Fusion>>())
      .def_readonly("size", &Packing::size)
      .def("__sizeof__", &Packing::bytes)
      .def("__len__", [](const Packing& packing) { return packing.blocks.size(); })
      .def("blocks", blocks_of)
      .def("trees", trees_of)
      .def("subblocks", subblocks_of);
}

void define_moves(py::module_& module) {
  module.def("permutation_move", [](const Packing& source, const Packing& target, Legs legs, Legs twisted,
                                    bool is_signed, bool is_turned, const py::function& exchange,
                                    const py::object& ruled) {
    const ExchangeRule rule = [&](const std::array<int32_t, 5>& spins) {
      return exchange(spins[0], spins[1], spins[2], spins[3], spins[4]).cast<Exchanges>();
    };
    return fields_of(permutation_move(source, target, {std::move(legs), std::move(twisted), is_signed},
                                      is_turned, rule, ruled_move_of(ruled)));
  });
  module.def("flip_move", [](const Packing& source, const Packing& target, const Legs& legs, bool is_inverse,
                             const py::object& ruled) {
    return fields_of(flip_move(source, target, legs, is_inverse, ruled_move_of(ruled)));
  });
  module.def("trace_move", [](const Packing& source, const Packing& target, const py::object& ruled) {
    return fields_of(trace_move(source, target, ruled_move_of(ruled)));
  });
  module.def("composition_text", composition_text);
}

}  // namespace

void define_symmetry(py::module_& module) {
  define_spaces(module);
  define_moves(module);
}

}  // namespace tensor0::bindings
