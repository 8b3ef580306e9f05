// Layouts: validated, prepared once, and shared by both devices. docs/operators.md describes their text.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/memos.h"

namespace tensor0::stride {

inline constexpr int64_t kLayoutVersion = 1;
inline constexpr int64_t kMaxRank = 64;
inline constexpr int64_t kMaxRecords = 1 << 22;
// Of a storage, and of the elements of all records together.
inline constexpr int64_t kMaxSize = int64_t{1} << 48;

struct Axis {
  int64_t size, src, dst;
};

int64_t volume_of(std::span<const Axis> axes);

// Once prepared, axes run from outermost to innermost and none has length 1. First come the kept axes, with
// positive destination strides, which nest if a primitive is to write there. The fibre follows, with
// destination strides of 0 and source strides that are not negative. An empty record is one axis of length 0.
struct Record {
  int64_t src_offset = 0, dst_offset = 0;
  std::vector<Axis> axes;
  uint64_t reduced = 0;     // A bit for each axis that reduce_axes names.
  int64_t coefficient = 0;  // Which coefficient is its own.

  bool is_reduced(size_t axis) const { return reduced >> axis & 1; }
  int64_t volume() const { return volume_of(axes); }
  std::span<const Axis> kept() const;
  std::span<const Axis> fibre() const { return std::span(axes).subspan(kept().size()); }
};

// Whether the axes with a non-zero `side` stride nest, which proves that they never meet an address twice.
bool is_nested(std::vector<Axis> axes, int64_t Axis::* side);

class Layout : public Memos {
 public:
  // Validates the records as they are given, and then prepares them.
  Layout(std::vector<Record> records, int64_t src_size, int64_t dst_size, int64_t coefficients);

  const std::vector<Record> records;
  const int64_t src_size, dst_size, coefficients;
  const int64_t volume;  // Of all records.

  std::string text() const;
};

// Parses and prepares `text`, or finds it in a bounded cache.
std::shared_ptr<const Layout> load_layout(std::string_view text);

// A short text that load_layout takes for this layout for as long as the alias lives. The dispatcher copies
// a text several times in each call, which for thousands of records takes longer than their kernel.
class LayoutAlias {
 public:
  explicit LayoutAlias(std::shared_ptr<const Layout> layout);
  LayoutAlias(LayoutAlias&&) = delete;
  ~LayoutAlias();

  const std::string text;
  const std::shared_ptr<const Layout> layout;
};

// The text of `layout`, which the cache now has, so that its first use need not parse it.
std::string remember_layout(std::shared_ptr<const Layout> layout);

}  // namespace tensor0::stride
