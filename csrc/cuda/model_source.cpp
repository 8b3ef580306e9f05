#include "cuda/model_source.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "core/integer.h"
#include "cuda/branch_source.h"
#include "cuda/formula_source.h"

namespace tensor0::cuda {
namespace {

// Unrolling a block of four steps pays for short steps; for long ones it only slows the compiler.
constexpr int32_t kMaxUnrolledInstructions = 160;
// Further invariants are read where they are used: in registers they would only be spilled.
constexpr int32_t kMaxBoundInvariants = 64;
// A turned run should fill its lanes, and keep its sums in registers.
constexpr int32_t kFewestTurnedEntries = 16, kMostTurnedSums = 16;
// The lanes of a plane merge this many terms of an exact sum together.
constexpr int64_t kMergedTerms = 4;

// Value k is `vk`, state k is `sk`, the block of four that value k comes from is `bk`, and an invariant k in
// the precision of the paths is `uk`. An array k that outlives its phase is `ak`; see [Crews] in crew_plan.h.
// In the loop over an array, `e` is the entry and `slot` is its place among those of this thread.
class ModelWriter {
 public:
  ModelWriter(const Program& program, const CrewPlan& crew, const SumLayout& sums)
      : program_(program),
        crew_(crew),
        sums_(sums),
        names_(program.instructions.size()),
        states_(program.states) {
    const int64_t steps = unrolled_length(Section::step) + unrolled_length(Section::step_back);
    unrolls_steps_ = !program.has_loop() && steps <= kMaxUnrolledInstructions;
    unrolls_points_ = unrolls_steps_ && steps + unrolled_length(Section::observe) <= kMaxUnrolledInstructions;
    int64_t curves = 0;
    for (const Port& port : program.outputs) {
      first_curves_.push_back(curves);
      if (port.kind == Kind::curve) curves += port.rows();
    }
  }

  ModelSource write() && {
    for (int index = 1; index < kSectionCount - 1; ++index) {
      section_ = static_cast<Section>(index);
      if (section_ == Section::observe_back) tile_ = 0;  // The way back reuses the tiles.
      write_section();
    }
    std::string bind;
    for (const auto& [number, place] : invariants_.scalars()) {
      if (place >= kMaxBoundInvariants) continue;
      members_ += concat("  Real u", number, ";\n");
      bind += concat("    u", number, " = invariants[", place, "];\n");
    }
    std::string text = concat(
        std::boolalpha,
        "namespace tensor0 {\nstruct Model {\n  static constexpr bool kWalksBack = ", program_.walks_back(),
        ", kUnrollsSteps = ", unrolls_steps_, ", kUnrollsPoints = ", unrolls_points_, ";\n", members_,
        "  const Real* unbound;\n  TENSOR0_FORMULA void bind(const Real* invariants) {\n", bind,
        "    unbound = invariants;\n  }\n", methods_, "};\n}\n");
    return {std::move(text), std::move(invariants_), tiles_, held_values_, pending_values_};
  }

 private:
  // One loop over all arrays of one size. It changes states last, when it has read them.
  struct Run {
    std::string body, sets;
    // For [Turned runs] in walker.cuh: the scalars that it reads, and its sums in bulk. It cannot be turned
    // if it reads or writes anything else that only the thread of its path can reach.
    std::set<int32_t> scalars;
    int32_t bulk_sums = 0;
    bool stays_with_path = false;
  };

  // Its parts run in this order.
  struct Phase {
    std::string scalars, products;
    std::map<int32_t, Run> runs;
    std::string endings;
    // The terms of exact sums, by the size of their amounts and by their sum. They join the runs last.
    std::map<std::pair<int32_t, int32_t>, std::vector<std::string>> scattered;
  };

