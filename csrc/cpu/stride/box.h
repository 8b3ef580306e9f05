// Moves a small strided box, and gives arithmetic a contiguous view of one.
#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "core/stride/layout.h"

namespace tensor0::cpu {

// Axes from outermost to innermost, on the stack. Appending drops an axis of length 1, and merges one that
// continues the last on both sides.
class Box {
 public:
  Box() {}  // The axes stay uninitialised: boxes are made for every tile.

  void append(stride::Axis axis) {
    if (axis.size == 1) return;
    volume_ *= axis.size;
    if (rank_ && axes_[rank_ - 1].src == axis.src * axis.size &&
        axes_[rank_ - 1].dst == axis.dst * axis.size) {
      axis.size *= axes_[--rank_].size;
    }
    axes_[rank_++] = axis;
  }

  std::span<const stride::Axis> axes() const { return {axes_, rank_}; }
  int64_t volume() const { return volume_; }

 private:
  stride::Axis axes_[stride::kMaxRank];
  size_t rank_ = 0;
  int64_t volume_ = 1;
};

// Calls `visit(src offset, dst offset)` at each index of `axes`, the last fastest.
template <class Visit>
void walk(std::span<const stride::Axis> axes, Visit visit) {
  if (axes.empty()) return visit(0, 0);
  const stride::Axis inner = axes.back();
  int64_t index[stride::kMaxRank], src = 0, dst = 0;
  std::fill_n(index, axes.size(), 0);
  while (true) {
    for (int64_t i = 0; i < inner.size; ++i) visit(src + i * inner.src, dst + i * inner.dst);
    size_t axis = axes.size() - 1;
    while (true) {
      if (axis-- == 0) return;
      src += axes[axis].src, dst += axes[axis].dst;
      if (++index[axis] < axes[axis].size) break;
      src -= axes[axis].size * axes[axis].src, dst -= axes[axis].size * axes[axis].dst;
      index[axis] = 0;
    }
  }
}

// For so few elements, any choice of method costs more than the copy.
inline constexpr int64_t kTinyBox = 64;

struct Move {
  uint32_t src, dst;
};

// Appends one for each element of `record`, whose addresses must fit.
void list_moves(const stride::Record& record, std::vector<Move>& moves);
void copy_listed(int64_t item_bytes, char* dst, const char* src, std::span<const Move> moves);

// The sides must not overlap. The innermost axis should be the fastest on the destination.
void copy_box(int64_t item_bytes, char* dst, const char* src, std::span<const stride::Axis> axes);

// Copies `box` from far memory. Where that means transposing it is read into `buffer` first, in the source's
// own order: lines that are a power of two apart would evict one another before they were used up.
void copy_box_through(char* buffer, int64_t item_bytes, char* dst, const char* src, const Box& box);

// One side of a box, as seen from the box's elements laid out contiguously in order.
class PackedSide {
 public:
  PackedSide(const Box& box, int64_t stride::Axis::* side, int64_t item_bytes);

  // Where the packed elements can be worked on: `data` itself if it is contiguous, and else `buffer`.
  char* place(char* data, char* buffer) const { return is_contiguous_ ? data : buffer; }
  // The same, holding the elements. `spare` is a second buffer, or null for a box that is in cache.
  const char* gather(const char* data, char* buffer, char* spare = nullptr) const;
  // Writes back what was made at `place(data, buffer)`.
  void scatter(char* data, const char* buffer) const;

  // The length of its contiguous runs if they are long enough to be worked on where they lie, and else 0.
  int64_t long_run() const;
  // Calls `visit(byte of the side, byte of the packed elements)` for each such run, while the next is fetched
  // from `data`.
  void for_each_run(const char* data, const std::function<void(int64_t, int64_t)>& visit) const;

 private:
  Box packing_;  // From the side to the packed elements.
  int64_t item_bytes_;
  bool is_contiguous_;
};

}  // namespace tensor0::cpu
