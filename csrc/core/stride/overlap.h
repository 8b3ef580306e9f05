// Which sets of addresses meet, worked out from strides alone and never by visiting elements.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/stride/layout.h"

namespace tensor0::stride {

// The addresses offset + sum of i * stride. Strides are positive and descending, and merged where they can
// be.
struct Footprint {
  struct Step {
    int64_t stride, size;
    auto operator<=>(const Step&) const = default;
  };
  int64_t offset;
  std::vector<Step> steps;

  // Takes steps with strides that are not negative, in any order.
  static Footprint of(int64_t offset, std::vector<Step> steps);
  static Footprint of_destination(const Record& record);

  int64_t last() const;
  auto operator<=>(const Footprint&) const = default;
};

// Exact, except that a search that runs too long answers true.
bool may_intersect(const Footprint& a, const Footprint& b);

// Records that write to the same elements, directly or through others. One owner adds them in order.
struct Destination {
  std::vector<int32_t> records;  // Ascending.
  bool is_uniform;               // All of them write exactly the same elements.
};

struct Destinations {
  std::vector<Destination> groups;                   // Of the records that are not empty.
  std::optional<std::pair<int32_t, int32_t>> clash;  // Two records that may intersect.
  bool covers_all;                                   // Every group is uniform, and no element is left out.
};

const Destinations& destinations(const Layout& layout);

}  // namespace tensor0::stride
