#include "core/symmetry/fusion.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0::symmetry {
namespace {

// A fusion of spins has many channels.
constexpr int64_t kMaxRuns = 8 * kMaxFusions;

void add_saturating(int64_t& total, int64_t count) {
  if (__builtin_add_overflow(total, count, &total)) total = std::numeric_limits<int64_t>::max();
}

// Within a coupled sector, runs are stored by the choice and then by the line, each in the order of sectors.
void place_runs(Level& level, const Level& shorter, const Leg& leg) {
  // If it is abelian, the choice and the coupled sector fix the line, so any order of lines will do.
  std::vector<int32_t> lines(shorter.sectors.size());
  std::iota(lines.begin(), lines.end(), 0);
  if (!leg.symmetry->is_abelian()) lines = leg.symmetry->sorted(shorter.labels.labels());
  for (const int32_t choice : leg.order) {
    for (const int32_t line : lines) {
      const int64_t rows = saturating_product(shorter.sectors[line].degeneracy, leg.degeneracies[choice]);
      const size_t fusion = choice * lines.size() + line;
      for (int32_t index = level.first_runs[fusion]; index < level.first_runs[fusion + 1]; ++index) {
        Run& run = level.runs[index];
        run.start = level.sectors[run.coupled].degeneracy;
        add_saturating(level.sectors[run.coupled].degeneracy, rows);
      }
    }
  }
}

// The number of runs that the built-in components give when `leg` is fused. It refuses too many.
int64_t count_runs(const Level& shorter, const Leg& leg) {
  const int64_t fusions = std::ssize(shorter.sectors) * leg.labels.size();
  check_fusions(fusions);
  if (leg.symmetry->spins.empty()) return fusions;
  int64_t runs = 0;
  for (int32_t choice = 0; choice < leg.labels.size(); ++choice) {
    for (int32_t line = 0; line < std::ssize(shorter.sectors); ++line) {
      int64_t channels = 1;
      for (const size_t place : leg.symmetry->spins)
        channels =
            saturating_product(channels, std::min(shorter.label(line)[place], leg.labels[choice][place]) + 1);
      add_saturating(runs, channels);
    }
  }
  if (runs > kMaxRuns) check_fusions(runs);
  return runs;
}

// Asks the rules once for each pair of ruled parts. Many labels share those, and a call of the rules is slow.
class RuledFusions {
 public:
  explicit RuledFusions(const Symmetry& symmetry) : symmetry_(symmetry) {}

  const Rules::Channels& channels(Label left, Label right) {
    const auto [entry, is_new] =
        known_.try_emplace({symmetry_.ruled_part(left), symmetry_.ruled_part(right)});
    if (is_new) entry->second = symmetry_.rules.fuse(entry->first.first, entry->first.second);
    return entry->second;
  }

 private:
  const Symmetry& symmetry_;
  std::map<std::pair<RuledLabel, RuledLabel>, Rules::Channels> known_;
};

Level next_level(const Level& shorter, const Leg& leg) {
  const Symmetry& symmetry = *leg.symmetry;
  const int64_t lines = std::ssize(shorter.sectors), fusions = lines * leg.labels.size();
  const int64_t runs = count_runs(shorter, leg);
  const size_t expected = std::min(fusions, 2 * (lines + leg.labels.size()));
  Level level = {LabelSet(symmetry.width(), expected), {}, {}, {}};
  level.sectors.reserve(expected);
  level.runs.reserve(runs);
  level.first_runs.reserve(fusions + 1);
  std::vector<int64_t> label(symmetry.width());
  const auto add_run = [&](int32_t choice, int32_t line) {
    const int32_t coupled = level.labels.add(label);
    if (coupled == std::ssize(level.sectors)) level.sectors.emplace_back();
    Sector& sector = level.sectors[coupled];
    level.runs.push_back({choice, line, coupled, sector.last_run, sector.trees, 0});
    sector.last_run = static_cast<int32_t>(level.runs.size() - 1);
    add_saturating(sector.trees, shorter.sectors[line].trees);
  };
  RuledFusions ruled(symmetry);
  const auto add_ruled_runs = [&](int32_t choice, int32_t line) {
    for (const auto& [part, copies] : ruled.channels(shorter.label(line), leg.labels[choice])) {
      if (copies > kMaxRuns - std::ssize(level.runs)) check_fusions(kMaxRuns);
      symmetry.set_ruled_part(label, part);
      for (int64_t copy = 0; copy < copies; ++copy) add_run(choice, line);
    }
  };
  for (int32_t choice = 0; choice < leg.labels.size(); ++choice) {
    for (int32_t line = 0; line < lines; ++line) {
      level.first_runs.push_back(static_cast<int32_t>(level.runs.size()));
      const Label left = shorter.label(line), right = leg.labels[choice];
      symmetry.first_channel(left, right, label);
      do {
        symmetry.is_ruled() ? add_ruled_runs(choice, line) : add_run(choice, line);
      } while (!symmetry.spins.empty() && symmetry.next_channel(left, right, label));
    }
  }
  level.first_runs.push_back(static_cast<int32_t>(level.runs.size()));
  place_runs(level, shorter, leg);
  return level;
}

}  // namespace

