#include "core/symmetry/packing.h"

#include <limits>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0::symmetry {
namespace {

int64_t trees_of(const Packing& packing, const Block& block, size_t side) {
  return packing.sides[side]->coupled().sectors[block.sectors[side]].trees;
}

std::vector<int32_t> first_pairs_of(const Packing& packing) {
  std::vector<int32_t> firsts(packing.blocks.size() + 1);
  for (size_t index = 0; index < packing.blocks.size(); ++index) {
    const Block& block = packing.blocks[index];
    const int64_t pairs =
        saturating_product(trees_of(packing, block, kRows), trees_of(packing, block, kColumns));
    check_fusions(pairs);
    check_fusions(firsts[index + 1] = firsts[index] + static_cast<int32_t>(pairs));
  }
  return firsts;
}

}  // namespace

Packing::Packing(std::shared_ptr<const Fusion> codomain, std::shared_ptr<const Fusion> domain)
    : sides{std::move(codomain), std::move(domain)} {
  const Level &above = sides[kRows]->coupled(), &below = sides[kColumns]->coupled();
  block_of[kRows].assign(above.sectors.size(), -1);
  block_of[kColumns].assign(below.sectors.size(), -1);
  Labels labels(symmetry().width());
  blocks.reserve(std::min(above.sectors.size(), below.sectors.size()));
  labels.reserve(blocks.capacity());
  for (int32_t row = 0; row < std::ssize(above.sectors); ++row) {
    const int32_t column = below.labels.find(above.label(row));
    if (column < 0) continue;
    block_of[kRows][row] = block_of[kColumns][column] = labels.size();
    labels.append(above.label(row));
    blocks.push_back({{row, column}, 0, above.sectors[row].degeneracy, below.sectors[column].degeneracy});
  }
  order = symmetry().sorted(labels);
  for (const int32_t index : order) {
    Block& block = blocks[index];
    block.offset = size;
    if (__builtin_add_overflow(size, saturating_product(block.rows, block.columns), &size))
      size = std::numeric_limits<int64_t>::max();
  }
}

size_t Packing::bytes() const {
  const size_t numbers = order.size() + block_of[kRows].size() + block_of[kColumns].size();
  return 2 * sizeof(Packing) + blocks.capacity() * sizeof(Block) + numbers * sizeof(int32_t) +
         sides[kRows]->bytes() + sides[kColumns]->bytes();
}

void refuse_rules(const Symmetry& symmetry) {
  reject("The rules of ", symmetry.rules.name,
         " contradict one another, as moving legs shows. Check their fusions, duals and F symbols.");
}

Trees::Trees(const Packing& packing, size_t side, bool is_turned)
    : fusion(*packing.sides[side]),
      legs_(fusion.legs.size()),
      block_of_(packing.block_of[side]),
      firsts_(packing.blocks.size() + 1) {
  for (size_t index = 0; index < packing.blocks.size(); ++index)
    firsts_[index + 1] =
        firsts_[index] + static_cast<int32_t>(trees_of(packing, packing.blocks[index], side));
  blocks_.resize(size());
  offsets_.resize(size());
  vertices_.resize(size() * legs_);
  Vertex path[kMaxLegs];
  for (int32_t index = 0; index < std::ssize(packing.blocks); ++index) {
    const Block& block = packing.blocks[index];
    std::fill_n(blocks_.begin() + first(index), count(index), index);
    const int64_t row_pitch = is_turned ? 1 : block.columns, column_pitch = is_turned ? block.rows : 1;
    list(legs_, block.sectors[side], first(index), side == kRows ? block.offset : 0,
         side == kRows ? row_pitch : column_pitch, path);
  }
}

RuledTree Trees::ruled_part(int32_t tree) const {
  const Symmetry& symmetry = *fusion.symmetry;
  RuledTree part;
  for (size_t leg = 0; leg < legs_; ++leg) {
    part.push_back({symmetry.ruled_part(fusion.legs[leg]->labels[vertices(tree)[leg].choice]),
                    symmetry.ruled_part(line(tree, leg + 1)), copy(tree, leg)});
  }
  return part;
}

const Run& Trees::ruled_run(const Level& level, std::span<const Run> runs, const RuledVertex& vertex) const {
  int32_t copy = 0;
  for (const Run& run : runs) {
    if (fusion.symmetry->has_ruled_part(level.label(run.coupled), vertex.coupled) && copy++ == vertex.copy)
      return run;
  }
  refuse_rules(*fusion.symmetry);
}

// Lists, from number `tree` on, the trees whose first `legs` legs fuse to `sector` and that go on as `path`.
void Trees::list(size_t legs, int32_t sector, int64_t tree, int64_t offset, int64_t stride, Vertex* path) {
  if (legs == 0) {
    offsets_[tree] = offset;
    for (size_t leg = 0; leg < legs_; ++leg) vertices_[tree * legs_ + leg] = path[leg];
    return;
  }
  const Level& level = fusion.levels[legs];
  for (int32_t index = level.sectors[sector].last_run; index >= 0; index = level.runs[index].earlier) {
    const Run& run = level.runs[index];
    const int64_t size = fusion.legs[legs - 1]->degeneracies[run.choice];
    path[legs - 1] = {run.choice, sector, index, size, stride};
    list(legs - 1, run.line, tree + run.first_tree, offset + run.start * stride, stride * size, path);
  }
}

Subblocks::Subblocks(const Packing& packing, bool is_turned)
    : first_pairs_(first_pairs_of(packing)),
      packing(packing),
      rows(packing, kRows, is_turned),
      columns(packing, kColumns, is_turned) {}

std::vector<Pair> Subblocks::pairs() const {
  std::vector<Pair> all;
  all.reserve(size());
  for (int32_t row = 0; row < rows.size(); ++row) {
    const int32_t block = rows.block(row);
    for (int32_t column = columns.first(block); column < columns.first(block + 1); ++column)
      all.push_back({row, column});
  }
  return all;
}

std::vector<Pair> Subblocks::stored_pairs() const {
  std::vector<Pair> all = pairs();
  std::ranges::sort(all, {},
                    [&](Pair pair) { return std::pair(rows.offset(pair.row), columns.offset(pair.column)); });
  return all;
}

}  // namespace tensor0::symmetry
