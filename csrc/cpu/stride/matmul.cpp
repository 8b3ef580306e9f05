// Shares the blocks of a block_matmul among threads, panel by panel. Each entry has one owner.
#include <algorithm>

#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/stride/primitives.h"
#include "cpu/stride/tiles.h"

namespace tensor0::cpu {
namespace {

using stride::Product;

// In multiplications. The first pays for waking a thread, and the second for a call of torch.
constexpr double kWorkPerWorker = 1 << 18, kWorkPerCall = 1 << 14;
// So many rows make packing a small share of a panel's time.
constexpr int64_t kFewestPanelRows = 64 * kPanelRowGroup;

double work_of(const Product& block) { return 1.0 * block.rows * block.columns * block.depth; }

// A product with one row or column would be nearly all packing, and a deep one with a small result would
// leave the other threads idle.
bool suits_kernel(const Product& block) {
  if (work_of(block) < kWorkPerCall / 8) return true;
  const bool is_vector = std::min(block.rows, block.columns) == 1 && block.depth > 16;
  return !is_vector &&
         block.depth <= std::max<int64_t>(8 * kPanelDepth, 16 * std::max(block.rows, block.columns));
}

// The length of the fewest equal parts of at most about `most`, as a multiple of `unit`.
int64_t part_length(int64_t length, int64_t most, int64_t unit) {
  return round_up(ceil_div(length, ceil_div(length, most)), unit);
}

stride::Arithmetic arithmetic_of(const stride::ProductCall& call) {
  using enum stride::Arithmetic;
  return call.is_complex ? (call.is_double ? c128 : c64) : (call.is_double ? f64 : f32);
}

struct MatmulPlan {
  struct Task {
    Product part;  // Its offsets are those of the panel.
    const Product* block;
  };

  std::vector<Task> tasks;
  std::vector<Product> others;
  double work = 0;
  int64_t scratch_bytes = 0;

  explicit MatmulPlan(const stride::ProductCall& call) {
    const int64_t item_bytes = call.item_bytes();
    for (const Product& block : call.products.blocks) {
      if (!suits_kernel(block)) {
        others.push_back(block);
        continue;
      }
      const int64_t depth = std::min(block.depth << call.is_complex, kPanelDepth);
      const int64_t columns =
          part_length(block.columns, kPanelBytes / depth / item_bytes, kWidestStripBytes / item_bytes);
      const int64_t enough_rows = static_cast<int64_t>(kWorkPerWorker) / (columns * depth);
      const int64_t rows = part_length(block.rows, std::max(kFewestPanelRows, enough_rows), kPanelRowGroup);
      const auto left = call.products.left_strides(block), right = call.products.right_strides(block);
      for (int64_t i = 0; i < block.rows; i += rows) {
        for (int64_t j = 0; j < block.columns; j += columns) {
          tasks.push_back(
              {{std::min(rows, block.rows - i), std::min(columns, block.columns - j), block.depth,
                block.left + i * left.row, block.right + j * right.column, block.out + i * block.columns + j},
               &block});
        }
      }
      work += work_of(block) * (call.is_complex ? 4 : 1);
      scratch_bytes = std::max(scratch_bytes, depth * columns * item_bytes);
    }
    std::ranges::stable_sort(tasks, std::greater(), [](const Task& task) { return work_of(task.part); });
  }
};

}  // namespace

std::span<const Product> block_matmul(const stride::ProductCall& call, const Threads& threads) {
  keep_freed_pages();
  if (!call.products.covers_all)
    fill_output(call.out.data, nullptr, call.members * call.products.out_size * call.item_bytes(), threads);
  const MatmulPlan& plan =
      call.products.memo<MatmulPlan>({call.is_double, call.is_complex}, [&] { return MatmulPlan(call); });
  const int64_t items = std::ssize(plan.tasks) * call.members;
  const int64_t workers = threads.workers_for(
      static_cast<int64_t>(std::min<double>(items, plan.work * call.members / kWorkPerWorker)));
  const Scratch scratch(workers * plan.scratch_bytes);
  const auto multiply_panel = kernels().multiply_panel;
  const auto dot = kernels().run_kernels(arithmetic_of(call)).dot;
  threads.share(workers, items, [&](int64_t worker, int64_t item) {
    const auto& [part, block] = plan.tasks[item / call.members];
    const auto at = [&](const stride::Storage& storage, int64_t offset) {
      return storage.data + (item % call.members * storage.member_stride + offset) * call.item_bytes();
    };
    if (block->rows == 1 && block->columns == 1)
      return dot(part.depth, at(call.out, part.out), at(call.left, part.left), at(call.right, part.right),
                 false);
    multiply_panel(
        call.is_double, call.is_complex,
        {part.rows, part.columns, part.depth, at(call.left, part.left), at(call.right, part.right),
         at(call.out, part.out), call.products.left_strides(*block), call.products.right_strides(*block),
         block->columns, scratch.data() + worker * plan.scratch_bytes});
  });
  return plan.others;
}

}  // namespace tensor0::cpu
