#include "core/symmetry/spin_chains.h"

#include <cmath>

namespace tensor0::symmetry {
namespace {

// Smaller shares are what rounding leaves of a sum that cancels.
constexpr double kNegligible = 1e-14;

}  // namespace

double bending(const Trees& columns, int32_t tree) {
  double factor = 1;
  for (const size_t place : columns.fusion.symmetry->spins) {
    int64_t halves = 0;
    for (size_t index = 0; index < columns.legs(); ++index) {
      const Leg& leg = *columns.fusion.legs[index];
      const int64_t spin = leg.labels[columns.vertices(tree)[index].choice][place];
      halves += (columns.line(tree, index + 1)[place] + spin - columns.line(tree, index)[place]) / 2;
      if (!leg.is_dual) halves += spin;
    }
    factor *= std::sqrt(columns.line(tree, columns.legs())[place] + 1) * (halves % 2 ? -1 : 1);
  }
  return factor;
}

SpinChains::SpinChains(const Subblocks& source, const std::vector<Pair>& pairs, const ExchangeRule& rule)
    : source_(source),
      pairs_(pairs),
      rule_(rule),
      length_(source.packing.numind() + 1),
      width_(length_ * source.packing.symmetry().spins.size()) {
  terms_.chains.reserve(pairs.size() * width_);
  for (int32_t number = 0; number < std::ssize(pairs); ++number) {
    const auto [row, column] = pairs[number];
    terms_.sources.push_back(number);
    terms_.shares.push_back(bending(source.columns, column));
    for (const size_t place : source.packing.symmetry().spins) {
      for (size_t legs = 0; legs <= source.rows.legs(); ++legs)
        terms_.chains.push_back(static_cast<int32_t>(source.rows.line(row, legs)[place]));
      for (size_t legs = source.columns.legs(); legs-- > 0;)
        terms_.chains.push_back(static_cast<int32_t>(source.columns.line(column, legs)[place]));
    }
  }
}

void SpinChains::reorder(const std::vector<size_t>& from, const std::vector<size_t>& to) {
  for (size_t component = 0; component < source_.packing.symmetry().spins.size(); ++component) {
    std::vector<size_t> legs = from;
    for (size_t end = 0; end < to.size(); ++end) {
      for (size_t place = std::ranges::find(legs, to[end]) - legs.begin(); place-- > end;) {
        exchange(component, place, legs[place], legs[place + 1]);
        std::swap(legs[place], legs[place + 1]);
      }
    }
  }
  check_terms(size(), 1);
}

const Exchanges& SpinChains::exchanges(const std::array<int32_t, 5>& spins) {
  const auto found = known_.find(spins);
  return found != known_.end() ? found->second : known_.emplace(spins, rule_(spins)).first->second;
}

// Only the spin between the two legs changes, so only terms that agree in all other spins can merge.
void SpinChains::exchange(size_t component, size_t place, size_t left_leg, size_t right_leg) {
  const size_t between = component * length_ + place + 1, entry = source_.packing.symmetry().spins[component];
  const auto chain = [&](size_t term) { return terms_.chains.data() + term * width_; };
  const auto comes_before = [&](size_t a, size_t b) {
    for (size_t k = 0; k < width_; ++k) {
      if (k != between && chain(a)[k] != chain(b)[k]) return chain(a)[k] < chain(b)[k];
    }
    return false;
  };
  Sum next;
  next.sources.reserve(size());
  next.shares.reserve(size());
  next.chains.reserve(size() * width_);
  std::vector<size_t> terms;
  std::vector<double> shares;  // By the new spin between the legs, from the lowest.
  for (size_t end = 0; end < size();) {
    const int32_t number = source(end);
    for (terms.clear(); end < size() && source(end) == number; ++end) terms.push_back(end);
    std::ranges::sort(terms, comes_before);
    const auto b = static_cast<int32_t>(source_.label(pairs_[number], left_leg)[entry]);
    const auto c = static_cast<int32_t>(source_.label(pairs_[number], right_leg)[entry]);
    for (size_t first = 0, last = 0; first < terms.size(); first = last) {
      const int32_t* const spins = chain(terms[first]);
      const int32_t a = spins[between - 1], d = spins[between + 1];
      const int32_t lowest = std::max(std::abs(a - c), std::abs(b - d));
      shares.assign((std::min(a + c, b + d) - lowest) / 2 + 1, 0);
      for (; last < terms.size() && !comes_before(terms[first], terms[last]); ++last) {
        for (const auto& [f, factor] : exchanges({a, chain(terms[last])[between], d, b, c}))
          shares.at((f - lowest) / 2) += share(terms[last]) * factor;
      }
      for (int32_t option = 0; option < std::ssize(shares); ++option) {
        if (std::abs(shares[option]) <= kNegligible) continue;
        next.sources.push_back(number);
        next.shares.push_back(shares[option]);
        next.chains.insert(next.chains.end(), spins, spins + width_);
        next.chains[next.chains.size() - width_ + between] = lowest + 2 * option;
      }
      check_terms(next.sources.size(), 2);
    }
  }
  terms_ = std::move(next);
}

}  // namespace tensor0::symmetry
