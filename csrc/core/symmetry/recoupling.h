// What a leg operation does to pairs of fusion trees.
//
// The terms depend neither on degeneracies nor on a shift of the U(1) charges of a leg, as long as the legs'
// shifts balance. They are cached accordingly.
#pragma once

#include <array>
#include <complex>
#include <functional>

#include "core/symmetry/packing.h"

namespace tensor0::symmetry {

// The share of a source's subblock that goes to a target's.
struct Term {
  Pair source, target;
  std::complex<double> share;
};
using Terms = std::vector<Term>;

// Refuses more terms than `slack` times what a layout holds. A sum may grow before its terms cancel again.
void check_terms(size_t count, size_t slack);

// For the doubled spins (a, e, d, b, c), the tree ((a b)e c)d as a sum of the trees ((a c)f b)d: each f with
// its share.
using Exchanges = std::vector<std::pair<int32_t, double>>;
using ExchangeRule = std::function<Exchanges(const std::array<int32_t, 5>&)>;

// The share of a source's pair of trees that goes to this pair, as far as the ruled part is concerned.
struct RuledTerm {
  RuledTree row, column;
  std::complex<double> share;
};

// What an operation does to the ruled part of a pair. A term is the product of one of these and one of the
// built-in components.
struct RuledMove {
  std::string name;  // Among the moves of one source, equal names mean equal terms.
  std::function<std::vector<RuledTerm>(const RuledTree& row, const RuledTree& column)> terms;
};

struct Permutation {
  std::vector<size_t> legs;     // Leg i of the target is leg legs[i] of the source.
  std::vector<size_t> twisted;  // Legs of the source.
  bool is_signed;               // Odd legs anticommute.
};

std::shared_ptr<const Terms> permutation_terms(const Subblocks& source, const Subblocks& target,
                                               const Permutation& permutation, const ExchangeRule& rule,
                                               const RuledMove& ruled);

// In the target, `legs` have the same labels and the opposite is_dual.
std::shared_ptr<const Terms> flip_terms(const Subblocks& source, const Subblocks& target,
                                        const std::vector<size_t>& legs, bool is_inverse,
                                        const RuledMove& ruled);

// The trace over the legs that the target lacks, which are the last on each side.
std::shared_ptr<const Terms> trace_terms(const Subblocks& source, const Subblocks& target,
                                         const RuledMove& ruled);

}  // namespace tensor0::symmetry
