#include "core/stride/network.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/stride/roles.h"
#include "core/text_cache.h"
#include "core/token_reader.h"

namespace tensor0::stride {
namespace {

// The size of what `step` gives, once it is known to fit the values before it.
int64_t checked_size(const Step& step, size_t index, const std::vector<int64_t>& sizes) {
  const auto require = [&](int64_t value, int64_t size) {
    if (sizes[value] == size) return;
    reject("network: step ", index, " needs ", size, " elements, but value ", value, " has ", sizes[value],
           ".");
  };
  for (const int64_t value : {step.first, step.second}) {
    if (value < 0 || value >= std::ssize(sizes))
      reject("network: step ", index, " reads value ", value, ", but only ", sizes.size(), " precede it.");
  }
  if (step.action == Action::add) {
    require(step.second, sizes[step.first]);
    return sizes[step.first];
  }
  if (step.action == Action::product) {
    require(step.first, step.products->left_size);
    require(step.second, step.products->right_size);
    return step.products->out_size;
  }
  require(step.first, step.layout->src_size);
  const Primitive primitive = step.action == Action::copy ? Primitive::copy : Primitive::accumulate;
  if (const std::string& reason = objection(*step.layout, primitive); !reason.empty())
    reject("network: in step ", index, ", ", reason);
  if (step.action == Action::accumulate_complex) {
    if (step.coefficients.size() % 2 || std::ssize(step.coefficients) / 2 != step.layout->coefficients) {
      reject("network: step ", index, " has ", step.coefficients.size(),
             " numbers, but its layout takes two for each of ", step.layout->coefficients,
             " complex coefficients.");
    }
  } else if (!step.coefficients.empty() && std::ssize(step.coefficients) != step.layout->coefficients) {
    reject("network: step ", index, " has ", step.coefficients.size(), " coefficients, but its layout takes ",
           step.layout->coefficients, ".");
  }
  if (!std::ranges::all_of(step.coefficients, [](double number) { return std::isfinite(number); }))
    reject("network: step ", index, " has a coefficient that is not finite.");
  return step.layout->dst_size;
}

std::shared_ptr<const Layout> identity_layout(int64_t size) {
  return std::make_shared<Layout>(std::vector<Record>{{0, 0, {{size, 1, 1}}, 0, 0}}, size, size, 1);
}

// Bars part the header, the steps, and the text that a step holds.
class Sections {
 public:
  explicit Sections(std::string_view text) : rest_(text) {}

  bool done() const { return is_done_; }

  std::string_view next() {
    const size_t bar = rest_.find('|');
    const std::string_view section = rest_.substr(0, bar);
    is_done_ = bar == rest_.npos;
    rest_.remove_prefix(is_done_ ? rest_.size() : bar + 1);
    return section;
  }

  TokenReader next_tokens() { return {next(), "network", "See network in docs/operators.md."}; }

