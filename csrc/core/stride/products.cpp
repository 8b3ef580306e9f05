#include "core/stride/products.h"

#include "core/integer.h"
#include "core/text_cache.h"
#include "core/token_reader.h"

namespace tensor0::stride {
namespace {

std::shared_ptr<const Products> parse(std::string_view text) {
  TokenReader tokens(text, "products", "See block_matmul in docs/stride.md.");
  tokens.expect_header("tensor0-products", kProductsVersion);
  const auto products = std::make_shared<Products>();
  products->left_size = tokens.integer("left_size", 0, kMaxSize);
  products->right_size = tokens.integer("right_size", 0, kMaxSize);
  products->out_size = tokens.integer("out_size", 0, kMaxSize);
  products->transposes_left = tokens.integer("transposes_left", 0, 1);
  products->transposes_right = tokens.integer("transposes_right", 0, 1);
  const int64_t count = tokens.integer("the number of products", 0, kMaxRecords);

  const auto offset = [&](const char* name, int64_t rows, int64_t columns, int64_t size, int64_t& end) {
    const int64_t volume = saturating_product(rows, columns), start = tokens.integer(name, end, size);
    if (volume > size - start)
      tokens.malformed("a ", rows, " by ", columns, " matrix at ", name, " ", start, " ends past ", size);
    end = start + volume;
    return start;
  };
  int64_t left_end = 0, right_end = 0, out_end = 0, covered = 0;
  while (std::ssize(products->blocks) < count) {
    Product& block = products->blocks.emplace_back();
    for (int64_t* length : {&block.rows, &block.columns, &block.depth})
      *length = tokens.integer("a length", 1, kMaxSize);
    block.left = offset("left_offset", block.rows, block.depth, products->left_size, left_end);
    block.right = offset("right_offset", block.depth, block.columns, products->right_size, right_end);
    block.out = offset("out_offset", block.rows, block.columns, products->out_size, out_end);
    covered += block.rows * block.columns;
  }
  if (!tokens.done()) tokens.malformed("it goes on after its last product");
  products->covers_all = covered == products->out_size;
  return products;
}

}  // namespace

std::shared_ptr<const Products> load_products(std::string_view text) {
  // Never destroyed, for the same reason as the cache of layouts.
  static auto& cache = *new TextCache<Products>(4096, 16 << 20);
  return cache.get(text, [&] { return parse(text); });
}

}  // namespace tensor0::stride
