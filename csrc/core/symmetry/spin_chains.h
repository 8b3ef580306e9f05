// Reorders the legs of pairs of trees with SU(2) components. Every spin is doubled.
//
// A pair is a multiple of one straight tree, whose legs are in planar order: the codomain's, and then the
// domain's from the last. Its chain lists what the first 0, 1, 2, ... of them fuse to.
#pragma once

#include <map>

#include "core/symmetry/recoupling.h"

namespace tensor0::symmetry {

// The factor that a pair gains when the legs of its column tree join the row tree, the last first.
double bending(const Trees& columns, int32_t tree);

// For each pair of a map, a sum of straight trees.
class SpinChains {
 public:
  // At first each pair is its own straight tree. This refers to all three arguments.
  SpinChains(const Subblocks& source, const std::vector<Pair>& pairs, const ExchangeRule& rule);

  // Takes the legs from the planar order `from` to `to`, by exchanges of neighbours.
  void reorder(const std::vector<size_t>& from, const std::vector<size_t>& to);

  size_t size() const { return terms_.sources.size(); }
  int32_t source(size_t term) const { return terms_.sources[term]; }
  double share(size_t term) const { return terms_.shares[term]; }
  int32_t spin(size_t term, size_t component, size_t legs) const {
    return terms_.chains[term * width_ + component * length_ + legs];
  }

 private:
  // The terms of one source are together.
  struct Sum {
    std::vector<int32_t> sources;
    std::vector<double> shares;
    std::vector<int32_t> chains;  // By term, and then by component.
  };

  void exchange(size_t component, size_t place, size_t left_leg, size_t right_leg);
  const Exchanges& exchanges(const std::array<int32_t, 5>& spins);

  const Subblocks& source_;
  const std::vector<Pair>& pairs_;
  const ExchangeRule& rule_;
  const size_t length_, width_;  // Of the chain of one component, and of all.
  std::map<std::array<int32_t, 5>, Exchanges> known_;
  Sum terms_;
};

}  // namespace tensor0::symmetry