  struct OpenLoop {
    int32_t number;
    size_t position;  // Among the scalars: where to declare what outlives a turn.
  };

  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  const BranchSource::Around& around(int32_t number) const {
    return branches_.around[number - program_.begin(section_)];
  }
  Phase& phase() { return phases_[phase_]; }
  std::string& run_of_own_path(int32_t size) {
    phase().runs[size].stays_with_path = true;
    return phase().runs[size].body;
  }
  int64_t slots_of(int32_t size) const { return ceil_div(size, crew_.planes()); }
  bool fits_registers(int32_t size) const { return slots_of(size) <= crew_.register_slots(); }

  bool is_multiplied_in_place(int32_t number) const {
    return at(number).op == Op::product && !crew_.is_collected(number);
  }

  // A section that waits at barriers gains nothing from being unrolled, and counts as too long.
  int64_t unrolled_length(Section section) const {
    int64_t length = crew_.phases(section) > 1 ? kMaxUnrolledInstructions + 1 : 0;
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number)
      length += crew_[number].is_needed * (crew_.has_crew() ? slots_of(at(number).size) : 1);
    return length;
  }

  void write_section() {
    phases_.assign(crew_.phases(section_), {});
    branches_ = render_branches(program_, crew_, section_, [&](int32_t number) { return name_of(number); });
    members_ += branches_.members;
    fetch_ = branches_.fetch;
    stage_in_ = stage_out_ = "";
    bool has_sums = false;
    for (int32_t number = program_.begin(section_); number < program_.end(section_); ++number) {
      if (!crew_[number].is_needed || crew_[number].is_inlined) continue;
      has_sums |= is_sum(at(number).op);
      phase_ = crew_[number].phase;
      phase().scalars += around(number).declarations + around(number).opening;
      if (!around(number).is_assigned) write_instruction(number);
      phase().scalars += around(number).assignments + around(number).closing;
    }
    // Other planes may still be reading the exchange, or adding to sums, in the section before.
    std::string body = crew_.has_crew() && (has_sums || phases_.size() > 1) ? "    __syncthreads();\n" : "";
    for (Phase& each : phases_) {
      write_exact_sums(each);
      if (&each != phases_.data()) body += "    __syncthreads();\n";
      body += each.scalars + each.products;
      for (const auto& [size, run] : each.runs) body += text_of(size, run);
      body += each.endings;
    }
    if (section_ == Section::end && !sums_.in_bulk.empty())
      body = "    BulkSums bulk;\n" + body + "    bulk.flush(w);\n";
    write_method("_fetch", "int block", fetch_);
    write_method("_stage_in", "int position, int positions", stage_in_);
    write_method("", "int index, int position, int phase", body);
    write_method("_stage_out", "int position, int positions", stage_out_);
  }

  void write_exact_sums(Phase& phase) const {
    for (const auto& [place, terms] : phase.scattered) {
      const auto [size, slot] = place;
      std::string& body = crew_.has_crew() ? phase.runs[size].body : phase.scalars;
      if (crew_.has_crew()) phase.runs[size].stays_with_path = true;
      for (int64_t first = 0; first < std::ssize(terms); first += kMergedTerms) {
        const int64_t count = std::min(kMergedTerms, std::ssize(terms) - first);
        body += concat("    sum_exactly<", count, ">(w, ", sums_.exact.at(slot), ", {");
        for (int64_t i = 0; i < count; ++i) body += terms[first + i] + ", ";
        body += "});\n";
      }
    }
  }

  void write_method(const char* suffix, const char* arguments, const std::string& body) {
    methods_ += concat("  TENSOR0_FORMULA void ", kSectionNames[static_cast<int>(section_)], suffix,
                       "(const Walker& w, ", arguments, ") {", body.empty() ? "" : "\n" + body + "  ", "}\n");
  }

  std::string for_entries(int32_t size, const std::string& body) const {
    return concat("#pragma unroll", fits_registers(size) ? "" : " 2", "\n    for (int slot = 0; slot < ",
                  slots_of(size), "; ++slot) {\n    const int e = slot * kCrewPlanes + w.plane;\n",
                  "    if ((slot + 1) * kCrewPlanes > ", size, " && e >= ", size, ") break;\n", body,
                  "    }\n");
  }

