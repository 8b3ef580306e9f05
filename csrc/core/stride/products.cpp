#include "core/stride/products.h"

#include <algorithm>

#include "core/integer.h"
#include "core/text_cache.h"
#include "core/token_reader.h"

namespace tensor0::stride {
namespace {

using Extents = std::vector<std::pair<int64_t, int64_t>>;

std::shared_ptr<const Products> parse(std::string_view text) {
  TokenReader tokens(text, "products", "See block_matmul in docs/operators.md.");
  TokenReader header = tokens;
  tokens.expect_header("tensor0-products", kProductsVersion);
  header.word("the format");
  const bool must_ascend = header.number<int64_t>("the format version") == 1;
  const auto products = std::make_shared<Products>();
  products->left_size = tokens.integer("left_size", 0, kMaxSize);
  products->right_size = tokens.integer("right_size", 0, kMaxSize);
  products->out_size = tokens.integer("out_size", 0, kMaxSize);
  products->transposes_left = tokens.integer("transposes_left", 0, 1);
  products->transposes_right = tokens.integer("transposes_right", 0, 1);
  const int64_t count = tokens.integer("the number of products", 0, kMaxRecords);

  const auto offset = [&](const char* name, int64_t rows, int64_t columns, int64_t size, Extents& taken) {
    const int64_t least = must_ascend && !taken.empty() ? taken.back().second : 0;
    const int64_t volume = saturating_product(rows, columns), start = tokens.integer(name, least, size);
    if (volume > size - start)
      tokens.malformed("a ", rows, " by ", columns, " matrix at ", name, " ", start, " ends past ", size);
    taken.emplace_back(start, start + volume);
    return start;
  };
  Extents lefts, rights, outs;
  while (std::ssize(products->blocks) < count) {
    Product& block = products->blocks.emplace_back();
    for (int64_t* length : {&block.rows, &block.columns, &block.depth})
      *length = tokens.integer("a length", 1, kMaxSize);
    block.left = offset("left_offset", block.rows, block.depth, products->left_size, lefts);
    block.right = offset("right_offset", block.depth, block.columns, products->right_size, rights);
    block.out = offset("out_offset", block.rows, block.columns, products->out_size, outs);
  }
  if (!tokens.done()) tokens.malformed("it goes on after its last product");
  for (Extents* taken : {&lefts, &rights, &outs}) {
    std::ranges::sort(*taken);
    const auto clash = std::ranges::adjacent_find(*taken, [](auto a, auto b) { return a.second > b.first; });
    if (clash != taken->end()) tokens.malformed("the matrix at offset ", clash->first, " overlaps another");
  }
  int64_t covered = 0;
  for (const auto& [begin, end] : outs) covered += end - begin;
  products->covers_all = covered == products->out_size;
  return products;
}

}  // namespace

std::shared_ptr<const Products> load_products(std::string_view text) {
  // Never destroyed, for the same reason as the cache of layouts.
  static auto& cache = *new TextCache<Products>("products");
  return cache.get(text, [&] { return parse(text); });
}

}  // namespace tensor0::stride
