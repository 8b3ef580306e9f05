// Symmetry ends here: a move is a stride layout with a coefficient for each record, and a composition is a
// list of products. The callers in Python have checked that each target is the space that its operation
// gives.
#pragma once

#include <optional>

#include "core/symmetry/recoupling.h"

namespace tensor0::symmetry {

struct Move {
  std::string layout;  // Its text. The cache of layouts has it.
  int64_t records;
  std::vector<std::complex<double>> coefficients;  // Empty if all are 1.
  bool adds;                                       // Several records may write one element.
};

// These two give nothing if the packed array stays as it is. With `is_turned`, the source holds each block
// column by column.
std::optional<Move> permutation_move(const Packing& source, const Packing& target,
                                     const Permutation& permutation, bool is_turned, const ExchangeRule& rule,
                                     const RuledMove& ruled);
std::optional<Move> flip_move(const Packing& source, const Packing& target, const std::vector<size_t>& legs,
                              bool is_inverse, const RuledMove& ruled);

// Joins the last legs of the codomain to those of the domain, with no sign.
Move trace_move(const Packing& source, const Packing& target, const RuledMove& ruled);

// The text of the block products of `left` and `right`, each of which may hold its blocks column by column.
std::string composition_text(const Packing& left, const Packing& right, const Packing& target,
                             bool is_left_turned, bool is_right_turned);

}  // namespace tensor0::symmetry
