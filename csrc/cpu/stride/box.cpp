#include "cpu/stride/box.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "cpu/host.h"
#include "cpu/kernels.h"

namespace tensor0::cpu {
namespace {

using stride::Axis;
using stride::kMaxRank;

// Below these, a rectangle is too thin to pay for its loops, and a table of offsets takes over.
constexpr int64_t kShortestSide = 4, kSmallestRectangle = 48;
constexpr int64_t kTableLength = 256;
// A run this long uses up its cache lines, however it is reached.
constexpr int64_t kLongRunBytes = 256;
constexpr int64_t kLineBytes = 64, kFetchedBytes = 4096;

// The innermost axes go in the table, and one longer axis outside them reuses it.
template <int64_t kBytes>
void copy_by_table(char* dst, const char* src, std::span<const Axis> axes) {
  int64_t from[kTableLength], to[kTableLength], length = 1;
  from[0] = to[0] = 0;
  for (; axes.size() > 1 && length < kTableLength / 8 && length * axes.back().size <= kTableLength;
       axes = axes.first(axes.size() - 1)) {
    const Axis axis = axes.back();
    for (int64_t i = length; i < length * axis.size; ++i) {
      from[i] = from[i - length] + axis.src * kBytes, to[i] = to[i - length] + axis.dst * kBytes;
    }
    length *= axis.size;
  }
  walk(axes, [&, dst, src, length](int64_t src_offset, int64_t dst_offset) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i)
      std::memcpy(dst + dst_offset * kBytes + to[i], src + src_offset * kBytes + from[i], kBytes);
  });
}

template <int64_t kBytes>
void copy_tiny(char* dst, const char* src, const Axis a, const Axis b, const Axis c) {
  for (int64_t i = 0; i < a.size; ++i, dst += a.dst * kBytes, src += a.src * kBytes) {
    for (int64_t j = 0; j < b.size; ++j) {
#pragma GCC unroll 4
      for (int64_t k = 0; k < c.size; ++k)
        std::memcpy(dst + (j * b.dst + k * c.dst) * kBytes, src + (j * b.src + k * c.src) * kBytes, kBytes);
    }
  }
}

void with_item_bytes(int64_t item_bytes, auto work) {
  switch (item_bytes) {
    case 1:
      return work.template operator()<1>();
    case 2:
      return work.template operator()<2>();
    case 4:
      return work.template operator()<4>();
    case 8:
      return work.template operator()<8>();
    default:
      return work.template operator()<16>();
  }
}

bool is_run(const Axis& axis) { return std::abs(axis.src) <= 1; }

}  // namespace

void list_moves(const stride::Record& record, std::vector<Move>& moves) {
  walk(record.axes, [&](int64_t src, int64_t dst) {
    moves.push_back(
        {static_cast<uint32_t>(record.src_offset + src), static_cast<uint32_t>(record.dst_offset + dst)});
  });
}

void copy_listed(int64_t item_bytes, char* dst, const char* src, std::span<const Move> moves) {
  with_item_bytes(item_bytes, [=]<int64_t kBytes>() {
#pragma GCC unroll 4
    for (const Move move : moves) std::memcpy(dst + move.dst * kBytes, src + move.src * kBytes, kBytes);
  });
}

void copy_box(int64_t item_bytes, char* dst, const char* src, std::span<const Axis> axes) {
  const Axis columns = axes.empty() ? Axis{1, 1, 1} : axes.back();
  if (axes.size() <= 1)
    return kernels().copy_rectangle(item_bytes, dst, src, {1, columns.size, 0, columns.src, 0, columns.dst});
  const Axis middle = axes[axes.size() - 2], first = axes.size() > 2 ? axes[0] : Axis{1, 0, 0};
  if (axes.size() <= 3 && first.size * middle.size * columns.size <= kTinyBox)
    return with_item_bytes(item_bytes,
                           [&]<int64_t kBytes>() { copy_tiny<kBytes>(dst, src, first, middle, columns); });
  // Rows are the next axis out, unless another is what the source is contiguous along.
  size_t row_axis = axes.size() - 2;
  for (size_t axis = 0; axis < row_axis && !is_run(columns); ++axis) {
    if (axes[axis].src == 1) row_axis = axis;
  }
  const Axis rows = axes[row_axis];
  const int64_t side = is_run(columns) ? columns.size : std::min(rows.size, columns.size);
  const bool is_thin =
      side < kShortestSide || (axes.size() > 2 && rows.size * columns.size < kSmallestRectangle);
  if (is_thin && columns.size <= kTableLength) {
    return with_item_bytes(item_bytes, [&]<int64_t kBytes>() { copy_by_table<kBytes>(dst, src, axes); });
  }
  Axis outer[kMaxRank];
  std::copy(axes.begin() + row_axis + 1, axes.end() - 1, std::copy_n(axes.begin(), row_axis, outer));
  const Rectangle rectangle = {rows.size, columns.size, rows.src, columns.src, rows.dst, columns.dst};
  const auto copy_rectangle = kernels().copy_rectangle;
  walk({outer, axes.size() - 2}, [&](int64_t src_offset, int64_t dst_offset) {
    copy_rectangle(item_bytes, dst + dst_offset * item_bytes, src + src_offset * item_bytes, rectangle);
  });
}

