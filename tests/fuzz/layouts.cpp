// Decodes layouts, products and networks, plans them for both devices, and checks the CPU against plain
// loops.
#include <algorithm>
#include <cmath>

#include "core/integer.h"
#include "core/stride/overlap.h"
#include "core/stride/placement.h"
#include "core/stride/roles.h"
#include "cpu/stride/primitives.h"
#include "cuda/stride/map_plan.h"
#include "cuda/stride/sum_plan.h"
#include "harness.h"

namespace tensor0::fuzz {
namespace {

using namespace stride;
using Values = std::vector<double>;

constexpr int64_t kLargestRun = 1 << 15;

// Small whole numbers, so that a sum is exact in any order.
Values whole_numbers(int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i % 13 - 6;
  return values;
}

Storage storage(Values& values) { return {reinterpret_cast<char*>(values.data()), std::ssize(values)}; }

void visit_elements(std::span<const Axis> axes, int64_t src, int64_t dst, auto&& visit) {
  if (axes.empty()) return visit(src, dst);
  for (int64_t i = 0; i < axes[0].size; ++i)
    visit_elements(axes.subspan(1), src + i * axes[0].src, dst + i * axes[0].dst, visit);
}

void check_primitives(const Layout& layout) {
  Values src = whole_numbers(layout.src_size), base = whole_numbers(layout.dst_size);
  Values sums(layout.dst_size), updated = base;
  std::vector<int> writes(layout.dst_size);
  double dot = 0;
  for (const Record& record : layout.records) {
    visit_elements(record.axes, record.src_offset, record.dst_offset, [&](int64_t from, int64_t to) {
      sums[to] += src[from], dot += src[from] * base[to], ++writes[to];
      updated[to] = 2 * src[from] + 3 * base[to];
    });
  }
  const auto result_of = [&](auto primitive) {
    Values dst(layout.dst_size, NAN);
    primitive(Call{layout, 1, storage(src), storage(dst)});
    return dst;
  };
  const auto threads = serial_threads();
  const auto writable = load_layout(writable_text(layout));
  require(sums == result_of([&](const Call& call) {
            cpu::sum({*writable, 1, call.src, call.dst}, Arithmetic::f64, {}, threads);
          }),
          "sums are right");
  double product = NAN;
  cpu::dot({layout, 1, storage(src), storage(base)},
           {Arithmetic::f64, false, false, reinterpret_cast<char*>(&product)}, threads);
  require(product == dot, "dot is right");
  if (!objection(layout, Primitive::copy).empty()) return;
  require(std::ranges::max(writes) <= 1, "a layout for copy writes no element twice");
  require(sums == result_of([&](const Call& call) { cpu::copy(call, sizeof(double), threads); }),
          "copy is right");
  const Update update = {Arithmetic::f64, {2}, {3}, storage(base).data};
  require(updated == result_of([&](const Call& call) { cpu::update(call, update, threads); }),
          "update is right");
}

void plan_for_cuda(const Layout& layout) {
  if (objection(layout, Primitive::accumulate).empty() || objection(layout, Primitive::reduce).empty())
    cuda::SumPlan(layout, false);
  std::vector<const Record*> records;
  for (const Record& record : layout.records) {
    if (record.volume()) records.push_back(&record);
  }
  const int64_t widest = std::min<int64_t>(cuda::widest_packet(records), 4);
  for (const int64_t packet : {int64_t{1}, widest}) cuda::MapPlan(records, packet, 4 * packet, some_gpu());
}

void check_layout(const Layout& layout) {
  const std::string text = layout.text();
  require(load_layout(text)->text() == text, "a prepared layout reads back as itself");
  for (const Primitive primitive : {Primitive::copy, Primitive::accumulate, Primitive::reduce})
    objection(layout, primitive);
  load_layout(unreduced_text(layout));
  load_layout(selection_text(layout));
  plan_for_cuda(layout);
  if (std::max({layout.src_size, layout.dst_size, layout.volume}) > kLargestRun) return;
  load_layout(transposed_text(layout));
  if (layout.dst_size) check_primitives(layout);
}

void check_products(const Products& products) {
  if (std::max({products.left_size, products.right_size, products.out_size}) > kLargestRun / 8) return;
  if (products.out_size == 0) return;
  Values left = whole_numbers(products.left_size), right = whole_numbers(products.right_size);
  Values out(products.out_size, NAN);
  const auto others = cpu::block_matmul(
      {products, 1, storage(left), storage(right), storage(out), true, false}, serial_threads());
  for (const Product& block : products.blocks) {
    if (std::ranges::count(others, block.out, &Product::out)) continue;
    const MatrixStrides a = products.left_strides(block), b = products.right_strides(block);
    for (int64_t entry = 0; entry < block.rows * block.columns; ++entry) {
      double sum = 0;
      for (int64_t k = 0; k < block.depth; ++k) {
        sum += left[block.left + entry / block.columns * a.row + k * a.column] *
               right[block.right + k * b.row + entry % block.columns * b.column];
      }
      require(out[block.out + entry] == sum, "products are right");
    }
  }
}

// Values that are alive together must lie apart, each within the lent memory or within one block of scratch.
void check_placement(const Network& network, int64_t members) {
  const int64_t values = std::ssize(network.sizes);
  std::vector<bool> is_shared(network.operands());
  for (size_t operand = 0; operand < is_shared.size(); operand += 2) is_shared[operand] = members > 1;
  const Placement placement(network, members, is_shared);
  const auto end_of = [&](int64_t value) {
    return placement.addresses[value] + network.sizes[value] * (placement.is_shared[value] ? 1 : members);
  };
  for (int64_t reader = network.operands(); reader < values; ++reader) {
    const Step& step = network.steps[reader - network.operands()];
    for (const int64_t value : {step.first, step.second, reader}) {
      const int64_t address = placement.addresses[value];
      if (address < 0 || network.sizes[value] == 0) continue;
      const bool is_lent = address < placement.lent;
      const int64_t limit = is_lent                     ? placement.lent
                            : address < placement.fence ? placement.fence
                                                        : placement.end;
      require(end_of(value) <= limit, "a value fits");
      require(!is_lent || reader < network.results.back(), "lent memory is returned in time");
      for (int64_t later = value + 1; later <= reader; ++later) {
        require(placement.addresses[later] < 0 || network.sizes[later] == 0 || end_of(later) <= address ||
                    end_of(value) <= placement.addresses[later],
                "a value is not overwritten before it is read");
      }
    }
  }
}

}  // namespace
}  // namespace tensor0::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tensor0::fuzz;
  std::shared_ptr<const Layout> layout;
  std::shared_ptr<const Products> products;
  if (accepts([&] { layout = load_layout({data, size}); })) check_layout(*layout);
  if (accepts([&] { products = load_products({data, size}); })) check_products(*products);
  std::shared_ptr<const Network> network;
  if (accepts([&] { network = load_network({data, size}); })) {
    for (const int64_t members : {1, 3}) check_placement(*network, members);
  }
  return 0;
}
