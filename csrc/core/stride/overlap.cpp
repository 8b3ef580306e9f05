#include "core/stride/overlap.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/stride/partition.h"

namespace tensor0::stride {
namespace {

constexpr int64_t kMaxStepsPerSearch = 1 << 22;
constexpr int64_t kMaxStepsPerLayout = 1 << 28;

// Looks for indices with sum of i * stride = target. Two footprints meet when the steps of both, the
// second's taken from its last address down, add up to the distance from the first's start to that address.
class Search {
 public:
  Search(const Footprint& a, const Footprint& b, int64_t& allowance) : allowance_(allowance) {
    for (size_t i = 0, j = 0; i < a.steps.size() || j < b.steps.size();) {
      const bool from_a = j == b.steps.size() || (i < a.steps.size() && a.steps[i] > b.steps[j]);
      const Footprint::Step step = from_a ? a.steps[i++] : b.steps[j++];
      if (levels_.empty() || levels_.back().stride != step.stride) levels_.push_back({step.stride, 0, 0, 0});
      levels_.back().most += step.size - 1;
    }
    levels_.push_back({0, 0, 0, 0});
    for (size_t k = levels_.size() - 1; k-- > 0;) {
      levels_[k].reach = levels_[k + 1].reach + levels_[k].most * levels_[k].stride;
      levels_[k].divisor = std::gcd(levels_[k + 1].divisor, levels_[k].stride);
    }
  }

  bool may_reach(int64_t target, size_t depth = 0) {
    const Level& level = levels_[depth];
    if (--allowance_ < 0 || target == 0) return true;
    if (target < 0 || target > level.reach || target % level.divisor != 0) return false;
    const int64_t rest = levels_[depth + 1].reach;
    for (int64_t i = std::min(level.most, target / level.stride); i >= 0 && target - i * level.stride <= rest;
         --i) {
      if (may_reach(target - i * level.stride, depth + 1)) return true;
    }
    return false;
  }

 private:
  // `reach` and `divisor` cover this level and those after it.
  struct Level {
    int64_t stride, most, reach, divisor;
  };
  std::vector<Level> levels_;
  int64_t& allowance_;
};

bool may_intersect_within(const Footprint& a, const Footprint& b, int64_t& total_allowance) {
  if (a.last() < b.offset || b.last() < a.offset) return false;
  const int64_t granted = std::min(total_allowance, kMaxStepsPerSearch);
  int64_t allowance = granted;
  const bool found = Search(a, b, allowance).may_reach(b.last() - a.offset);
  constexpr int64_t kStepsToSetUp = 8;
  total_allowance -= granted - allowance + kStepsToSetUp;
  return found;
}

// Joins footprints that meet. Comparing all pairs would be quadratic, so they are first told apart by their
// ranges, and then by their ranges modulo a stride: for the blocks of a matrix, by rows and then by columns.
class Joiner {
 public:
  explicit Joiner(const std::vector<Footprint>& footprints)
      : footprints_(footprints), parents_(footprints.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    std::vector<Shadow> shadows;
    for (int32_t index = 0; index < std::ssize(footprints); ++index) {
      shadows.push_back({index, 0, footprints[index].offset, footprints[index].last()});
    }
    separate(shadows);
  }

  int32_t root(int32_t index) {
    while (parents_[index] != index) index = parents_[index] = parents_[parents_[index]];
    return index;
  }

  std::optional<std::pair<int32_t, int32_t>> clash;

 private:
  // A footprint modulo its `dropped` outer strides. Footprints whose shadows are apart are apart.
  struct Shadow {
    int32_t index;
    size_t dropped;
    int64_t first, last;
  };

  void separate(std::span<Shadow> shadows, int depth = 0) {
    std::ranges::sort(shadows, {}, &Shadow::first);
    for (size_t begin = 0, end; begin < shadows.size(); begin = end) {
      int64_t last = shadows[begin].last;
      for (end = begin + 1; end < shadows.size() && shadows[end].first <= last; ++end)
        last = std::max(last, shadows[end].last);
      const auto cluster = shadows.subspan(begin, end - begin);
      if (cluster.size() == 1) continue;
      depth < kMaxRank&& wrap(cluster) ? separate(cluster, depth + 1) : compare_pairs(cluster);
    }
  }

  // Takes the cluster modulo its largest stride, unless that would cut a shadow in two.
  bool wrap(std::span<Shadow> cluster) const {
    int64_t pitch = 1;
    for (const Shadow& shadow : cluster) {
      const auto& steps = footprints_[shadow.index].steps;
      if (shadow.dropped < steps.size()) pitch = std::max(pitch, steps[shadow.dropped].stride);
    }
    std::vector<Shadow> wrapped;
    for (Shadow shadow : cluster) {
      const auto& steps = footprints_[shadow.index].steps;
      int64_t reach = shadow.last - shadow.first;
      if (shadow.dropped < steps.size() && steps[shadow.dropped].stride == pitch)
        reach -= (steps[shadow.dropped++].size - 1) * pitch;
      shadow.first = (shadow.first - cluster.front().first) % pitch;
      shadow.last = shadow.first + reach;
      if (pitch == 1 || shadow.last >= pitch) return false;
      wrapped.push_back(shadow);
    }
    std::ranges::copy(wrapped, cluster.begin());
    return true;
  }

