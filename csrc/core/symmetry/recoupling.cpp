#include "core/symmetry/recoupling.h"

#include <bit>
#include <numeric>

#include "core/error.h"
#include "core/stride/layout.h"
#include "core/symmetry/spin_chains.h"
#include "core/text_cache.h"

namespace tensor0::symmetry {
namespace {

// The key of a list of terms: an operation, and all that it can see of its source.
class Key {
 public:
  Key(char operation, const Packing& source, const RuledMove& ruled) : bytes_(1, operation) {
    const Symmetry& symmetry = source.symmetry();
    add_list(symmetry.moduli), add_list(symmetry.spins), add_list(symmetry.parities);
    add_list(symmetry.rules.places), add_list(symmetry.rules.name), add_list(ruled.name);
    add(source.numout()), add(source.numind());
    // Charges count from the first of their leg. Of those origins, only the balance of the sides matters.
    for (size_t place = 0; place < symmetry.width(); ++place) {
      __int128 balance = 0;
      for (size_t index = 0; index < source.numind(); ++index) {
        const Labels& labels = source.leg(index).labels;
        const int64_t origin = symmetry.is_u1(place) && labels.size() ? labels[0][place] : 0;
        balance += index < source.numout() ? origin : -origin;
        add(labels.size());
        for (int32_t choice = 0; choice < labels.size(); ++choice) add(labels[choice][place] - origin);
      }
      add(static_cast<int64_t>(balance >> 64)), add(static_cast<int64_t>(balance));
    }
    for (size_t index = 0; index < source.numind(); ++index)
      add(source.leg(index).is_dual), add(source.leg(index).labels.size());
  }

  // Most numbers are small, and take one byte.
  void add(int64_t number) {
    const bool is_small = std::abs(number >> 1) < 60;
    bytes_.push_back(static_cast<char>(is_small ? number : 127));
    if (!is_small) bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }

  void add_list(const auto& numbers) {
    add(numbers.size());
    for (const auto number : numbers) add(number);
  }

  std::shared_ptr<const Terms> remembered(auto make) const {
    return cache().get(bytes_, [&] { return std::make_shared<const Terms>(make()); });
  }

 private:
  static TextCache<Terms>& cache() {
    static auto& terms = *new TextCache<Terms>("recouplings", [](const Terms& held, std::string_view) {
      return 256 + held.capacity() * sizeof(Term);
    });
    return terms;
  }

  std::string bytes_;
};

uint64_t bit(size_t leg) { return uint64_t{1} << leg; }

uint64_t mask_of(const std::vector<size_t>& legs) {
  uint64_t mask = 0;
  for (const size_t leg : legs) mask |= bit(leg);
  return mask;
}

bool has_odd_count(uint64_t mask) { return __builtin_parityll(mask); }

// A bit for each leg whose label is odd at `place`: a fermion, or a spin that is not whole.
uint64_t odd_legs(const Subblocks& map, Pair pair, size_t place) {
  uint64_t mask = 0;
  size_t index = 0;
  for (const auto& [trees, tree] : {std::pair(&map.rows, pair.row), std::pair(&map.columns, pair.column)}) {
    for (size_t leg = 0; leg < trees->legs(); ++leg, ++index)
      mask |=
          static_cast<uint64_t>(trees->fusion.legs[leg]->labels[trees->vertices(tree)[leg].choice][place] & 1)
          << index;
  }
  return mask;
}

// The product over `legs` of the twists if `places` are the parities, or of the indicators if the spins.
double sign_of(const Subblocks& map, Pair pair, const std::vector<size_t>& places, uint64_t legs) {
  bool is_negative = false;
  for (const size_t place : places) is_negative ^= has_odd_count(odd_legs(map, pair, place) & legs);
  return is_negative ? -1 : 1;
}

std::vector<size_t> planar_order(std::vector<size_t> legs, size_t numout) {
  std::reverse(legs.begin() + numout, legs.end());
  return legs;
}

// The sign that fermions give a permutation.
class FermionSigns {
 public:
  FermionSigns(const Permutation& permutation, const std::vector<size_t>& from, const std::vector<size_t>& to)
      : twisted_(mask_of(permutation.twisted)) {
    if (!permutation.is_signed) return;
    uint64_t after_at_first[kMaxLegs], seen = 0;
    for (size_t place = from.size(); place-- > 0; seen |= bit(from[place]))
      after_at_first[from[place]] = seen;
    seen = 0;
    for (const size_t leg : to) {
      crossed_[leg] = after_at_first[leg] & seen;
      seen |= bit(leg);
    }
  }