  std::string text_of(int32_t size, const Run& run) const {
    const bool is_turned = crew_.planes() == 1 && !run.stays_with_path && size >= kFewestTurnedEntries &&
                           run.bulk_sums > 0 && run.bulk_sums <= kMostTurnedSums;
    if (!is_turned) return for_entries(size, run.body + run.sets);
    std::string captures, scalars;
    for (const int32_t number : run.scalars) {
      captures += concat(", own", number, " = v", number);
      scalars += concat("    const Real v", number, " = __shfl_sync(0xFFFFFFFF, own", number, ", path);\n");
    }
    return concat("    run_turned<", size, ", ", run.bulk_sums, ">(w, [&", captures,
                  "](const Walker& w, int e, int path, EntrySums<", run.bulk_sums, ">& bulk) {\n", scalars,
                  run.body, "    });\n");
  }

  // Adds `statement` to the run of `size`, which takes over all that was read for it.
  void append_to_run(int32_t size, const std::string& statement) {
    Run& run = phase().runs[size];
    run.body += statement;
    run.scalars.merge(read_scalars_);
    run.stays_with_path |= reads_own_array_;
  }

  // Whether `in` goes in a loop over entries. A crew's effects do, so that one plane alone performs each.
  bool is_shared_out(const Instruction& in) const {
    return in.size > 1 || (crew_.has_crew() && is_effect(in.op) && in.op != Op::set);
  }

  std::string shared_out(const Instruction& in, const std::string& statement) const {
    return is_shared_out(in) ? for_entries(in.size, statement) : statement;
  }

  // The site, row or place of the entry at hand, when that of entry 0 is `first`.
  static std::string at_entry(const Instruction& in, int64_t first) {
    return concat(first, in.size > 1 ? " + e" : "");
  }

  // Room for an array, which `declarations` may get. Gives the expression for the entry at hand.
  std::string declare_array(const std::string& name, int32_t size, std::string& declarations) {
    if (!fits_registers(size)) return concat("w.held(", take_held(slots_of(size)), " + slot)");
    declarations += concat("    Real ", name, "[", slots_of(size), "];\n");
    return name + "[slot]";
  }

  int64_t take_held(int64_t values) { return std::exchange(held_values_, held_values_ + values); }

  void write_instruction(int32_t number) {
    const Instruction& in = at(number);
    read_scalars_.clear();
    reads_own_array_ = false;
    if (in.op == Op::loop) return open_loop(number);
    if (in.op == Op::next) return number == at(loops_.back().number).row ? close_loop() : void();
    if (in.op == Op::set) return write_set(in);
    if (program_.reader(number) != number) return write_crossing_sum(number);
    if (is_effect(in.op)) {
      if (is_in_bulk(number) && is_in_bulk(number - 1) && squares_with(number - 1)) return;
      const std::string statement =
          concat("    ", is_in_bulk(number) ? sum_in_bulk(number) : effect(in), ";\n");
      if (is_shared_out(in) && is_in_bulk(number)) {
        ++phase().runs[in.size].bulk_sums;
        return append_to_run(in.size, statement);
      }
      (is_shared_out(in) ? run_of_own_path(in.size) : phase().scalars) += statement;
      return;
    }
    in.size > 1 ? write_array(number) : write_scalar(number);
    if (crew_[number].published_in < 0) return;
    phase_ = crew_[number].published_in;
    const std::string entry = name_of(number);
    run_of_own_path(in.size) +=
        concat("    w.published(", crew_[number].published_at, " + e) = ", entry, ";\n");
  }

  void write_scalar(int32_t number) {
    const std::string computed = value(number);
    const char* const type = around(number).is_inside     ? ""
                             : at(number).op == Op::carry ? "Real "
                                                          : "const Real ";
    phase().scalars += concat("    ", type, "v", number, " = ", computed, ";\n");
  }

