#include "cuda/branch_source.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/error.h"

namespace tensor0::cuda {
namespace {

class BranchWriter {
 public:
  BranchWriter(const Program& program, Section section, const std::function<std::string(int32_t)>& name_of)
      : program_(program),
        begin_(program.begin(section)),
        end_(program.end(section)),
        name_of_(name_of),
        guarded_(end_ - begin_) {
    source_.around.resize(end_ - begin_);
  }

  BranchSource write(const CrewPlan& crew) && {
    for (int32_t number = begin_; number < end_; ++number) {
      for (const Region& region : program_.regions_at(number)) open(region);
      for (const Open& each : open_) guarded(number).conditions.push_back(each.region.condition);
      guarded(number).first_test = first_test_;
      around(number).is_inside = !open_.empty();
      if (at(number).op == Op::where && crew[number].is_needed) assign_in_branches(number);
      if (around(number).is_inside && !around(number).is_assigned) declare(number);
      if (around(number).is_inside && is_block_draw(at(number).op)) draw_late(number);
      while (!open_.empty() && open_.back().region.end == number + 1) close();
    }
    return std::move(source_);
  }

 private:
  struct Guarded {
    std::vector<Condition> conditions;
    int32_t first_test;  // The instruction at which its outermost `if` starts.
  };

  struct Open {
    Region region;
    bool is_else;
  };

  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  BranchSource::Around& around(int32_t number) { return source_.around[number - begin_]; }
  Guarded& guarded(int32_t number) { return guarded_[number - begin_]; }

  std::string test_of(Condition condition) const {
    return concat(name_of_(condition.value), condition.holds ? " != 0" : " == 0");
  }

  // Neighbours with opposite conditions are an `if` and its `else`.
  void open(const Region& region) {
    const Condition opposite{region.condition.value, !region.condition.holds};
    const bool is_else = last_if_ && last_if_->end == region.begin && last_if_->condition == opposite;
    if (open_.empty() && !is_else) first_test_ = region.begin;
    around(region.begin).opening +=
        is_else ? "    else {\n" : concat("    if (", test_of(region.condition), ") {\n");
    open_.push_back({region, is_else});
    last_if_.reset();
  }

  void close() {
    const auto [region, is_else] = open_.back();
    open_.pop_back();
    around(region.end - 1).closing += "    }\n";
    last_if_ = is_else ? std::nullopt : std::optional(region);
  }

  void declare(int32_t number) {
    const Instruction& in = at(number);
    const std::string skipped = in.kept_operand ? name_of_(in.operands[in.kept_operand]) : "0";
    around(first_test_).declarations += concat("    Real v", number, " = ", skipped, ";\n");
  }

  // A side that is computed only where it is taken can assign itself, if the other does too or is an
  // invariant.
  void assign_in_branches(int32_t number) {
    std::vector<int32_t> sides;
    std::optional<int32_t> invariant;
    for (const int i : {1, 2}) {
      const int32_t side = program_.operand(number, i);
      if (program_.is_invariant(side)) {
        invariant = side;
      } else if (std::ranges::count(guarded(side).conditions,
                                    Condition{program_.operand(number, 0), i == 1})) {
        sides.push_back(side);
      }
    }
    if (sides.size() + invariant.has_value() < 2) return;
    around(number).is_assigned = true;
    around(guarded(std::ranges::min(sides)).first_test).declarations +=
        concat("    Real v", number, " = ", invariant ? name_of_(*invariant) : "0", ";\n");
    for (const int32_t side : sides) around(side).assignments += concat("    v", number, " = v", side, ";\n");
  }

  // A whole plane draws the block as soon as one thread may need it, so that it is drawn only once.
  void draw_late(int32_t number) {
    const std::string block = concat("b", number), drawn = concat("drawn", number);
    source_.members += concat("  Four<Real> ", block, ";\n  int ", drawn, ";\n");
    source_.fetch += concat("    ", block, " = {};\n    ", drawn, " = 0;\n");
    around(first_test_).declarations +=
        concat("    if (__any_sync(0xFFFFFFFF, ", test_of(open_.front().region.condition), ") && !", drawn,
               ") {\n    ", block, " = ", info(at(number).op).name, "s(w.noise, ", at(number).slot,
               ", index >> 2);\n    ", drawn, " = 1;\n    }\n");
  }

  const Program& program_;
  const int32_t begin_, end_;
  const std::function<std::string(int32_t)>& name_of_;
  BranchSource source_;
  std::vector<Guarded> guarded_;
  std::vector<Open> open_;
  std::optional<Region> last_if_;
  int32_t first_test_ = 0;
};

}  // namespace

BranchSource render_branches(const Program& program, const CrewPlan& crew, Section section,
                             const std::function<std::string(int32_t)>& name_of) {
  return BranchWriter(program, section, name_of).write(crew);
}

}  // namespace tensor0::cuda