  double operator()(const Subblocks& map, Pair pair) const {
    bool is_negative = false;
    for (const size_t place : map.packing.symmetry().parities) {
      const uint64_t odd = odd_legs(map, pair, place);
      uint64_t factors = twisted_;
      for (uint64_t rest = odd; rest; rest &= rest - 1) factors ^= crossed_[std::countr_zero(rest)];
      is_negative ^= has_odd_count(factors & odd);
    }
    return is_negative ? -1 : 1;
  }

 private:
  const uint64_t twisted_;
  uint64_t crossed_[kMaxLegs] = {};  // For each leg, those that it passes on its way to the right.
};

// Collects the terms of a move. Each term of the built-in components is multiplied by those of the ruled
// part.
class TermList {
 public:
  TermList(const Subblocks& source, const Subblocks& target, const RuledMove& ruled)
      : source_(source), target_(target), ruled_(ruled), is_ruled_(source.packing.symmetry().is_ruled()) {}

  Terms terms;

  // A share of `pair` goes where leg k has the choice `choice(k)`, and the first k legs of each side fuse to
  // the spins `above(component, k)` and `below(component, k)`.
  void add(Pair pair, double share, auto choice, auto above, auto below) {
    const auto find = [&](const RuledTree* row, const RuledTree* column) {
      const auto column_choice = [&](size_t leg) { return choice(target_.rows.legs() + leg); };
      return Pair{target_.rows.find(choice, above, row), target_.columns.find(column_choice, below, column)};
    };
    if (!is_ruled_) return terms.push_back({pair, find(nullptr, nullptr), share});
    for (const RuledTerm& term : ruled_terms(pair)) {
      const Pair found = find(&term.row, &term.column);
      if (target_.rows.block(found.row) != target_.columns.block(found.column))
        refuse_rules(source_.packing.symmetry());
      terms.push_back({pair, found, share * term.share});
    }
    check_terms(terms.size(), 1);
  }

 private:
  const std::vector<RuledTerm>& ruled_terms(Pair pair) {
    if (source_.number(pair) != last_pair_) {
      last_terms_ = ruled_.terms(source_.rows.ruled_part(pair.row), source_.columns.ruled_part(pair.column));
      last_pair_ = source_.number(pair);
    }
    return last_terms_;
  }