  void write_array(int32_t number) {
    const Instruction& in = at(number);
    if (crew_.is_leaf(number)) {
      names_[number] = value(number);
      return;
    }
    if (is_multiplied_in_place(number) || crew_[number].last_own_read > phase_)
      names_[number] = declare_array(concat("a", number), in.size, phase().products);
    if (is_multiplied_in_place(number)) {
      const std::string left = factor(number, 0), right = factor(number, 1);
      phase().products += concat("    multiply<", product_type(program_, number), ">(w, ", left, ", ", right,
                                 ", [&](int slot, Real sum) { ", names_[number], " = sum; });\n");
      return;
    }
    const std::string computed = value(number);
    append_to_run(in.size, concat("    const Real v", number, " = ", computed, ";\n"));
    if (!names_[number].empty())
      run_of_own_path(in.size) += concat("    ", names_[number], " = v", number, ";\n");
  }

  void write_set(const Instruction& in) {
    std::string& state = states_[in.slot];
    if (section_ == Section::start) {
      state = concat("s", in.slot);
      if (in.size > 1) state = declare_array(state, in.size, members_);
      if (in.size == 1) members_ += concat("  Real ", state, ";\n");
    }
    const std::string next = concat("    const Real next", in.slot, " = ", name_of(in.operands[0]), ";\n");
    (in.size > 1 ? run_of_own_path(in.size) : phase().scalars) += next;
    (in.size > 1 ? phase().runs[in.size].sets : phase().endings) +=
        concat("    ", state, " = next", in.slot, ";\n");
  }

  // The value of `operand` in this phase: a scalar, or the entry at hand of an array.
  std::string name_of(int32_t operand) {
    const int32_t number = program_.source(operand);
    if (program_.is_invariant(number) || at(number).size == 1) return entry_of(number, "e");
    const bool is_local =
        !crew_.is_leaf(number) && !is_multiplied_in_place(number) && crew_[number].phase == phase_;
    reads_own_array_ |= !is_local;
    return is_local ? concat("v", number) : names_[number];
  }

  // Any entry of `number`, whichever plane has it.
  std::string entry_of(int32_t number, const std::string& e) {
    const Instruction& in = at(number);
    if (in.op == Op::constant) return concat("Real(", literal(in.value), ")");
    if (program_.is_invariant(number) && in.size > 1)
      return concat("__ldg(w.tables + ", invariants_.place_of({number, 1, in.size, 0, 1}), " + ", e, ")");
    if (program_.is_invariant(number)) {
      const int32_t place = invariants_.place_of_scalar(number);
      return place < kMaxBoundInvariants ? concat("u", number) : concat("fresh(unbound + ", place, ")");
    }
    if (in.size == 1) return concat("v", *read_scalars_.insert(number).first);
    return crew_[number].is_inlined ? moved(number, e)
                                    : concat("w.published(", crew_[number].published_at, " + ", e, ")");
  }

  std::string moved(int32_t number, const std::string& e) {
    return moved_entry(program_, number, e,
                       [&](int32_t value, const std::string& where) { return entry_of(value, where); });
  }

  std::string factor(int32_t product, int side) {
    const ProductShape shape = program_.shape(product);
    const Factor& layout = side ? shape.right : shape.left;
    const int32_t number = program_.operand(product, side);
    if (!program_.is_invariant(number)) {
      return concat("PublishedFactor<", layout.outer, ", ", layout.inner, ">{&w.published(",
                    crew_[number].published_at, ")}");
    }
    const Invariants::Table table{number, layout.count, shape.depth, layout.outer, layout.inner};
    return concat("TableFactor<", table.pitch(), ">{w.tables + ", invariants_.place_of(table), "}");
  }

  // The matrix is stored column by column, so that one packet serves several rows.
  void write_tiled_product(int32_t number) {
    const ProductShape shape = program_.shape(number);
    const int side = program_.is_invariant(program_.operand(number, 1));
    const Factor& matrix = side ? shape.right : shape.left;
    const Invariants::Table columns{program_.operand(number, side), shape.depth, matrix.count, matrix.inner,
                                    matrix.outer};
    const std::string vectors = factor(number, 1 - side);
    phase().products +=
        concat("    multiply_tile<", product_type(program_, number), ", ", side, ">(w, TableFactor<",
               columns.pitch(), ">{w.tables + ", invariants_.place_of(columns), "}, ", vectors, ", ",
               crew_[number].collected_at, ");\n");
  }

