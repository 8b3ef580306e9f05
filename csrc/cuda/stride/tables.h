// What the stride kernels read of a plan. Axes here run from innermost to outermost.
#pragma once

#include <cstdint>

namespace tensor0::cuda {

inline constexpr int kPlane = 32;
// A strip is one plane's share of a small record: this many elements for each unit.
inline constexpr int kStripDepth = 4, kStrip = kStripDepth * kPlane;
inline constexpr int kTileUnits = 256, kTileCubesPerWorker = 2;

// Elements for each unit of a tile: 16 KiB in all, but no more than registers can address.
constexpr int tile_depth(int64_t item_bytes) {
  return item_bytes <= 4 ? 16 : static_cast<int>(64 / item_bytes);
}

// An axis in 32 bits. With q the number of an element divided by the lengths of this axis and all before it,
// each offset is the number times the first axis's stride, plus the sum over axes of q times their carry.
struct alignas(16) Carry {
  uint32_t multiplier, shift;  // q = (the last q * multiplier) >> 32 >> shift, for numbers below 2^31.
  uint32_t src, dst;           // What a step along the next axis adds, beyond a whole length of this one.
};

struct alignas(16) DeviceAxis {
  int64_t size, src, dst;
  uint64_t reciprocal;  // ceil(2^64 / size), which divides exactly while both numbers are below 2^32.
  Carry carry;  // All 0 in the first of a list of axes whose numbers or offsets need more than 31 bits.
};

// A list of entries that each take a range of the kernel's work items.
template <class Entry>
struct WorkList {
  const Entry* entries;
  const int64_t* first_items;
  const int32_t* landmarks;  // The entry that has item k << landmark_bits, and then the last entry.
  int32_t count, landmark_bits;
  int64_t items;
};

struct alignas(16) SmallRecord {
  int64_t src_offset, dst_offset, volume;
  int32_t first_axis, rank, coefficient;
};

struct TileAxis {
  int32_t extent, stride;
  int32_t slot_stride;  // In shared memory.
  uint32_t reciprocal;  // ceil(2^32 / extent).
  // In the last tile along a ragged axis, the indices from `remainder` on lie outside the record.
  int32_t ragged, remainder;  // `ragged` is 0 or 1, or -1 for other axes.
};

struct alignas(16) LargeRecord {
  int64_t src_offset, dst_offset;
  // A band of neighbouring items goes through neighbouring tiles, and moves on by its width at each turn.
  int64_t tiles;
  int32_t band, turns;
  int32_t first_outer_axis, outer_rank;
  int32_t first_tile_axis, tile_rank;  // In reading order, and then again in writing order.
  int32_t ragged_outer_axes[2];
  int32_t tile_volume, coefficient;
};

// One record as its destination's owner reads it. Its kept axes come first, then a short fibre.
struct alignas(16) Term {
  int64_t src_offset, dst_offset, dst_last;
  int32_t first_axis, rank, fibre_rank, fibre_volume;
  int32_t coefficient;
  int32_t is_folded;  // It reads partial sums, which already have its coefficient.
};

// Its owners are numbered like the elements of each term if all write the same ones. Otherwise they are the
// addresses from `first_address` on, and each finds out which terms reach it.
struct alignas(16) TermGroup {
  int64_t volume, first_address;
  int32_t first_term, terms;
  int32_t by_address;
};

// Sums a fibre in chunks: partial sum (chunk, output) is number chunk * outputs + output.
struct alignas(16) Fold {
  int64_t src_offset, first_partial;
  int64_t length, chunks;
  DeviceAxis outputs;
  int32_t chunk_length, team;  // A team of that many units, a power of two, shares a chunk.
  int32_t first_axis, rank, fibre_rank, coefficient;
};

}  // namespace tensor0::cuda