 private:
  std::string_view rest_;
  bool is_done_ = false;
};

std::vector<int64_t> read_list(TokenReader& tokens, const char* count_meaning, const char* meaning) {
  const int64_t count = tokens.integer(count_meaning, 1, kMaxValues);
  std::vector<int64_t> list;
  while (std::ssize(list) < count) list.push_back(tokens.number<int64_t>(meaning));
  return list;
}

Step read_step(Sections& sections) {
  TokenReader tokens = sections.next_tokens();
  const Action action = action_named(tokens.word("a step"));
  const bool is_move = action != Action::product && action != Action::add;
  const auto first = tokens.number<int64_t>("a value");
  Step step = {action, first, is_move ? first : tokens.number<int64_t>("a value")};
  while (is_move && action != Action::copy && !tokens.done())
    step.coefficients.push_back(tokens.number<double>("a coefficient"));
  if (!tokens.done()) tokens.malformed("a step goes on after its values");
  if (action == Action::add) return step;
  const std::string_view held = sections.next();
  if (!is_move) {
    step.products = load_products(held);
  } else if (held.starts_with("tensor0-layout")) {
    step.layout = load_layout(held);
  } else {
    tokens.malformed("a move is followed by '", TokenReader::printable(held), "', and not by a layout");
  }
  return step;
}

std::shared_ptr<const Network> parse(std::string_view text) {
  Sections sections(text);
  TokenReader header = sections.next_tokens();
  header.expect_header("tensor0-network", kNetworkVersion);
  std::vector<int64_t> sizes = read_list(header, "the number of operands", "a size");
  std::vector<int64_t> results = read_list(header, "the number of results", "a value");
  const int64_t count = header.integer("the number of steps", 1, kMaxValues);
  if (!header.done()) header.malformed("its header goes on after the number of steps");
  std::vector<Step> steps;
  while (std::ssize(steps) < count) steps.push_back(read_step(sections));
  if (!sections.done()) header.malformed("it goes on after its last step");
  return std::make_shared<Network>(std::move(sizes), std::move(steps), std::move(results));
}

constexpr std::string_view kAliasPrefix = "tensor0-network-alias ";
std::atomic<uint64_t> aliases_made = 0;
// Guarded by text_cache_mutex(). Never destroyed, since an alias may outlive any static.
auto& aliases = *new std::unordered_map<std::string_view, const NetworkAlias*>;

}  // namespace

Action action_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"copy", "accumulate", "accumulate-complex", "product", "add"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == std::end(kNames))
    reject("network: a step is copy, accumulate, accumulate-complex, product or add, got '",
           TokenReader::printable(name), "'.");
  return static_cast<Action>(found - kNames);
}

Network::Network(std::vector<int64_t> operand_sizes, std::vector<Step> given, std::vector<int64_t> wanted)
    : sizes(std::move(operand_sizes)), steps(std::move(given)), results(std::move(wanted)) {
  const int64_t operands = std::ssize(sizes), values = operands + std::ssize(steps);
  if (operands == 0 || results.empty() || values > kMaxValues) {
    reject("network: there are ", operands, " operands, ", steps.size(), " steps and ", results.size(),
           " results. It takes one of each, and at most ", kMaxValues, " operands and steps together.");
  }
  const auto count_elements = [&](int64_t size) {
    if (size < 0 || size > kMaxSize - volume)
      reject("network: a size is ", size, ", but none may be negative, and together they may reach 2^48.");
    volume += size;
  };
  for (const int64_t size : sizes) count_elements(size);
  is_dense.resize(values);
  for (const int64_t value : results) {
    if (value < operands || value >= values || is_dense[value])
      reject("network: value ", value, " cannot be a result. Name values of steps, each at most once.");
    is_dense[value] = true;
  }
  for (size_t index = 0; index < steps.size(); ++index) {
    Step& step = steps[index];
    const int64_t size = checked_size(step, index, sizes);
    count_elements(std::max(size, step.layout ? step.layout->volume : 0));
    if (step.action == Action::add) step.layout = identity_layout(size), is_dense[step.second] = true;
    is_complex |= step.action == Action::accumulate_complex;
    sizes.push_back(size);
  }
}

std::shared_ptr<const Network> load_network(std::string_view text) {
  // Never destroyed, for the same reason as the cache of layouts.
  static auto& cache = *new TextCache<Network>("networks");
  if (!text.starts_with(kAliasPrefix)) return cache.get(text, [&] { return parse(text); });
  const std::lock_guard lock(text_cache_mutex());
  const auto found = aliases.find(text);
  if (found == aliases.end())
    reject("network '", TokenReader::printable(text), "' names no network that exists. Pass its text.");
  return found->second->network;
}

NetworkAlias::NetworkAlias(std::shared_ptr<const Network> given)
    : text(std::string(kAliasPrefix) + std::to_string(++aliases_made)), network(std::move(given)) {
  const std::lock_guard lock(text_cache_mutex());
  aliases.emplace(text, this);
}

NetworkAlias::~NetworkAlias() {
  const std::lock_guard lock(text_cache_mutex());
  aliases.erase(text);
}

}  // namespace tensor0::stride