  // Writes the work of the phase before, and gives the expression that reads its result.
  std::string collected(int32_t number) {
    const Instruction& in = at(number);
    const int64_t place = crew_[number].collected_at;
    --phase_;
    if (in.op == Op::scatter) {
      const std::string amounts = reader_of(program_.operand(number, 0)),
                        indices = reader_of(program_.operand(number, 1));
      phase().products += concat("    scatter(w, ", place, ", ", in.size, ", ", at(in.operands[0]).size, ", ",
                                 amounts, ", ", indices, ");\n");
    } else if (crew_.is_tiled(number)) {
      write_tiled_product(number);
    } else {
      const std::string left = name_of(in.operands[0]), right = name_of(in.operands[1]);
      phase().products += concat("    Real dot", number, " = 0;\n");
      run_of_own_path(in.slot) +=
          concat("    dot", number, " = fma(", left, ", ", right, ", dot", number, ");\n");
      phase().endings += concat("    w.published(", place, " + w.plane) = dot", number, ";\n");
    }
    ++phase_;
    return crew_.is_dot(number) ? concat("total_of_planes(w, ", place, ")")
                                : concat("w.published(", at_entry(in, place), ")");
  }

  std::string reader_of(int32_t number) {
    return concat("[&](int k) -> Real { return ", entry_of(number, "k"), "; }");
  }

  void write_crossing_sum(int32_t number) {
    const int32_t reader = program_.reader(number), slot = at(number).slot;
    if (const Instruction& in = at(reader); in.op == Op::scatter) {
      const std::string amount = name_of(in.operands[0]),
                        entry = position_at(name_of(in.operands[1]), in.size);
      std::vector<std::string>& terms = phase().scattered[{at(in.operands[0]).size, slot}];
      terms.push_back(concat("{", entry, ", ", amount, "}"));
      return;
    }
    const std::string left = factor(reader, 0), right = factor(reader, 1);
    const int64_t pending = std::exchange(pending_values_, pending_values_ + at(number).size);
    phase().products +=
        concat("    sum_product<", product_type(program_, reader), ">(w, ", sums_.in_row.at(slot), ", ",
               pending, ", position, ", left, ", ", right, ");\n");
  }

  std::string noise() const { return loops_.empty() ? "w.noise" : concat("noise", loops_.back().number); }
  std::string turn() const { return loops_.empty() ? "index" : concat("turn", loops_.back().number); }

  // A lane past the last path may hold anything, and so takes no turn.
  void open_loop(int32_t number) {
    std::string& body = phase().scalars;
    body += concat("    const Noise<M> noise", number, "{w.noise.path_low, w.noise.path_high, loop_key(",
                   noise(), ".key, ", loops_.size(), ", ", turn(), ")};\n");
    loops_.push_back({number, body.size()});
    body += concat("#pragma unroll 1\n    for (unsigned ", turn(), " = 0; v", at(number).slot, " > 0 && ",
                   turn(), " < kMaxTurns && w.lane < w.paths; ++", turn(), ") {\n");
  }

  void close_loop() {
    const int32_t loop = loops_.back().number, last = at(loop).row;
    std::string writes;
    for (int32_t number = last - (loop - at(loop).slot) + 1; number <= last; ++number) {
      phase().scalars += concat("    const Real v", number, " = ", name_of(at(number).operands[0]), ";\n");
      writes += concat("    v", at(number).slot, " = v", number, ";\n");
    }
    phase().scalars += writes + "    }\n";
    loops_.pop_back();
  }

