// The labels of a product of symmetries, and the legs that are graded by them. Zn, U(1), SU(2) and fermion
// parity are built in. All other components together are the ruled part, which is known only by its Rules.
//
// Read this folder in the order sectors, fusion, packing, recoupling, moves.
//
// Two orders. The order of sectors is that of a packed array, and changes when charges shift, since it puts
// small charges first. So everything here is numbered in a canonical order instead, which no shift of a leg's
// U(1) charges changes, and the order of sectors decides only offsets.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tensor0::symmetry {

using Label = std::span<const int64_t>;

inline constexpr int64_t kMaxCharge = (int64_t{1} << 62) - 1;
inline constexpr size_t kMaxLegs = 64;

// Labels of one width, one after another.
class Labels {
 public:
  explicit Labels(size_t width) : width_(width) {}

  int32_t size() const { return size_; }
  Label operator[](size_t index) const { return {entries_.data() + index * width_, width_}; }
  size_t bytes() const { return entries_.capacity() * sizeof(int64_t); }

  void reserve(size_t count) { entries_.reserve(count * width_); }
  void append(Label label) {
    for (const int64_t entry : label) entries_.push_back(entry);
    ++size_;
  }

 private:
  size_t width_;
  int32_t size_ = 0;
  std::vector<int64_t> entries_;
};

// The entries of a label that belong to the ruled part.
using RuledLabel = std::vector<int64_t>;

struct Rules {
  // Each sector of a fusion, with its multiplicity.
  using Channels = std::vector<std::pair<RuledLabel, int64_t>>;

  std::string name;  // Equal names mean equal rules.
  std::vector<size_t> places;
  RuledLabel unit;
  std::function<RuledLabel(const RuledLabel&)> dual;
  std::function<Channels(const RuledLabel&, const RuledLabel&)> fuse;
};

class Symmetry {
 public:
  // The modulus of each entry of a label, which is 0 unless it is cyclic, and the places of the spins and
  // the parities.
  Symmetry(std::vector<int64_t> moduli, std::vector<size_t> spins, std::vector<size_t> parities, Rules rules);

  const std::vector<int64_t> moduli;
  const std::vector<size_t> spins, parities;
  const Rules rules;

  size_t width() const { return moduli.size(); }
  bool is_u1(size_t place) const { return is_u1_[place]; }
  bool is_ruled() const { return !rules.places.empty(); }
  // Whether every fusion is known to have one channel.
  bool is_abelian() const { return spins.empty() && !is_ruled(); }

  RuledLabel ruled_part(Label label) const;
  bool has_ruled_part(Label label, const RuledLabel& part) const;
  // Refuses a part of the wrong width, or out of range.
  void set_ruled_part(std::span<int64_t> label, const RuledLabel& part) const;

  // Refuses a label that is out of range.
  void check(Label label) const;
  void take_dual(std::span<int64_t> label) const;
  // The indices of `labels` in the order of sectors.
  std::vector<int32_t> sorted(const Labels& labels) const;

  // The channels of the built-in components are numbered with the last spin running fastest.
  void first_channel(Label left, Label right, std::span<int64_t> coupled) const;
  // Steps `coupled` to the next channel, and says whether there is one.
  bool next_channel(Label left, Label right, std::span<int64_t> coupled) const;

 private:
  std::vector<char> is_u1_;
};

// A graded vector space. A choice is the index of one of its sectors in the canonical order, which a leg and
// its dual share.
struct Leg {
  // `given` and `counts` are in the order of sectors.
  Leg(std::shared_ptr<const Symmetry> symmetry, const Labels& given, std::span<const int64_t> counts);
  Leg dual() const;

  std::shared_ptr<const Symmetry> symmetry;
  Labels labels;
  std::vector<int64_t> degeneracies;
  std::vector<int32_t> order;  // The choices as they are stored.
  bool is_dual = false;
};

}  // namespace tensor0::symmetry
