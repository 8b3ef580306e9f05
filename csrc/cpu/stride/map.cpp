// The primitives that visit each element of each record on its own: Copy, Update and Dot.
#include "core/integer.h"
#include "core/stride/overlap.h"
#include "cpu/kernels.h"
#include "cpu/stride/folds.h"
#include "cpu/stride/primitives.h"
#include "cpu/stride/tiles.h"

namespace tensor0::cpu {
namespace {

using stride::Axis;

// The loops of a tiny record mispredict more often than they turn, so its elements are listed instead. A
// longer list would cost more to read from memory than it saves.
constexpr int64_t kMostMoves = 1 << 20;

struct CopyPlan {
  std::vector<Move> moves;
  TilePlan tiles;
};

CopyPlan plan_copy(const stride::Layout& layout, int64_t item_bytes) {
  const bool fits = std::max(layout.src_size, layout.dst_size) <= UINT32_MAX;
  std::vector<Move> moves;
  std::vector<Piece> pieces;
  for (const stride::Record& record : layout.records) {
    if (record.volume() == 0) continue;
    const bool is_listed = fits && record.volume() <= kTinyBox && std::ssize(moves) < kMostMoves;
    is_listed ? list_moves(record, moves) : pieces.push_back({&record});
  }
  return {std::move(moves), TilePlan(std::move(pieces), item_bytes)};
}

void copy_moves(const stride::Call& call, std::span<const Move> moves, int64_t item_bytes,
                const Threads& threads) {
  const int64_t count = std::ssize(moves);
  share_range(call.members * count, item_bytes, threads, [&](int64_t begin, int64_t end) {
    for (int64_t member = begin / count, first = begin % count; begin < end; ++member, first = 0) {
      const int64_t length = std::min(count - first, end - begin);
      copy_listed(item_bytes, call.dst.data + member * call.dst.member_stride * item_bytes,
                  call.src.data + member * call.src.member_stride * item_bytes, moves.subspan(first, length));
      begin += length;
    }
  });
}

}  // namespace

void copy(const stride::Call& call, int64_t item_bytes, const Threads& threads) {
  if (!destinations(call.layout).covers_all)
    fill_output(call.dst.data, nullptr, call.members * call.layout.dst_size * item_bytes, threads);
  const CopyPlan& plan =
      call.layout.memo<CopyPlan>({item_bytes}, [&] { return plan_copy(call.layout, item_bytes); });
  if (!plan.moves.empty()) copy_moves(call, plan.moves, item_bytes, threads);
  if (plan.tiles.pieces().empty()) return;
  plan.tiles.run(call.members, true, threads, [&call, item_bytes](const RecordTile& tile) {
    char* const dst = call.dst.data + tile.dst_index(call.dst) * item_bytes;
    const char* const src = call.src.data + tile.src_index(call.src) * item_bytes;
    if (!tile.is_far && tile.members == 1) return copy_box(item_bytes, dst, src, tile.axes);
    Box box;
    tile.fill(box, call.src, call.dst);
    tile.is_far ? copy_box_through(tile.spare(), item_bytes, dst, src, box)
                : copy_box(item_bytes, dst, src, box.axes());
  });
}

void update(const stride::Call& call, const stride::Update& update, const Threads& threads) {
  const int64_t item_bytes = stored_bytes(update.arithmetic);
  if (update.base != call.dst.data && !destinations(call.layout).covers_all) {
    fill_output(call.dst.data, update.base, call.members * call.layout.dst_size * item_bytes, threads);
  }
  const RunKernels& runs = kernels().run_kernels(update.arithmetic);
  const bool shared = update.alpha.member_stride == 0 && update.beta.member_stride == 0;
  TilePlan::of(call.layout, item_bytes).run(call.members, shared, threads, [&](const RecordTile& tile) {
    const auto alpha = factor_of(update.alpha, update.arithmetic, tile.member, 0);
    const auto beta = factor_of(update.beta, update.arithmetic, tile.member, 0);
    Box box;
    tile.fill(box, call.src, call.dst);
    const PackedSide read(box, &Axis::src, item_bytes), written(box, &Axis::dst, item_bytes);
    const int64_t dst_byte = tile.dst_index(call.dst) * item_bytes;
    const char* x = alpha.is_zero() ? nullptr
                                    : read.gather(call.src.data + tile.src_index(call.src) * item_bytes,
                                                  tile.buffer(0), tile.spare());
    if (const int64_t run = written.long_run()) {
      const char* const needed = (beta.is_zero() ? call.dst.data : update.base) + dst_byte;
      return written.for_each_run(needed, [&](int64_t byte, int64_t packed) {
        runs.combine(run, call.dst.data + dst_byte + byte, x ? x + packed : x, alpha,
                     update.base + dst_byte + byte, beta);
      });
    }
    const char* y = beta.is_zero() ? nullptr : written.gather(update.base + dst_byte, tile.buffer(1));
    runs.combine(box.volume(), written.place(call.dst.data + dst_byte, tile.buffer(1)), x, alpha, y, beta);
    written.scatter(call.dst.data + dst_byte, tile.buffer(1));
  });
}

void dot(const stride::Call& call, const stride::Dot& dot, const Threads& threads) {
  const int64_t item_bytes = stored_bytes(dot.arithmetic), total_bytes = computed_bytes(dot.arithmetic);
  const RunKernels& runs = kernels().run_kernels(dot.arithmetic);
  const TilePlan& plan = TilePlan::of(call.layout, item_bytes);
  const Scratch partials(saturating_product(call.members, plan.tiles(), total_bytes));
  const auto partial = [&](int64_t member, int64_t tile) {
    return partials.data() + (member * plan.tiles() + tile) * total_bytes;
  };
  plan.run(call.members, false, threads, [&](const RecordTile& tile) {
    Box box;
    tile.fill(box, call.src, call.dst);
    const char* left =
        PackedSide(box, &Axis::src, item_bytes)
            .gather(call.src.data + tile.src_index(call.src) * item_bytes, tile.buffer(0), tile.spare());
    const char* right = PackedSide(box, &Axis::dst, item_bytes)
                            .gather(call.dst.data + tile.dst_index(call.dst) * item_bytes, tile.buffer(1));
    runs.dot(box.volume(), partial(tile.member, tile.number), left, right, dot.conjugate_left);
  });

  const int64_t results = dot.per_coefficient ? call.layout.coefficients : 1;
  const auto result_of = [&](size_t piece) {
    return dot.per_coefficient ? plan.pieces()[piece].record->coefficient : 0;
  };
  fill_output(dot.out, nullptr, call.members * results * item_bytes, threads);
  share_range(call.members, plan.tiles() * total_bytes, threads, [&](int64_t begin, int64_t end) {
    for (int64_t member = begin; member < end; ++member) {
      for (size_t first = 0, last = 0; first < plan.pieces().size(); first = last) {
        while (last < plan.pieces().size() && result_of(last) == result_of(first)) ++last;
        char* const totals = partial(member, plan.first_tile(first));
        add_as_tree(dot.arithmetic, totals, plan.first_tile(last) - plan.first_tile(first), 1);
        runs.narrow(1, dot.out + (member * results + result_of(first)) * item_bytes, totals);
      }
    }
  });
}

}  // namespace tensor0::cpu