void copy_box_through(char* buffer, int64_t item_bytes, char* dst, const char* src, const Box& box) {
  const auto axes = box.axes();
  const auto slower = [](const Axis& a, const Axis& b) { return std::abs(a.src) > std::abs(b.src); };
  if (std::ranges::is_sorted(axes, slower) ||
      (is_run(axes.back()) && axes.back().size * item_bytes >= kLongRunBytes)) {
    return copy_box(item_bytes, dst, src, axes);
  }
  size_t order[kMaxRank];
  for (size_t axis = 0; axis < axes.size(); ++axis) order[axis] = axis;
  std::sort(order, order + axes.size(), [&](size_t a, size_t b) { return slower(axes[a], axes[b]); });
  int64_t buffer_strides[kMaxRank], stride = 1;
  static const Hardware core = hardware(1);
  bool is_staggered = false;
  for (size_t k = axes.size(); k-- > 0;) {
    const Axis& axis = axes[order[k]];
    if (!is_staggered && stride * item_bytes >= kLongRunBytes)
      stride = core.staggered_pitch(stride, item_bytes), is_staggered = true;
    buffer_strides[order[k]] = axis.src ? stride : 0;
    stride *= axis.src ? axis.size : 1;
  }
  Box reading, writing;
  for (size_t k = 0; k < axes.size(); ++k) {
    if (const Axis& axis = axes[order[k]]; axis.src)
      reading.append({axis.size, axis.src, buffer_strides[order[k]]});
    writing.append({axes[k].size, buffer_strides[k], axes[k].dst});
  }
  copy_box(item_bytes, buffer, src, reading.axes());
  copy_box(item_bytes, dst, buffer, writing.axes());
}

PackedSide::PackedSide(const Box& box, int64_t Axis::* side, int64_t item_bytes) : item_bytes_(item_bytes) {
  int64_t packed[kMaxRank], stride = 1;
  const auto axes = box.axes();
  for (size_t axis = axes.size(); axis-- > 0; stride *= axes[axis].size) packed[axis] = stride;
  for (size_t axis = 0; axis < axes.size(); ++axis)
    packing_.append({axes[axis].size, axes[axis].*side, packed[axis]});
  is_contiguous_ = packing_.axes().empty() || (packing_.axes().size() == 1 && packing_.axes()[0].src == 1);
}

const char* PackedSide::gather(const char* data, char* buffer, char* spare) const {
  if (is_contiguous_) return data;
  spare ? copy_box_through(spare, item_bytes_, buffer, data, packing_)
        : copy_box(item_bytes_, buffer, data, packing_.axes());
  return buffer;
}

int64_t PackedSide::long_run() const {
  if (is_contiguous_) return 0;
  const Axis& inner = packing_.axes().back();
  return inner.src == 1 && inner.size * item_bytes_ >= kLongRunBytes ? inner.size : 0;
}

void PackedSide::for_each_run(const char* data, const std::function<void(int64_t, int64_t)>& visit) const {
  const auto outer = packing_.axes().first(packing_.axes().size() - 1);
  const int64_t bytes = std::min(long_run() * item_bytes_, kFetchedBytes);
  const int64_t ahead = (kFetchedBytes / bytes) * outer.back().src * item_bytes_;
  walk(outer, [&](int64_t side, int64_t packed) {
    // As a number, since the last runs look past the storage.
    const uintptr_t next = reinterpret_cast<uintptr_t>(data) + side * item_bytes_ + ahead;
    for (int64_t i = 0; i < bytes; i += kLineBytes)
      __builtin_prefetch(reinterpret_cast<char*>(next + i), 0, 2);
    visit(side * item_bytes_, packed * item_bytes_);
  });
}

void PackedSide::scatter(char* data, const char* buffer) const {
  if (is_contiguous_) return;
  Box unpacking;
  for (const Axis& axis : packing_.axes()) unpacking.append({axis.size, axis.dst, axis.src});
  copy_box(item_bytes_, data, buffer, unpacking.axes());
}

}  // namespace tensor0::cpu
