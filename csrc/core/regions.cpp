#include "core/regions.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <queue>
#include <set>
#include <tuple>
#include <utility>

namespace tensor0 {
namespace {

// A region is worth its test if it costs this many multiplications. A uniform condition is far cheaper to
// test.
constexpr int64_t kLeastRegionCost = 16, kLeastUniformCost = 2;
// These bounds keep the analysis linear. Past them a value is only skipped less often.
constexpr size_t kMostGuards = 6;
constexpr int kDeepestCondition = 3;

int64_t cost_of(const Instruction& in) {
  if (in.is_uniform || in.op == Op::get) return 0;
  if (in.kept_operand) return kLeastUniformCost;
  if (in.op == Op::div || in.op == Op::sqrt) return 4;
  const bool is_function = (in.op >= Op::exp && in.op <= Op::tanh) || in.op == Op::gamma_slope;
  const bool reads_table = in.op == Op::gather || in.op == Op::lookup;
  return is_function || reads_table || (in.op >= Op::uniform && in.op <= Op::poisson) ? 16 : 1;
}

bool is_worth_a_test(const Program& program, Condition condition, int64_t cost) {
  return cost >= (program.instructions[condition.value].is_uniform ? kLeastUniformCost : kLeastRegionCost);
}

// All of these are met wherever a value matters.
using Guards = std::vector<Condition>;

// Finds the guards of each instruction of a section that are worth a test.
class GuardFinder {
 public:
  GuardFinder(Program& program, int32_t begin, int32_t end)
      : program_(program), begin_(begin), end_(end), guards_(end - begin) {}

  // An instruction that nothing needs has no value here.
  std::vector<std::optional<Guards>> find() && {
    mark_kept_states();
    for (int32_t number = end_ - 1; number >= begin_; --number) pass_to_operands(number);
    free_usual_draws();
    keep_those_worth_a_test();
    return std::move(guards_);
  }

 private:
  Instruction& at(int32_t number) const { return program_.instructions[number]; }
  int32_t operand(int32_t number, int i) const { return program_.operand(number, i); }
  bool is_constant(int32_t number, double value) const {
    return at(number).op == Op::constant && at(number).value == value;
  }

  void mark_kept_states() {
    std::vector<int32_t> reads(end_ - begin_);
    std::map<int32_t, int32_t> state_reads;
    for (int32_t number = end_ - 1; number >= begin_; --number) {
      if (!is_effect(at(number).op) && !reads[number - begin_]) continue;
      if (at(number).op == Op::get) state_reads[at(number).slot] += reads[number - begin_];
      for (int i = 0; i < info(at(number).op).operands; ++i) {
        if (operand(number, i) >= begin_) ++reads[operand(number, i) - begin_];
      }
    }
    for (int32_t number = begin_; number < end_; ++number) {
      if (at(number).op != Op::set || state_reads[at(number).slot] != 1) continue;
      const int32_t value = operand(number, 0);
      if (value < begin_ || at(value).op != Op::where || reads[value - begin_] != 1) continue;
      for (const int i : {1, 2}) {
        const Instruction& branch = at(operand(value, i));
        if (branch.op == Op::get && branch.slot == at(number).slot) at(value).kept_operand = i;
      }
    }
  }

  void pass_to_operands(int32_t number) {
    const Instruction& in = at(number);
    std::optional<Guards>& guards = guards_[number - begin_];
    if (is_effect(in.op)) guards = Guards{};
    if (!guards) return;
    for (int i = 0; i < info(in.op).operands; ++i) {
      Guards passed = *guards;
      if (in.op == Op::where && i > 0) add(passed, {operand(number, 0), i == 1}, 0);
      need(operand(number, i), passed);
    }
    if (in.op == Op::get) guards->clear();
    if (in.kept_operand) add(*guards, {operand(number, 0), in.kept_operand == 2}, 0);
  }

  void need(int32_t value, const Guards& passed) {
    if (value < begin_) return;
    std::optional<Guards>& guards = guards_[value - begin_];
    if (!guards) guards = passed;
    std::erase_if(*guards, [&](Condition guard) { return std::ranges::count(passed, guard) == 0; });
  }