  std::string draw_in_loop(int32_t number) {
    const Instruction& in = at(number);
    phase().scalars.insert(loops_.back().position, concat("    Four<Real> b", number, "{};\n"));
    phase().scalars += concat("    if (", turn(), " % 4 == 0) b", number, " = ", info(in.op).name, "s(",
                              noise(), ", ", in.slot, "u, ", turn(), " / 4);\n");
    return concat("pick(b", number, ", ", turn(), " % 4)");
  }

  std::string tape_slot(const Instruction& in) const {
    const bool stepping = section_ == Section::step || section_ == Section::step_back;
    return concat(stepping ? "w.step_slot(" : "w.observe_slot(",
                  stepping ? program_.step_saves : program_.observe_saves, ", ", at_entry(in, in.offset),
                  ", position)");
  }

  std::string from_block(int32_t number, const std::string& block) {
    const Instruction& in = at(number);
    if (!fits_registers(in.size)) {
      const std::string place = concat(take_held(4 * slots_of(in.size)), " + 4 * slot");
      fetch_ += for_entries(in.size, concat("    w.hold_block(", place, ", ", block, ");\n"));
      return concat("w.held(", place, " + phase)");
    }
    const std::string name = concat("b", number, in.size > 1 ? "[slot]" : "[0]");
    members_ += concat("  Four<Real> b", number, "[", slots_of(in.size), "];\n");
    fetch_ += shared_out(in, concat("    ", name, " = ", block, ";\n"));
    return concat("pick(", name, ", phase)");
  }

  // "port, row, tile" for a tensor whose entries each go through a tile of their own.
  std::string take_tiles(int64_t port, const Instruction& in) {
    const int64_t first = std::exchange(tile_, tile_ + slots_of(in.size));
    tiles_ = std::max(tiles_, tile_);
    return concat(port, ", ", at_entry(in, in.row), ", ", first, in.size > 1 ? " + slot" : "");
  }

  // Whether `number` is kept above the subnormals, whose care would cost a square root three instructions.
  bool is_normal(int32_t number) const {
    if (at(number).op != Op::max) return false;
    const Instruction& bound = at(program_.operand(number, 1));
    return bound.op == Op::constant && bound.value >= std::numeric_limits<float>::min();
  }

  std::string value(int32_t number) {
    const Instruction& in = at(number);
    const char* const name = info(in.op).name;
    switch (in.op) {
      case Op::index:
        return "static_cast<Real>(index)";
      case Op::column:
        return "static_cast<Real>(position)";
      case Op::get:
        return states_[in.slot];
      case Op::uniform:
      case Op::normal:
      case Op::exponential:
        if (!loops_.empty()) return draw_in_loop(number);
        if (around(number).is_inside) return concat("pick(b", number, ", phase)");
        return from_block(number, concat(name, "s(w.noise, ", at_entry(in, in.slot), ", block >> 2)"));
      case Op::gamma:
      case Op::poisson:
        return concat(name, "<M>(", noise(), ", ", in.slot, "u, ", turn(), ", ", name_of(in.operands[0]),
                      in.op == Op::poisson ? ", " + name_of(in.operands[1]) : "", ")");
      case Op::carry:
        return name_of(in.operands[0]);
      case Op::lookup:
        return concat("w.look_up(", in.slot, ", ", program_.inputs[in.slot].rows(), ", ",
                      name_of(in.operands[0]), ", position)");
      case Op::restore:
        if (section_ != Section::step_back || !unrolls_steps_ || crew_.has_crew()) return tape_slot(in);
        return from_block(number,
                          concat("w.restore_block(", program_.step_saves, ", ", in.offset, ", block)"));
      case Op::load: {
        if (program_.inputs[in.slot].kind == Kind::curve)
          return concat("__ldg(w.address(", in.slot, ", ", at_entry(in, in.row), ", position))");
        if (section_ == Section::end)
          return concat("w.load_directly(", in.slot, ", ", at_entry(in, in.row), ", 0)");
        const std::string where = take_tiles(in.slot, in);
        stage_in_ += shared_out(in, concat("    w.move<false>(", where, ", position, positions);\n"));
        return concat("w.load(", where, ", position, phase)");
      }
      case Op::slice:
      case Op::join:
        return moved(number, in.size > 1 ? "e" : "0");
      case Op::gather:
        return entry_of(program_.operand(number, 0),
                        position_at(name_of(in.operands[1]), at(in.operands[0]).size));
      case Op::scatter:
      case Op::product:
        return collected(number);
      case Op::sqrt:
        return concat(is_normal(program_.operand(number, 0)) ? "M::sqrt_positive(" : "op_sqrt(",
                      name_of(in.operands[0]), ")");
      default:
        return math_call(in, [&](int32_t operand) { return name_of(operand); });
    }
  }