  void compare_pairs(std::span<Shadow> cluster) {
    const auto footprint = [&](const Shadow& shadow) -> const Footprint& {
      return footprints_[shadow.index];
    };
    std::ranges::sort(cluster, {}, [&](const Shadow& shadow) { return footprint(shadow).offset; });
    for (size_t i = 0; i < cluster.size(); ++i) {
      const int64_t last = footprint(cluster[i]).last();
      for (size_t j = i + 1; j < cluster.size() && footprint(cluster[j]).offset <= last; ++j) {
        if (--allowance_ < 0) {  // Joining too much costs speed, or a refusal, and never a wrong result.
          for (const Shadow& shadow : cluster.subspan(1)) join(cluster[0].index, shadow.index);
          return;
        }
        if (root(cluster[i].index) == root(cluster[j].index)) continue;
        if (may_intersect_within(footprint(cluster[i]), footprint(cluster[j]), allowance_))
          join(cluster[i].index, cluster[j].index);
      }
    }
  }

  void join(int32_t a, int32_t b) {
    if (!clash) clash = {a, b};
    parents_[root(a)] = root(b);
  }

  const std::vector<Footprint>& footprints_;
  std::vector<int32_t> parents_;
  int64_t allowance_ = kMaxStepsPerLayout;
};

Destinations find_destinations(const Layout& layout) {
  Destinations found;
  std::map<Footprint, int32_t> numbers;
  std::vector<Footprint> footprints;
  std::vector<int32_t> first_records;
  std::vector<std::pair<int32_t, int32_t>> writers;  // A record and its footprint.
  int64_t covered = 0;
  for (int32_t index = 0; index < std::ssize(layout.records); ++index) {
    const Record& record = layout.records[index];
    if (record.volume() == 0) continue;
    const auto [entry, is_new] = numbers.emplace(Footprint::of_destination(record), footprints.size());
    if (is_new) {
      footprints.push_back(entry->first);
      first_records.push_back(index);
      covered += volume_of(record.kept());
    } else if (!found.clash) {
      found.clash = {first_records[entry->second], index};
    }
    writers.emplace_back(index, entry->second);
  }

  Joiner joiner(footprints);
  if (!found.clash && joiner.clash)
    found.clash = std::minmax(first_records[joiner.clash->first], first_records[joiner.clash->second]);
  found.covers_all = !joiner.clash && covered == layout.dst_size;
  std::vector<int32_t> group_of_root(footprints.size(), -1);
  for (const auto& [record, footprint] : writers) {
    const int32_t root = joiner.root(footprint);
    if (group_of_root[root] < 0) {
      group_of_root[root] = static_cast<int32_t>(found.groups.size());
      found.groups.push_back({{}, true});
    }
    Destination& group = found.groups[group_of_root[root]];
    group.records.push_back(record);
    group.is_uniform &= footprint == root;
  }
  return found;
}

}  // namespace

Footprint Footprint::of(int64_t offset, std::vector<Step> steps) {
  std::erase_if(steps, [](const Step& step) { return step.size == 1 || step.stride == 0; });
  std::ranges::sort(steps, std::greater());
  Footprint footprint{offset, {}};
  for (const Step& step : steps) {
    if (!footprint.steps.empty() && footprint.steps.back().stride == step.stride * step.size) {
      footprint.steps.back() = {step.stride, footprint.steps.back().size * step.size};
    } else {
      footprint.steps.push_back(step);
    }
  }
  return footprint;
}

Footprint Footprint::of_destination(const Record& record) {
  std::vector<Step> steps;
  for (const Axis& axis : record.kept()) steps.push_back({axis.dst, axis.size});
  return of(record.dst_offset, std::move(steps));
}

int64_t Footprint::last() const {
  int64_t address = offset;
  for (const Step& step : steps) address += (step.size - 1) * step.stride;
  return address;
}

bool may_intersect(const Footprint& a, const Footprint& b) {
  int64_t allowance = kMaxStepsPerSearch;
  return may_intersect_within(a, b, allowance);
}

const Destinations& destinations(const Layout& layout) {
  return layout.memo<Destinations>({}, [&] { return find_destinations(layout); });
}

void declare_partition(const Layout& layout, std::span<const int32_t> part_of, int64_t parts) {
  layout.memo<Destinations>({}, [&] {
    Destinations known;
    known.groups.reserve(parts);
    std::vector<int32_t> group_of_part(parts, -1);
    for (int32_t record = 0; record < std::ssize(part_of); ++record) {
      int32_t& group = group_of_part[part_of[record]];
      if (group < 0) {
        group = static_cast<int32_t>(known.groups.size());
        known.groups.push_back({{}, true});
      } else if (!known.clash) {
        known.clash = {known.groups[group].records.front(), record};
      }
      known.groups[group].records.push_back(record);
    }
    known.covers_all = std::ssize(known.groups) == parts;
    return known;
  });
}

}  // namespace tensor0::stride