  // Adds `condition`, and the uniform conditions that follow from it through `~`, `&` and `|`.
  void add(Guards& guards, Condition condition, int depth) const {
    const auto [value, holds] = condition;
    const Op op = value >= begin_ && depth < kDeepestCondition ? at(value).op : Op::constant;
    if (op == Op::eq && is_constant(operand(value, 1), 0))
      return add(guards, {operand(value, 0), !holds}, depth + 1);
    if (guards.size() < kMostGuards && std::ranges::count(guards, condition) == 0)
      guards.push_back(condition);
    if (op != Op::where || !is_constant(operand(value, holds ? 2 : 1), !holds)) return;
    for (const int i : {0, holds ? 1 : 2}) {
      Guards implied;
      add(implied, {operand(value, i), holds}, depth + 1);
      for (const Condition each : implied) {
        if (at(each.value).is_uniform) add(guards, each, kDeepestCondition);
      }
    }
  }

  // If both branches draw, one of them always does. The first is taken to be the usual one, and draws
  // untested.
  void free_usual_draws() {
    std::set<Condition> drawing;
    std::vector<Guards*> of_draws;
    for (int32_t number = begin_; number < end_; ++number) {
      std::optional<Guards>& guards = guards_[number - begin_];
      if (!guards || !is_block_draw(at(number).op)) continue;
      drawing.insert(guards->begin(), guards->end());
      of_draws.push_back(&*guards);
    }
    for (Guards* const guards : of_draws) {
      std::erase_if(*guards, [&](Condition guard) {
        return guard.holds && !at(guard.value).is_uniform && drawing.contains({guard.value, false});
      });
    }
  }

  // Also orders them from the outermost to the innermost.
  void keep_those_worth_a_test() {
    std::map<Condition, int64_t> costs;
    for (int32_t number = begin_; number < end_; ++number) {
      for (const Condition guard : guards_[number - begin_].value_or(Guards{}))
        costs[guard] += cost_of(at(number));
    }
    for (std::optional<Guards>& guards : guards_) {
      if (!guards) continue;
      std::erase_if(*guards,
                    [&](Condition guard) { return !is_worth_a_test(program_, guard, costs[guard]); });
      std::ranges::sort(*guards, {}, [&](Condition guard) {
        return std::tuple(-costs[guard], !at(guard.value).is_uniform, guard);
      });
    }
  }

  Program& program_;
  const int32_t begin_, end_;
  std::vector<std::optional<Guards>> guards_;
};

// Orders a section. Guards nest as a tree of scopes. A scope is entered only when nothing outside it is left
// that could run first, and left only when nothing in it can run, so it is split into few regions.
class Scheduler {
 public:
  Scheduler(Program& program, int32_t begin, std::vector<std::optional<Guards>> guards)
      : program_(program), begin_(begin), nodes_(guards.size()), scopes_(1) {
    int32_t last_effect = -1;
    for (int32_t number = begin; number < begin + std::ssize(guards); ++number) {
      if (!guards[number - begin]) {
        unneeded_.push_back(number);
        continue;
      }
      for (int i = 0; i < info(at(number).op).operands; ++i) wait_for(program.operand(number, i), number);
      if (is_effect(at(number).op)) wait_for(std::exchange(last_effect, number), number);
      for (const Condition guard : *guards[number - begin]) {
        wait_for(guard.value, number);
        node(number).scope = inner_scope(node(number).scope, guard);
      }
      if (node(number).waits == 0) make_ready(number);
    }
  }

  // The old number of each instruction in the new order. Regions name their conditions by old numbers too.
  std::vector<int32_t> order() && {
    run(0);
    order_.insert(order_.end(), unneeded_.begin(), unneeded_.end());
    return std::move(order_);
  }

 private:
  struct Node {
    int32_t scope = 0, waits = 0;
    bool is_placed = false;
    std::vector<int32_t> followers;
  };

  using Earliest = std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>>;
  struct Scope {
    int32_t outer = -1;
    Condition condition{};
    Earliest ready, ready_inside;  // The second may still hold what has been placed.
  };

  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  Node& node(int32_t number) { return nodes_[number - begin_]; }
  int32_t next_number() const { return begin_ + static_cast<int32_t>(order_.size()); }

  void wait_for(int32_t earlier, int32_t number) {
    if (earlier < begin_) return;
    node(earlier).followers.push_back(number);
    ++node(number).waits;
  }

  int32_t inner_scope(int32_t outer, Condition condition) {
    const auto [found, is_new] = inner_scopes_.try_emplace({outer, condition}, scopes_.size());
    if (is_new) scopes_.push_back({outer, condition, {}, {}});
    return found->second;
  }