  std::string place_of_sum(const Instruction& in) const { return at_entry(in, sums_.in_row.at(in.slot)); }

  bool is_in_bulk(int32_t number) const {
    return is_sum(at(number).op) && program_.reader(number) == number &&
           sums_.in_bulk.contains(at(number).slot);
  }

  // Whether the sum `number` is followed by that of its squares, which then takes no row of its own.
  bool squares_with(int32_t number) const {
    return at(number).op == Op::sum && number + 1 < program_.end(Section::end) && is_in_bulk(number + 1) &&
           at(number + 1).op == Op::sum_squares &&
           program_.operand(number, 0) == program_.operand(number + 1, 0);
  }

  std::string sum_in_bulk(int32_t number) {
    const Instruction& in = at(number);
    const std::string squares = squares_with(number) ? place_of_sum(at(number + 1)) : "-1";
    const std::string places =
        in.op == Op::sum ? concat(place_of_sum(in), ", ", squares) : "-1, " + place_of_sum(in);
    return concat("bulk.add(w, ", places, ", ", name_of(in.operands[0]), ")");
  }

  std::string effect(const Instruction& in) {
    const std::string operand = name_of(in.operands[0]);
    if (in.op == Op::save) return concat(tape_slot(in), " = ", operand);
    if (is_sum(in.op)) return concat("w.", info(in.op).name, "(", place_of_sum(in), ", ", operand, ")");
    if (program_.outputs[in.slot].kind == Kind::curve) {
      return concat("w.sum_curve(", sums_.row.entries, ", ", at_entry(in, first_curves_[in.slot] + in.row),
                    ", position, ", operand, ")");
    }
    const int64_t port = std::ssize(program_.inputs) + in.slot;
    if (section_ == Section::end)
      return concat("w.store_directly(", port, ", ", at_entry(in, in.row), ", 0, ", operand, ")");
    const std::string where = take_tiles(port, in);
    stage_out_ += shared_out(in, concat("    w.move<true>(", where, ", position, positions);\n"));
    return concat("w.store(", where, ", position, phase, ", operand, ")");
  }

  const Program& program_;
  const CrewPlan& crew_;
  const SumLayout& sums_;
  bool unrolls_steps_, unrolls_points_;  // The second is for blocks that store every point.
  std::vector<int64_t> first_curves_;
  // The expression for the entry at hand of each array that can be read in a later phase, and of each state.
  std::vector<std::string> names_, states_;
  Invariants invariants_;
  int64_t tile_ = 0, tiles_ = 0, held_values_ = 0, pending_values_ = 0;
  std::string members_, methods_;

  // These belong to the section that is being written.
  Section section_ = Section::start;
  std::vector<Phase> phases_;
  int32_t phase_ = 0;
  std::vector<OpenLoop> loops_;
  BranchSource branches_;
  // What the instruction at hand has read, apart from invariants, the exchange and the values of its own run.
  std::set<int32_t> read_scalars_;
  bool reads_own_array_ = false;
  std::string fetch_, stage_in_, stage_out_;
};

}  // namespace

ModelSource render_model(const Program& program, const CrewPlan& crew, const SumLayout& sums) {
  return ModelWriter(program, crew, sums).write();
}

}  // namespace tensor0::cuda