  const Subblocks &source_, &target_;
  const RuledMove& ruled_;
  const bool is_ruled_;
  int32_t last_pair_ = -1;
  std::vector<RuledTerm> last_terms_;
};

// The spins of the lines of a tree, as TermList takes them.
auto spins_of(const Trees& trees, int32_t tree) {
  return [&trees, tree](size_t component, size_t legs) {
    return trees.line(tree, legs)[trees.fusion.symmetry->spins[component]];
  };
}

Terms permuted(const Subblocks& source, const Subblocks& target, const Permutation& permutation,
               const ExchangeRule& rule, const RuledMove& ruled) {
  const size_t count = source.packing.numind();
  std::vector<size_t> unmoved(count);
  std::iota(unmoved.begin(), unmoved.end(), 0);
  const std::vector<size_t> from = planar_order(std::move(unmoved), source.packing.numout());
  const std::vector<size_t> to = planar_order(permutation.legs, target.packing.numout());
  const FermionSigns sign(permutation, from, to);
  TermList list(source, target, ruled);
  const auto add = [&](Pair pair, double share, auto above, auto below) {
    const auto choice = [&](size_t leg) { return source.vertex(pair, permutation.legs[leg]).choice; };
    list.add(pair, sign(source, pair) * share, choice, above, below);
  };
  const std::vector<Pair> pairs = source.pairs();
  if (source.packing.symmetry().spins.empty()) {
    const auto no_spin = [](size_t, size_t) { return 0; };
    list.terms.reserve(pairs.size());
    for (const Pair pair : pairs) add(pair, 1, no_spin, no_spin);
    return std::move(list.terms);
  }
  SpinChains chains(source, pairs, rule);
  chains.reorder(from, to);
  list.terms.reserve(chains.size());
  for (size_t term = 0; term < chains.size(); ++term) {
    add(
        pairs[chains.source(term)], chains.share(term),
        [&](size_t component, size_t legs) { return chains.spin(term, component, legs); },
        [&](size_t component, size_t legs) { return chains.spin(term, component, count - legs); });
  }
  for (Term& term : list.terms) term.share /= bending(target.columns, term.target.column);
  return std::move(list.terms);
}

Terms flipped(const Subblocks& source, const Subblocks& target, const std::vector<size_t>& legs,
              bool is_inverse, const RuledMove& ruled) {
  const Packing& packing = source.packing;
  uint64_t dual = 0, twisted = 0;
  for (const size_t leg : legs) {
    const bool is_dual = packing.leg(leg).is_dual != is_inverse;
    if (is_dual) dual |= bit(leg);
    if (is_dual == (leg < packing.numout())) twisted |= bit(leg);
  }
  std::vector<LabelSet> choices;  // Of each leg of the target, by label.
  for (size_t leg = 0; leg < packing.numind(); ++leg) {
    const Labels& labels = target.packing.leg(leg).labels;
    choices.emplace_back(packing.symmetry().width(), labels.size());
    for (int32_t choice = 0; choice < labels.size(); ++choice) choices.back().add(labels[choice]);
    for (int32_t choice = 0; choice < packing.leg(leg).labels.size(); ++choice) {
      if (choices.back().find(packing.leg(leg).labels[choice]) < 0) refuse_rules(packing.symmetry());
    }
  }
  TermList list(source, target, ruled);
  for (const Pair pair : source.pairs()) {
    const auto choice = [&](size_t leg) { return choices[leg].find(source.label(pair, leg)); };
    const double share = sign_of(source, pair, packing.symmetry().parities, twisted) *
                         sign_of(source, pair, packing.symmetry().spins, dual);
    list.add(pair, share, choice, spins_of(source.rows, pair.row), spins_of(source.columns, pair.column));
  }
  return std::move(list.terms);
}

Terms traced(const Subblocks& source, const Subblocks& target, const RuledMove& ruled) {
  const size_t rows = target.rows.legs(), columns = target.columns.legs(), count = source.rows.legs() - rows;
  const size_t components = source.packing.symmetry().spins.size();
  TermList list(source, target, ruled);
  for (const Pair pair : source.pairs()) {
    const auto above = spins_of(source.rows, pair.row), below = spins_of(source.columns, pair.column);
    bool do_ends_match = true;
    for (size_t k = 0; k < count; ++k) {
      do_ends_match &= source.rows.vertices(pair.row)[rows + k].choice ==
                       source.columns.vertices(pair.column)[columns + k].choice;
      for (size_t component = 0; component < components; ++component)
        do_ends_match &= above(component, rows + k) == below(component, columns + k);
    }
    if (!do_ends_match) continue;
    double share = 1;
    for (size_t component = 0; component < components; ++component)
      share *= (above(component, rows + count) + 1.0) / (above(component, rows) + 1.0);
    const auto choice = [&](size_t leg) {
      return source.vertex(pair, leg < rows ? leg : leg + count).choice;
    };
    list.add(pair, share, choice, above, below);
  }
  return std::move(list.terms);
}

}  // namespace

void check_terms(size_t count, size_t slack) {
  if (count > slack * stride::kMaxRecords) {
    reject("A permutation of a TensorMap has over ", stride::kMaxRecords,
           " terms. Fuse some legs, or drop some sectors.");
  }
}

std::shared_ptr<const Terms> permutation_terms(const Subblocks& source, const Subblocks& target,
                                               const Permutation& permutation, const ExchangeRule& rule,
                                               const RuledMove& ruled) {
  Key key('p', source.packing, ruled);
  key.add(target.packing.numout()), key.add(permutation.is_signed);
  key.add_list(permutation.legs), key.add_list(permutation.twisted);
  return key.remembered([&] { return permuted(source, target, permutation, rule, ruled); });
}

std::shared_ptr<const Terms> flip_terms(const Subblocks& source, const Subblocks& target,
                                        const std::vector<size_t>& legs, bool is_inverse,
                                        const RuledMove& ruled) {
  Key key('f', source.packing, ruled);
  key.add_list(legs), key.add(is_inverse);
  return key.remembered([&] { return flipped(source, target, legs, is_inverse, ruled); });
}

std::shared_ptr<const Terms> trace_terms(const Subblocks& source, const Subblocks& target,
                                         const RuledMove& ruled) {
  Key key('t', source.packing, ruled);
  key.add(target.packing.numout());
  return key.remembered([&] { return traced(source, target, ruled); });
}

}  // namespace tensor0::symmetry
