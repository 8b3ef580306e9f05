#include "core/symmetry/sectors.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/error.h"

namespace tensor0::symmetry {
namespace {

// The spins of 64 legs then add up within 32 bits.
constexpr int64_t kMaxDoubledSpin = 1 << 24;

std::vector<int32_t> indices(int32_t count) {
  std::vector<int32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

void check_charge(int64_t charge) {
  if (charge < -kMaxCharge || charge > kMaxCharge)
    reject("A sector has the charge ", charge,
           ", but its absolute value must be below 2^62. Use smaller charges.");
}

}  // namespace

Symmetry::Symmetry(std::vector<int64_t> given_moduli, std::vector<size_t> given_spins,
                   std::vector<size_t> given_parities, Rules given_rules)
    : moduli(std::move(given_moduli)),
      spins(std::move(given_spins)),
      parities(std::move(given_parities)),
      rules(std::move(given_rules)) {
  for (const int64_t modulus : moduli) is_u1_.push_back(modulus == 0);
  for (const size_t place : spins) is_u1_.at(place) = false;
  for (const size_t place : rules.places) is_u1_.at(place) = false;
}

RuledLabel Symmetry::ruled_part(Label label) const {
  RuledLabel part;
  for (const size_t place : rules.places) part.push_back(label[place]);
  return part;
}

bool Symmetry::has_ruled_part(Label label, const RuledLabel& part) const {
  return std::ranges::equal(rules.places, part, {}, [&](size_t place) { return label[place]; });
}

void Symmetry::set_ruled_part(std::span<int64_t> label, const RuledLabel& part) const {
  if (part.size() != rules.places.size())
    reject("The labels of ", rules.name, " have changed their length. Make its spaces again.");
  for (size_t entry = 0; entry < part.size(); ++entry) {
    check_charge(part[entry]);
    label[rules.places[entry]] = part[entry];
  }
}

void Symmetry::check(Label label) const {
  for (const int64_t entry : label) check_charge(entry);
  for (const size_t place : spins) {
    if (label[place] < 0 || label[place] > kMaxDoubledSpin)
      reject("Twice the spin of a sector is ", label[place], ", and the limit is 2^24. Use smaller spins.");
  }
}

void Symmetry::take_dual(std::span<int64_t> label) const {
  for (size_t place = 0; place < width(); ++place) {
    if (label[place] && (is_u1(place) || moduli[place])) label[place] = moduli[place] - label[place];
  }
  if (is_ruled()) set_ruled_part(label, rules.dual(ruled_part(label)));
}

// By the sum of the ranks of the components, and then by each rank. U(1) ranks 0, 1, -1, 2, -2 and so on.
// Any other entry ranks by its absolute value, and where all ranks tie, the larger entry comes first.
std::vector<int32_t> Symmetry::sorted(const Labels& labels) const {
  const auto rank = [&](int32_t index, size_t place) {
    const int64_t entry = labels[index][place];
    return !is_u1(place) ? std::abs(entry) : entry > 0 ? 2 * entry - 1 : -2 * entry;
  };
  std::vector<__int128> sums(labels.size());
  for (int32_t index = 0; index < labels.size(); ++index) {
    for (size_t place = 0; place < width(); ++place) sums[index] += rank(index, place);
  }
  std::vector<int32_t> order = indices(labels.size());
  std::ranges::sort(order, [&](int32_t a, int32_t b) {
    if (sums[a] != sums[b]) return sums[a] < sums[b];
    for (size_t place = 0; place < width(); ++place) {
      if (rank(a, place) != rank(b, place)) return rank(a, place) < rank(b, place);
    }
    return std::ranges::lexicographical_compare(labels[b], labels[a]);
  });
  return order;
}

void Symmetry::first_channel(Label left, Label right, std::span<int64_t> coupled) const {
  for (size_t place = 0; place < width(); ++place) {
    const int64_t sum = is_u1(place) || moduli[place] ? left[place] + right[place] : 0;
    coupled[place] = sum >= moduli[place] ? sum - moduli[place] : sum;
    check_charge(coupled[place]);
  }
  for (const size_t place : spins) coupled[place] = std::abs(left[place] - right[place]);
}

bool Symmetry::next_channel(Label left, Label right, std::span<int64_t> coupled) const {
  for (size_t component = spins.size(); component-- > 0;) {
    const size_t place = spins[component];
    if ((coupled[place] += 2) <= left[place] + right[place]) return true;
    coupled[place] = std::abs(left[place] - right[place]);
  }
  return false;
}

Leg::Leg(std::shared_ptr<const Symmetry> given_symmetry, const Labels& given, std::span<const int64_t> counts)
    : symmetry(std::move(given_symmetry)), labels(symmetry->width()), order(given.size()) {
  std::vector<int32_t> canonical = indices(given.size());
  std::ranges::sort(canonical, [&](int32_t a, int32_t b) {
    return std::ranges::lexicographical_compare(given[a], given[b]);
  });
  labels.reserve(given.size());
  degeneracies.reserve(given.size());
  for (const int32_t index : canonical) {
    if (counts[index] < 1)
      reject("A sector of a space has the degeneracy ", counts[index], ". Leave it out.");
    order[index] = labels.size();
    labels.append(given[index]);
    degeneracies.push_back(counts[index]);
  }
}

Leg Leg::dual() const {
  Leg other = *this;
  other.is_dual = !is_dual;
  other.labels = Labels(symmetry->width());
  other.labels.reserve(labels.size());
  std::vector<int64_t> label(symmetry->width());
  for (int32_t choice = 0; choice < labels.size(); ++choice) {
    std::ranges::copy(labels[choice], label.begin());
    symmetry->take_dual(label);
    other.labels.append(label);
  }
  return other;
}

}  // namespace tensor0::symmetry
