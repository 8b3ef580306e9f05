// A network of moves and block products, validated once. docs/operators.md describes its text.
#pragma once

#include "core/stride/products.h"

namespace tensor0::stride {

inline constexpr int64_t kNetworkVersion = 2;  // It added accumulate-complex.
inline constexpr int64_t kMaxValues = 1 << 18;

enum class Action { copy, accumulate, accumulate_complex, product, add };

Action action_named(std::string_view name);

// Values are numbered: first the operands, and then what each step gives.
struct Step {
  Action action;
  int64_t first, second;  // The values that it reads. A move reads one, and names it twice.
  std::shared_ptr<const Layout> layout = {};
  std::shared_ptr<const Products> products = {};
  // Of an accumulate. If there are none, all are 1. A complex one is its real and then its imaginary part.
  std::vector<double> coefficients = {};
};

class Network : public Memos {
 public:
  // Validates the steps, and gives each add the layout that pairs its two values.
  Network(std::vector<int64_t> operand_sizes, std::vector<Step> steps, std::vector<int64_t> results);

  int64_t operands() const { return std::ssize(sizes) - std::ssize(steps); }

  std::vector<int64_t> sizes;  // Of every value.
  std::vector<Step> steps;
  std::vector<int64_t> results;
  // For each value: whether a kernel needs each member of the batch in a place of its own, without gaps.
  std::vector<bool> is_dense;
  int64_t volume = 0;       // Of all values and layouts together.
  bool is_complex = false;  // It has complex coefficients, and so takes only complex operands.
};

// Parses `text`, or finds it in a bounded cache or among the aliases.
std::shared_ptr<const Network> load_network(std::string_view text);

// A short text that load_network takes for this network for as long as the alias lives. A network that is
// only ever called through its alias never needs its own text.
class NetworkAlias {
 public:
  explicit NetworkAlias(std::shared_ptr<const Network> network);
  NetworkAlias(NetworkAlias&&) = delete;
  ~NetworkAlias();

  const std::string text;
  const std::shared_ptr<const Network> network;
};

}  // namespace tensor0::stride
