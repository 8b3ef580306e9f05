// Shares the records of a call among threads: small ones in runs, large ones tile by tile.
#pragma once

#include <functional>
#include <vector>

#include "core/stride/call.h"
#include "core/stride/tiling.h"
#include "cpu/host.h"
#include "cpu/stride/box.h"

namespace tensor0::cpu {

// A record of up to this many elements is one tile, and is likely to be in cache.
inline constexpr int64_t kSmallRecord = 4096;

struct Piece {
  const stride::Record* record;
  bool follows = false;  // It is small, and must run after the piece before it, which is small too.
};

// One tile of a piece, for `members` batch members from `member`.
struct RecordTile {
  size_t piece;
  int64_t number;  // Among the tiles of all pieces, in their order.
  int64_t member, members;
  std::span<const stride::Axis> axes;
  int64_t src_offset, dst_offset;
  bool is_far;  // Part of a large record, so unlikely to be in cache.
  char* buffers;
  int64_t buffer_bytes;

  // Its elements, with the batch as one more axis.
  void fill(Box& box, const stride::Storage& src, const stride::Storage& dst) const {
    box.append({members, src.member_stride, dst.member_stride});
    for (const stride::Axis& axis : axes) box.append(axis);
  }
  int64_t src_index(const stride::Storage& src) const { return member * src.member_stride + src_offset; }
  int64_t dst_index(const stride::Storage& dst) const { return member * dst.member_stride + dst_offset; }
  // Each holds the tile, in items of the size that the plan was made for.
  char* buffer(int index) const { return buffers + index * buffer_bytes; }
  char* spare() const { return is_far ? buffer(kBuffers - 1) : nullptr; }

  static constexpr int kBuffers = 3;
};

// The tiles depend on the pieces and the item size alone, never on the threads.
class TilePlan {
 public:
  TilePlan(std::vector<Piece> pieces, int64_t item_bytes);

  // Of all records that are not empty.
  static const TilePlan& of(const stride::Layout& layout, int64_t item_bytes);

  const std::vector<Piece>& pieces() const { return pieces_; }
  int64_t first_tile(size_t piece) const { return first_tiles_[piece]; }
  int64_t tiles() const { return first_tiles_.back(); }

  // With `joins_members`, a tile of a tiny record takes in many members at once.
  void run(int64_t members, bool joins_members, const Threads& threads,
           const std::function<void(const RecordTile&)>& visit) const;

 private:
  // Small pieces `first` to `last`, or those tiles of the large piece `piece`.
  struct Task {
    size_t piece;
    int64_t first, last;
  };

  void run_large(const Task& task, RecordTile& tile,
                 const std::function<void(const RecordTile&)>& visit) const;

  std::vector<Piece> pieces_;
  int64_t item_bytes_, volume_ = 0, largest_small_ = 1;
  std::vector<int64_t> first_tiles_ = {0};
  std::vector<stride::Tiling> tilings_;
  std::vector<Task> small_tasks_, large_tasks_;
};

// Sets, or with `from` copies, a whole fresh output.
void fill_output(char* data, const char* from, int64_t bytes, const Threads& threads);

// Calls `work(begin, end)` on parts of [0, count), in parallel if `count * item_bytes` is worth it.
void share_range(int64_t count, int64_t item_bytes, const Threads& threads,
                 const std::function<void(int64_t, int64_t)>& work);

// Moving this many bytes pays for waking another thread.
inline constexpr int64_t kBytesPerWorker = 128 << 10;

}  // namespace tensor0::cpu
