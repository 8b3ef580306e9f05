#include "core/stride/placement.h"

#include <algorithm>
#include <numeric>

#include "core/integer.h"

namespace tensor0::stride {
namespace {

// A cache line of the narrowest dtype.
constexpr int64_t kAlignment = 16;
// A value that lives for fewer steps is found by looking back, so a long chain is placed in linear time.
constexpr int64_t kShortLife = 32;

// The largest value is fenced off if it has so many elements.
constexpr int64_t kLargeValue = 1 << 19;

struct Extent {
  int64_t begin, end;
};

// The lowest address at which `length` elements meet none of `taken`, which are in ascending order.
int64_t first_gap(std::span<const Extent> taken, int64_t length) {
  int64_t address = 0;
  for (const Extent& extent : taken) {
    if (address + length <= extent.begin) break;
    address = std::max(address, extent.end);
  }
  return address;
}

}  // namespace

// The largest value goes first, each to the lowest gap among those that are alive with it.
Placement::Placement(const Network& network, int64_t members, std::vector<bool> shared_operands)
    : is_shared(std::move(shared_operands)), addresses(network.sizes.size(), -1) {
  const int64_t values = std::ssize(network.sizes), operands = network.operands();
  std::vector<int64_t> last_reader(values), lengths(values);
  for (int64_t value = operands; value < values; ++value) {
    const Step& step = network.steps[value - operands];
    last_reader[step.first] = last_reader[step.second] = last_reader[value] = value;
    is_shared.push_back(is_shared[step.first] && is_shared[step.second] && !network.is_dense[value]);
    lengths[value] = round_up(network.sizes[value] * (is_shared[value] ? 1 : members), kAlignment);
  }
  const int64_t lender = network.results.back();
  end = fence = lent = network.sizes[lender] * members / kAlignment * kAlignment;

  std::vector<int64_t> waiting(values - operands), long_lived;
  std::iota(waiting.begin(), waiting.end(), operands);
  for (const int64_t value : network.results) lengths[value] = -1;
  std::erase_if(waiting, [&](int64_t value) { return lengths[value] < 0; });
  std::ranges::stable_sort(waiting, std::greater(), [&](int64_t value) { return lengths[value]; });
  std::vector<Extent> taken;
  for (const int64_t value : waiting) {
    // An extent of no length keeps a value from lying across that address.
    taken = {{last_reader[value] < lender ? lent : 0, lent}, {fence, fence}};
    const auto avoid = [&](int64_t other) {
      if (addresses[other] >= 0 && last_reader[other] >= value)
        taken.push_back({addresses[other], addresses[other] + lengths[other]});
    };
    const int64_t earliest = std::max(operands, value - kShortLife);
    for (int64_t other = earliest; other <= last_reader[value]; ++other) avoid(other);
    for (const int64_t other : long_lived) {
      if (other < earliest) avoid(other);
    }
    std::ranges::sort(taken, {}, &Extent::begin);
    addresses[value] = first_gap(taken, lengths[value]);
    if (end == lent && addresses[value] == lent && lengths[value] >= kLargeValue) fence += lengths[value];
    end = std::max(end, addresses[value] + lengths[value]);
    if (last_reader[value] - value > kShortLife) long_lived.push_back(value);
  }
}

}  // namespace tensor0::stride
