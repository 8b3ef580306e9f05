// All fusion trees of the legs on one side of a map, counted without listing them.
#pragma once

#include "core/symmetry/sectors.h"

namespace tensor0::symmetry {

inline constexpr int64_t kMaxFusions = 1 << 20;

// Refuses more than kMaxFusions trees, or pairs of trees.
void check_fusions(int64_t count);

// Numbers labels in the order in which they are first added.
class LabelSet {
 public:
  LabelSet(size_t width, size_t expected);

  const Labels& labels() const { return labels_; }
  size_t bytes() const { return labels_.bytes() + slots_.size() * sizeof(int32_t); }

  int32_t add(Label label);
  // Gives -1 for a label that was never added.
  int32_t find(Label label) const { return slots_[slot_of(label)]; }

 private:
  size_t slot_of(Label label) const;

  Labels labels_;
  std::vector<int32_t> slots_;  // A hash table of numbers, at most half full.
};

// The trees that share the last leg's choice, the sector of the legs before it, and the coupled sector. A
// fusion with a multiplicity has a run for each copy of its sector, one after another.
struct Run {
  int32_t choice, line, coupled;
  int32_t earlier;     // The previous run with this coupled sector, or -1.
  int64_t first_tree;  // Among the trees of the coupled sector, in the canonical order.
  int64_t start;       // Its first row among those of the coupled sector, as they are stored.
};

// Counts saturate at the largest int64_t.
struct Sector {
  int64_t trees = 0, degeneracy = 0;
  int32_t last_run = -1;
};

// What the first few legs fuse to.
struct Level {
  LabelSet labels;
  std::vector<Sector> sectors;
  std::vector<Run> runs;
  // By choice and then by line, and one more. A run for each channel follows, the ruled part's fastest.
  std::vector<int32_t> first_runs;

  Label label(int32_t sector) const { return labels.labels()[sector]; }
  // Which copy of its coupled sector a run is.
  int32_t copy(int32_t run) const;
};

// Legs fuse from left to right.
struct Fusion {
  Fusion(std::shared_ptr<const Symmetry> symmetry, std::vector<std::shared_ptr<const Leg>> legs);

  const std::shared_ptr<const Symmetry> symmetry;
  const std::vector<std::shared_ptr<const Leg>> legs;
  std::vector<Level> levels;  // Of the first 0, 1, 2, ... legs.

  const Level& coupled() const { return levels.back(); }
  size_t bytes() const;
};

}  // namespace tensor0::symmetry
