// Integer arithmetic on sizes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>

namespace tensor0 {

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return value / unit + (value % unit != 0); }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// The product of sizes that are not negative. It sticks at the largest integer, which fails every limit.
template <class... Rest>
constexpr int64_t saturating_product(int64_t first, Rest... rest) {
  for (const int64_t factor : {int64_t{rest}...}) {
    if (__builtin_mul_overflow(first, factor, &first)) first = std::numeric_limits<int64_t>::max();
  }
  return first;
}

}  // namespace tensor0