  void make_ready(int32_t number) {
    scopes_[node(number).scope].ready.push(number);
    for (int32_t scope = scopes_[node(number).scope].outer; scope >= 0; scope = scopes_[scope].outer)
      scopes_[scope].ready_inside.push(number);
  }

  // Gives the cost of what it places.
  int64_t run(int32_t scope) {
    int64_t cost = 0;
    for (;;) {
      Earliest& earliest = scopes_[scope].ready.empty() ? scopes_[scope].ready_inside : scopes_[scope].ready;
      if (earliest.empty()) return cost;
      const int32_t number = earliest.top();
      earliest.pop();
      if (!node(number).is_placed) cost += node(number).scope == scope ? place(number) : enter(scope, number);
    }
  }

  int64_t place(int32_t number) {
    order_.push_back(number);
    node(number).is_placed = true;
    for (const int32_t follower : node(number).followers) {
      if (--node(follower).waits == 0) make_ready(follower);
    }
    return cost_of(at(number));
  }

  // Runs the scope directly inside `outer` that holds `number`.
  int64_t enter(int32_t outer, int32_t number) {
    int32_t scope = node(number).scope;
    while (scopes_[scope].outer != outer) scope = scopes_[scope].outer;
    const Condition condition = scopes_[scope].condition;
    std::vector<Region>& regions = program_.regions;
    const size_t position = regions.size();
    regions.push_back({next_number(), 0, condition});
    const int64_t cost = run(scope);
    regions[position].end = next_number();
    if (!is_worth_a_test(program_, condition, cost)) regions.erase(regions.begin() + position);
    return cost;
  }

  Program& program_;
  const int32_t begin_;
  std::vector<Node> nodes_;
  std::vector<Scope> scopes_;
  std::map<std::pair<int32_t, Condition>, int32_t> inner_scopes_;
  std::vector<int32_t> order_, unneeded_;
};

// Markers mean nothing to an executor. Without readers, they are left with all else that is not needed.
void look_through_markers(Program& program) {
  for (Instruction& in : program.instructions) {
    for (int i = 0; i < info(in.op).operands; ++i) in.operands[i] = program.source(in.operands[i]);
  }
}

void mark_uniform(Program& program) {
  for (int32_t number = 0; number < program.begin(Section::finish); ++number) {
    Instruction& in = program.instructions[number];
    in.is_uniform = in.op == Op::index || in.op == Op::column || is_math(in.op) || in.op == Op::gather;
    for (int i = 0; i < info(in.op).operands; ++i)
      in.is_uniform &= program.instructions[program.operand(number, i)].is_uniform;
    in.is_uniform |= program.is_invariant(number);
  }
}

bool is_plain(const Program& program, int32_t begin, int32_t end) {
  for (int32_t number = begin; number < end; ++number) {
    const Instruction& in = program.instructions[number];
    const bool reads_table = in.op == Op::gather && program.is_invariant(program.operand(number, 0));
    if (in.size > 1 || in.op == Op::loop || (crosses_entries(in.op) && !reads_table)) return false;
  }
  return true;
}

void reorder(Program& program, int32_t begin, const std::vector<int32_t>& order, size_t first_region) {
  std::vector<int32_t> new_numbers(order.size());
  for (int32_t i = 0; i < std::ssize(order); ++i) new_numbers[order[i] - begin] = begin + i;
  const auto renumbered = [&](int32_t number) {
    return number < begin ? number : new_numbers[number - begin];
  };
  std::vector<Instruction> moved;
  for (const int32_t number : order) {
    Instruction& in = moved.emplace_back(program.instructions[number]);
    for (int i = 0; i < info(in.op).operands; ++i) in.operands[i] = renumbered(program.operand(number, i));
  }
  std::ranges::copy(moved, program.instructions.begin() + begin);
  for (Region& region : std::span(program.regions).subspan(first_region))
    region.condition.value = renumbered(region.condition.value);
}

}  // namespace

void gather_regions(Program& program) {
  look_through_markers(program);
  mark_uniform(program);
  for (int index = 1; index < kSectionCount - 1; ++index) {
    const int32_t begin = program.section_starts[index], end = program.section_starts[index + 1];
    if (!is_plain(program, begin, end)) continue;
    const size_t first_region = program.regions.size();
    const std::vector<int32_t> order =
        Scheduler(program, begin, GuardFinder(program, begin, end).find()).order();
    reorder(program, begin, order, first_region);
  }
}

}  // namespace tensor0