void check_fusions(int64_t count) {
  if (count > kMaxFusions)
    reject("A ProductSpace has over ", kMaxFusions, " fusion trees. Fuse some legs, or drop some sectors.");
}

LabelSet::LabelSet(size_t width, size_t expected)
    : labels_(width), slots_(std::bit_ceil(2 * expected + 2), -1) {
  labels_.reserve(expected);
}

size_t LabelSet::slot_of(Label label) const {
  uint64_t hash = 0;
  for (const int64_t entry : label) hash = (std::rotl(hash, 23) + entry) * 0x9e3779b97f4a7c15;
  const auto holds_label = [&](int32_t number) {
    const Label held = labels_[number];
    for (size_t place = 0; place < label.size(); ++place) {
      if (held[place] != label[place]) return false;
    }
    return true;
  };
  size_t slot = hash >> (64 - std::countr_zero(slots_.size()));
  while (slots_[slot] >= 0 && !holds_label(slots_[slot])) slot = (slot + 1) & (slots_.size() - 1);
  return slot;
}

int32_t LabelSet::add(Label label) {
  int32_t& slot = slots_[slot_of(label)];
  if (slot >= 0) return slot;
  slot = labels_.size();
  labels_.append(label);
  if (2 * labels_.size() > std::ssize(slots_)) {
    slots_.assign(4 * slots_.size(), -1);
    for (int32_t number = 0; number < labels_.size(); ++number) slots_[slot_of(labels_[number])] = number;
  }
  return labels_.size() - 1;
}

int32_t Level::copy(int32_t run) const {
  int32_t first = run;
  while (first > 0 && runs[first - 1].coupled == runs[run].coupled &&
         runs[first - 1].line == runs[run].line && runs[first - 1].choice == runs[run].choice)
    --first;
  return run - first;
}

Fusion::Fusion(std::shared_ptr<const Symmetry> given_symmetry,
               std::vector<std::shared_ptr<const Leg>> given_legs)
    : symmetry(std::move(given_symmetry)), legs(std::move(given_legs)) {
  if (legs.size() > kMaxLegs)
    reject("A ProductSpace has at most ", kMaxLegs, " legs, got ", legs.size(), ". Fuse some.");
  levels.reserve(legs.size() + 1);
  levels.push_back({LabelSet(symmetry->width(), 1), {{1, 1, -1}}, {}, {}});
  std::vector<int64_t> unit(symmetry->width());
  symmetry->set_ruled_part(unit, symmetry->rules.unit);
  levels[0].labels.add(unit);
  for (const auto& leg : legs) {
    if (leg->symmetry->moduli != symmetry->moduli || leg->symmetry->spins != symmetry->spins ||
        leg->symmetry->rules.name != symmetry->rules.name)
      reject("The legs of a ProductSpace have different symmetries. Use one for all.");
    levels.push_back(next_level(levels.back(), *leg));
  }
}

size_t Fusion::bytes() const {
  size_t total = sizeof(Fusion);
  for (const Level& level : levels) {
    total += 2 * sizeof(Level) + level.labels.bytes() + level.sectors.capacity() * sizeof(Sector) +
             level.runs.capacity() * sizeof(Run) + level.first_runs.capacity() * sizeof(int32_t);
  }
  return total;
}

}  // namespace tensor0::symmetry
