// Where the blocks and the subblocks of a map lie in its packed array.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "core/symmetry/fusion.h"

namespace tensor0::symmetry {

// Indices of the codomain and the domain, wherever there is one thing for each.
inline constexpr size_t kRows = 0, kColumns = 1;

// The matrix of one coupled sector.
struct Block {
  int32_t sectors[2];  // Its number in the fusion of each side.
  int64_t offset, rows, columns;
};

struct Packing {
  Packing(std::shared_ptr<const Fusion> codomain, std::shared_ptr<const Fusion> domain);

  const std::shared_ptr<const Fusion> sides[2];
  std::vector<Block> blocks;
  std::vector<int32_t> order;        // The blocks as they are stored.
  std::vector<int32_t> block_of[2];  // For each coupled sector of a side, its block or -1.
  int64_t size = 0;                  // It saturates at the largest int64_t.

  const Symmetry& symmetry() const { return *sides[kRows]->symmetry; }
  size_t numout() const { return sides[kRows]->legs.size(); }
  size_t numind() const { return numout() + sides[kColumns]->legs.size(); }
  const Leg& leg(size_t index) const {
    return index < numout() ? *sides[kRows]->legs[index] : *sides[kColumns]->legs[index - numout()];
  }
  Label label(const Block& block) const { return sides[kRows]->coupled().label(block.sectors[kRows]); }
  size_t bytes() const;
};

// What one leg of a tree is to the ruled part: its label, what the legs up to it fuse to, and which copy of
// that sector they give.
struct RuledVertex {
  RuledLabel leg, coupled;
  int32_t copy;
};
using RuledTree = std::vector<RuledVertex>;

// Says that the rules have given trees that their own fusions do not have.
[[noreturn]] void refuse_rules(const Symmetry& symmetry);

// The trees of one side that belong to a block, listed block by block. It refers to its packing.
class Trees {
 public:
  // With `is_turned`, the packed array holds each block column by column.
  Trees(const Packing& packing, size_t side, bool is_turned);

  // One leg of a tree, and the axis that it gives each subblock of the tree.
  struct Vertex {
    int32_t choice, coupled;  // `coupled` is the sector that the legs up to this one fuse to.
    int32_t run;
    int64_t size, stride;
  };

  const Fusion& fusion;

  size_t legs() const { return legs_; }
  int32_t size() const { return firsts_.back(); }
  int32_t first(int32_t block) const { return firsts_[block]; }
  int32_t count(int32_t block) const { return firsts_[block + 1] - firsts_[block]; }
  int32_t block(int32_t tree) const { return blocks_[tree]; }
  std::span<const Vertex> vertices(int32_t tree) const { return {vertices_.data() + tree * legs_, legs_}; }
  // The offset of a subblock is the sum of those of its two trees.
  int64_t offset(int32_t tree) const { return offsets_[tree]; }
  // What the first `count` legs fuse to.
  Label line(int32_t tree, size_t count) const {
    return fusion.levels[count].label(count ? vertices(tree)[count - 1].coupled : 0);
  }

  int32_t copy(int32_t tree, size_t leg) const {
    return fusion.levels[leg + 1].copy(vertices(tree)[leg].run);
  }
  RuledTree ruled_part(int32_t tree) const;

  // The tree in which leg k has the choice `choice(k)`, the first k legs fuse to the spins
  // `spin(component, k)`, and the ruled part is `ruled`, if there is one. The built-in components must belong
  // to one of these trees. A ruled part that does not is refused.
  int32_t find(auto choice, auto spin, const RuledTree* ruled) const {
    const std::vector<size_t>& spins = fusion.symmetry->spins;
    int32_t sector = 0;
    int64_t number = 0;
    for (size_t leg = 0; leg < legs_; ++leg) {
      const Level &shorter = fusion.levels[leg], &level = fusion.levels[leg + 1];
      const int32_t chosen = choice(leg);
      int64_t channel = 0, channels = 1;
      for (size_t component = 0; component < spins.size(); ++component) {
        const int64_t a = shorter.label(sector)[spins[component]];
        const int64_t b = fusion.legs[leg]->labels[chosen][spins[component]];
        channel = channel * (std::min(a, b) + 1) + (spin(component, leg + 1) - std::abs(a - b)) / 2;
        channels *= std::min(a, b) + 1;
      }
      const int32_t* const first = &level.first_runs[chosen * shorter.sectors.size() + sector];
      const int64_t width = ruled ? (first[1] - first[0]) / channels : 1;
      const std::span<const Run> runs(level.runs.data() + *first + channel * width, width);
      const Run& run = ruled ? ruled_run(level, runs, ruled->at(leg)) : runs[0];
      sector = run.coupled;
      number += run.first_tree;
    }
    if (block_of_[sector] < 0) refuse_rules(*fusion.symmetry);
    return firsts_[block_of_[sector]] + static_cast<int32_t>(number);
  }

 private:
  const Run& ruled_run(const Level& level, std::span<const Run> runs, const RuledVertex& vertex) const;
  void list(size_t legs, int32_t sector, int64_t tree, int64_t offset, int64_t stride, Vertex* path);

  const size_t legs_;
  const std::vector<int32_t>& block_of_;
  std::vector<int32_t> firsts_, blocks_;
  std::vector<int64_t> offsets_;
  std::vector<Vertex> vertices_;
};

// A row tree and a column tree of one block.
struct Pair {
  int32_t row, column;
};

// The subblocks of a map: one for each pair of trees.
class Subblocks {
  // For each block and one more, the number of its first pair. It comes first, to refuse too many in time.
  const std::vector<int32_t> first_pairs_;

 public:
  explicit Subblocks(const Packing& packing, bool is_turned = false);

  const Packing& packing;
  const Trees rows, columns;

  int32_t size() const { return first_pairs_.back(); }
  int32_t number(Pair pair) const {
    const int32_t block = rows.block(pair.row);
    return first_pairs_[block] + (pair.row - rows.first(block)) * columns.count(block) + pair.column -
           columns.first(block);
  }
  int64_t offset(Pair pair) const { return rows.offset(pair.row) + columns.offset(pair.column); }
  const Trees::Vertex& vertex(Pair pair, size_t leg) const {
    return leg < rows.legs() ? rows.vertices(pair.row)[leg]
                             : columns.vertices(pair.column)[leg - rows.legs()];
  }
  Label label(Pair pair, size_t leg) const { return packing.leg(leg).labels[vertex(pair, leg).choice]; }

  // All pairs, in the order of their numbers.
  std::vector<Pair> pairs() const;
  // All pairs by their blocks as they are stored, then by rows, and then by columns.
  std::vector<Pair> stored_pairs() const;
};

}  // namespace tensor0::symmetry
