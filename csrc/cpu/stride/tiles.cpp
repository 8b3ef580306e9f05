#include "cpu/stride/tiles.h"

#include <algorithm>
#include <cstring>

#include "core/integer.h"

namespace tensor0::cpu {
namespace {

// A tile and its buffers stay in the second-level cache.
constexpr int64_t kTileBytes = 128 << 10;
// A new run misses the cache and the TLB before the prefetcher follows it.
constexpr double kRunCostBytes = 512;
constexpr int64_t kSmallTaskElements = 4 * kSmallRecord;
// Two threads that fault on one huge page wait for each other, so a task covers several if it can.
constexpr int64_t kMostTaskBytes = 8 << 20, kFewestTasks = 64;

}  // namespace

TilePlan::TilePlan(std::vector<Piece> pieces, int64_t item_bytes)
    : pieces_(std::move(pieces)), item_bytes_(item_bytes), tilings_(pieces_.size()) {
  for (const Piece& piece : pieces_) volume_ += piece.record->volume();
  const int64_t tiles_per_task =
      ceil_div(std::clamp<int64_t>(volume_ * item_bytes / kFewestTasks, 1, kMostTaskBytes), kTileBytes);
  int64_t task_elements = 0;
  for (size_t index = 0; index < pieces_.size(); ++index) {
    const stride::Record& record = *pieces_[index].record;
    const auto position = static_cast<int64_t>(index);
    if (record.volume() <= kSmallRecord) {
      const bool continues = !small_tasks_.empty() && small_tasks_.back().last == position;
      if (!pieces_[index].follows && (!continues || task_elements >= kSmallTaskElements)) {
        small_tasks_.push_back({index, position, position});
        task_elements = 0;
      }
      ++small_tasks_.back().last;
      task_elements += record.volume();
      largest_small_ = std::max(largest_small_, record.volume());
      first_tiles_.push_back(tiles() + 1);
      continue;
    }
    const int64_t line = std::max<int64_t>(hardware(1).transaction_bytes() / item_bytes, 1);
    const stride::Tiling& tiling = tilings_[index] = stride::choose_tiling(
        record.axes,
        {kTileBytes / item_bytes, line, line, kRunCostBytes / item_bytes, kRunCostBytes / item_bytes});
    for (int64_t first = 0; first < tiling.tiles; first += tiles_per_task) {
      large_tasks_.push_back({index, first, std::min(tiling.tiles, first + tiles_per_task)});
    }
    first_tiles_.push_back(tiles() + tiling.tiles);
  }
}

const TilePlan& TilePlan::of(const stride::Layout& layout, int64_t item_bytes) {
  return layout.memo<TilePlan>({item_bytes}, [&] {
    std::vector<Piece> pieces;
    for (const stride::Record& record : layout.records) {
      if (record.volume()) pieces.push_back({&record});
    }
    return TilePlan(std::move(pieces), item_bytes);
  });
}

void TilePlan::run(int64_t members, bool joins_members, const Threads& threads,
                   const std::function<void(const RecordTile&)>& visit) const {
  const int64_t slice = std::clamp<int64_t>(kSmallRecord / largest_small_, 1, members);
  const int64_t large_items = members * std::ssize(large_tasks_);
  const int64_t items = large_items + ceil_div(members, slice) * std::ssize(small_tasks_);
  const int64_t workers = threads.workers_for(
      std::min(items, saturating_product(volume_, members, item_bytes_) / kBytesPerWorker));
  // Staggering a buffer adds less than half.
  const int64_t buffer_bytes =
      large_items ? kTileBytes * 3 / 2 : round_up(largest_small_ * slice * item_bytes_, 64);
  const Scratch scratch(workers * RecordTile::kBuffers * buffer_bytes);
  threads.share(workers, items, [&](int64_t worker, int64_t item) {
    RecordTile tile{0,
                    0,
                    0,
                    1,
                    {},
                    0,
                    0,
                    item < large_items,
                    scratch.data() + worker * RecordTile::kBuffers * buffer_bytes,
                    buffer_bytes};
    if (tile.is_far) {
      tile.member = item / std::ssize(large_tasks_);
      return run_large(large_tasks_[item % std::ssize(large_tasks_)], tile, visit);
    }
    const Task& task = small_tasks_[(item - large_items) % std::ssize(small_tasks_)];
    const int64_t first = (item - large_items) / std::ssize(small_tasks_) * slice,
                  last = std::min(members, first + slice);
    tile.members = joins_members ? last - first : 1;
    for (tile.member = first; tile.member < last; tile.member += tile.members) {
      for (tile.piece = task.first; tile.piece < static_cast<size_t>(task.last); ++tile.piece) {
        const stride::Record& record = *pieces_[tile.piece].record;
        tile.number = first_tiles_[tile.piece];
        tile.axes = record.axes;
        tile.src_offset = record.src_offset, tile.dst_offset = record.dst_offset;
        visit(tile);
      }
    }
  });
}

void TilePlan::run_large(const Task& task, RecordTile& tile,
                         const std::function<void(const RecordTile&)>& visit) const {
  const stride::Record& record = *pieces_[task.piece].record;
  const stride::Tiling& tiling = tilings_[task.piece];
  stride::Axis axes[stride::kMaxRank];
  std::ranges::copy(record.axes, axes);
  tile.piece = task.piece;
  tile.axes = {axes, record.axes.size()};
  for (int64_t number = task.first; number < task.last; ++number) {
    tile.number = first_tiles_[task.piece] + number;
    tile.src_offset = record.src_offset, tile.dst_offset = record.dst_offset;
    int64_t rest = number;
    for (const int axis : tiling.outer) {
      const int64_t size = record.axes[axis].size, extent = tiling.extents[axis],
                    count = ceil_div(size, extent);
      const int64_t start = rest % count * extent;
      rest /= count;
      axes[axis].size = std::min(extent, size - start);
      tile.src_offset += start * axes[axis].src, tile.dst_offset += start * axes[axis].dst;
    }
    visit(tile);
  }
}

void share_range(int64_t count, int64_t item_bytes, const Threads& threads,
                 const std::function<void(int64_t, int64_t)>& work) {
  const int64_t workers =
      threads.workers_for(std::min(count, saturating_product(count, item_bytes) / kBytesPerWorker));
  const int64_t share = ceil_div(count, workers);
  threads.share(workers, workers, [&](int64_t, int64_t part) {
    work(std::min(count, part * share), std::min(count, (part + 1) * share));
  });
}

void fill_output(char* data, const char* from, int64_t bytes, const Threads& threads) {
  share_range(bytes, 1, threads, [&](int64_t begin, int64_t end) {
    from ? std::memcpy(data + begin, from + begin, end - begin) : std::memset(data + begin, 0, end - begin);
  });
}

}  // namespace tensor0::cpu
