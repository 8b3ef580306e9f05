#include "core/symmetry/moves.h"

#include <numeric>

#include "core/stride/partition.h"
#include "core/token_writer.h"

namespace tensor0::symmetry {
namespace {

using stride::Axis;
using stride::Layout;
using stride::Record;

// The version of the text of products in which the blocks ascend in all three storages.
constexpr int64_t kAscendingProducts = 1;

// A record for each term, whose axis k is `axis_of(term, k)`.
std::vector<Record> records_of(const Subblocks& source, const Subblocks& target, const Terms& terms,
                               size_t rank, auto axis_of) {
  std::vector<Record> records;
  records.reserve(terms.size());
  Axis axes[kMaxLegs];
  for (const Term& term : terms) {
    size_t count = 0;
    for (size_t k = 0; k < rank; ++k) {
      axes[count] = axis_of(term, k);
      count += axes[count].size > 1;
    }
    records.push_back({source.offset(term.source), target.offset(term.target),
                       std::vector<Axis>(axes, axes + count), 0, std::ssize(records)});
  }
  return records;
}

std::vector<std::complex<double>> coefficients_of(const Terms& terms) {
  if (std::ranges::all_of(terms, [](const Term& term) { return term.share == 1.0; })) return {};
  std::vector<std::complex<double>> shares(terms.size());
  std::ranges::transform(terms, shares.begin(), &Term::share);
  return shares;
}

bool stays(const Record& record) {
  return record.src_offset == record.dst_offset &&
         std::ranges::all_of(record.axes, [](const Axis& axis) { return axis.src == axis.dst; });
}

// Leg i of the target is leg legs[i] of the source.
std::optional<Move> rearranging(const Subblocks& source, const Subblocks& target, const Terms& terms,
                                const std::vector<size_t>& legs) {
  if (source.packing.size != target.packing.size || std::ssize(terms) < source.size())
    refuse_rules(source.packing.symmetry());
  std::vector<Record> records =
      records_of(source, target, terms, legs.size(), [&](const Term& term, size_t k) {
        const Trees::Vertex& written = target.vertex(term.target, k);
        return Axis{written.size, source.vertex(term.source, legs[k]).stride, written.stride};
      });
  std::vector<std::complex<double>> coefficients = coefficients_of(terms);
  if (coefficients.empty() && std::ranges::all_of(records, stays)) return std::nullopt;
  const int64_t count = std::ssize(terms), size = source.packing.size;
  auto layout = std::make_shared<const Layout>(std::move(records), size, size, count);
  std::vector<int32_t> written(count);
  std::ranges::transform(terms, written.begin(),
                         [&](const Term& term) { return target.number(term.target); });
  declare_partition(*layout, written, target.size());
  return Move{remember_layout(std::move(layout)), count, std::move(coefficients), count > source.size()};
}

}  // namespace

std::optional<Move> permutation_move(const Packing& source, const Packing& target,
                                     const Permutation& permutation, bool is_turned, const ExchangeRule& rule,
                                     const RuledMove& ruled) {
  const Subblocks before(source, is_turned), after(target);
  return rearranging(before, after, *permutation_terms(before, after, permutation, rule, ruled),
                     permutation.legs);
}

std::optional<Move> flip_move(const Packing& source, const Packing& target, const std::vector<size_t>& legs,
                              bool is_inverse, const RuledMove& ruled) {
  const Subblocks before(source), after(target);
  std::vector<size_t> unmoved(source.numind());
  std::iota(unmoved.begin(), unmoved.end(), 0);
  return rearranging(before, after, *flip_terms(before, after, legs, is_inverse, ruled), unmoved);
}

Move trace_move(const Packing& source, const Packing& target, const RuledMove& ruled) {
  const Subblocks before(source), after(target);
  const auto terms = trace_terms(before, after, ruled);
  const size_t kept = target.numind(), rows = target.numout(), joined = source.numout() - rows;
  // The kept legs come first. A joined pair of legs is one axis, along their diagonal.
  std::vector<Record> records =
      records_of(before, after, *terms, kept + joined, [&](const Term& term, size_t k) {
        if (k < kept) {
          const Trees::Vertex& read = before.vertex(term.source, k < rows ? k : k + joined);
          return Axis{read.size, read.stride, after.vertex(term.target, k).stride};
        }
        const Trees::Vertex& above = before.vertex(term.source, rows + k - kept);
        return Axis{above.size, above.stride + before.vertex(term.source, joined + k).stride, 0};
      });
  const int64_t count = std::ssize(records);
  return {
      remember_layout(std::make_shared<const Layout>(std::move(records), source.size, target.size, count)),
      count, coefficients_of(*terms), true};
}

// Equal sides number their sectors alike, so no label is looked at.
std::string composition_text(const Packing& left, const Packing& right, const Packing& target,
                             bool is_left_turned, bool is_right_turned) {
  const auto partner_of = [&](int32_t index) {
    return right.block_of[kRows].at(left.blocks[index].sectors[kColumns]);
  };
  TokenWriter text("tensor0-products");
  text.append(kAscendingProducts, left.size, right.size, target.size, int{is_left_turned},
              int{is_right_turned},
              std::ranges::count_if(left.order, [&](int32_t index) { return partner_of(index) >= 0; }));
  for (const int32_t index : left.order) {
    if (partner_of(index) < 0) continue;
    const Block &first = left.blocks[index], &second = right.blocks[partner_of(index)];
    const Block& result = target.blocks.at(target.block_of[kRows].at(first.sectors[kRows]));
    text.start_line(first.rows, second.columns, first.columns, first.offset, second.offset, result.offset);
  }
  return std::move(text).finish();
}

}  // namespace tensor0::symmetry
