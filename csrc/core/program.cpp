#include "core/program.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/regions.h"
#include "core/text_cache.h"
#include "core/token_reader.h"

namespace tensor0 {
namespace {

class ProgramReader {
 public:
  ProgramReader(std::string_view text, Program& program)
      : tokens_(text, "program", "Pass the text of a Program that torch_tensor0 traced."), program_(program) {
    program_.text = text;
  }

  void read() && {
    tokens_.expect_header("tensor0-program", kProgramVersion);
    while (tokens_.accept("input")) program_.inputs.push_back(read_port());
    while (tokens_.accept("output")) program_.outputs.push_back(read_port());
    if (program_.outputs.empty()) tokens_.malformed("it declares no output");
    tokens_.expect("states");
    program_.states = tokens_.integer("the number of states", 0, kMaxSlots);
    states_.resize(program_.states);
    stored_.resize(program_.outputs.size());
    for (int index = 0; index < kSectionCount; ++index) read_section(static_cast<Section>(index));
    if (tokens_.accept("origin")) {
      program_.origin = tokens_.rest();
    } else if (!tokens_.done()) {
      tokens_.malformed("'", TokenReader::printable(tokens_.word("")),
                        "' is not an opcode or the next section");
    }
    if (stores_ != output_rows()) tokens_.malformed("it leaves an output unwritten");
    find_what_is_only_summed();
  }

 private:
  // A state, a tape slot or a sum.
  struct Slot {
    int32_t offset = 0, size = 0;
  };

  Port read_port() {
    const std::string_view kind = tokens_.word("a port kind");
    const auto* found = std::find(std::begin(kKindNames), std::end(kKindNames), kind);
    if (found == std::end(kKindNames))
      tokens_.malformed("'", TokenReader::printable(kind), "' is not a port kind");
    if (std::ssize(program_.inputs) + std::ssize(program_.outputs) >= kMaxPorts) {
      tokens_.malformed("it has more than ", kMaxPorts, " inputs and outputs");
    }
    std::string name = TokenReader::printable(tokens_.word("a port name"));
    const auto width = static_cast<int32_t>(tokens_.integer("a port width", 0, kMaxArraySize));
    return {static_cast<Kind>(found - kKindNames), std::move(name), width};
  }

  int64_t output_rows() const {
    int64_t rows = 0;
    for (const Port& port : program_.outputs) rows += port.rows();
    return rows;
  }

  void read_section(Section section) {
    section_ = section;
    const int index = static_cast<int>(section);
    program_.section_starts[index] = size();
    states_set_.clear();
    if (tokens_.accept(kSectionNames[index])) {
      while (const OpInfo* op = accept_opcode()) read_instruction(static_cast<Op>(op - kOps));
    }
    program_.section_starts[index + 1] = size();
    if (carries_ || !loops_.empty()) tokens_.malformed("a loop lacks its 'loop' or a 'next'");
    if (section == Section::start && std::ssize(states_set_) != program_.states &&
        (tokens_.done() || at_section())) {
      tokens_.malformed("section start must set every state");
    }
  }

  // False at a stray word, which read() reports in a more useful way.
  bool at_section() const {
    TokenReader ahead = tokens_;
    return ahead.accept("origin") ||
           std::ranges::any_of(kSectionNames, [&](auto* name) { return ahead.accept(name); });
  }

  const OpInfo* accept_opcode() {
    for (const OpInfo& op : kOps) {
      if (tokens_.accept(op.name)) return &op;
    }
    return nullptr;
  }

  void read_instruction(Op op) {
    if (size() >= kMaxInstructions) tokens_.malformed("it has more than ", kMaxInstructions, " instructions");
    if (!(info(op).sections >> static_cast<int>(section_) & 1)) {
      tokens_.malformed("'", info(op).name, "' may not appear in section ",
                        kSectionNames[static_cast<int>(section_)]);
    }
    Instruction instruction{op};
    if (!is_effect(op)) instruction.size = tokens_.bracketed("a size", 1, kMaxArraySize);
    for (int i = 0; i < info(op).operands; ++i) instruction.operands[i] = read_operand();
    if (is_effect(op) && op != Op::loop) instruction.size = size_of(instruction, 0);
    if ((entries_ += instruction.size) > kMaxEntries)
      tokens_.malformed("its values have more than ", kMaxEntries, " entries in all");
    read_fields(instruction);
    if (!has_agreeing_sizes(instruction)) {
      tokens_.malformed("'", info(op).name, "' of size ", instruction.size,
                        " does not fit the sizes of its operands or its place");
    }
    in_closed_loop_.push_back(false);
    follow_loops(instruction);
    program_.instructions.push_back(instruction);
  }

  int32_t size_of(const Instruction& instruction, int operand) const {
    return program_.instructions[instruction.operands[operand]].size;
  }

  bool has_agreeing_sizes(const Instruction& in) const {
    int64_t sizes[3] = {1, 1, 1};
    for (int i = 0; i < info(in.op).operands; ++i) sizes[i] = size_of(in, i);
    const auto [a, b, c] = sizes;
    const int64_t largest = std::max({a, b, c});
    const auto serves = [&](int64_t size) { return size == 1 || size == in.size; };
    if (is_scalar_only(in.op) || !loops_.empty()) return in.size == 1 && largest == 1;
    if (is_math(in.op)) return in.size == largest && serves(a) && serves(b) && serves(c);
    if (is_marker(in.op)) return in.size == a && (in.op == Op::discrete || (serves(b) && serves(c)));
    switch (in.op) {
      case Op::slice:
        return in.slot + in.size <= a;
      case Op::join:
        return in.size == a + b;
      case Op::gather:
        return in.size == b;
      case Op::scatter:
        return a == b;
      case Op::product:
        return a % in.slot == 0 && b % in.slot == 0 && in.size == (a / in.slot) * (b / in.slot);
      default:
        return true;
    }
  }

  void follow_loops(Instruction& instruction) {
    const Op op = instruction.op;
    const bool is_closing = !loops_.empty() && loops_.back().nexts > 0;
    const bool fits = op == Op::loop   ? carries_ > 0 && std::ssize(loops_) < kMaxLoopDepth
                      : op == Op::next ? carries_ == 0 && !loops_.empty()
                                       : !is_closing && (op == Op::carry || carries_ == 0) &&
                                             (loops_.empty() || may_be_in_loop(op));
    if (!fits) {
      tokens_.malformed("'", info(op).name,
                        "' is out of place: a loop is carries, 'loop', a body without states or "
                        "effects, and a 'next' for each carry, at most ",
                        kMaxLoopDepth, " deep");
    }
    if (op == Op::carry && instruction.operands[0] >= size() - carries_++)
      tokens_.malformed("a carry starts from another carry of its own loop");
    if (op == Op::loop) {
      instruction.slot = size() - std::exchange(carries_, 0);
      loops_.push_back({size(), 0});
    }
    if (op != Op::next) return;
    OpenLoop& open = loops_.back();
    Instruction& loop = program_.instructions[open.number];
    instruction.slot = loop.slot + open.nexts++;
    if (instruction.slot + 1 < open.number) return;
    loop.row = size();
    std::fill(in_closed_loop_.begin() + open.number, in_closed_loop_.end(), true);
    loops_.pop_back();
  }

  int32_t read_operand() {
    const auto number = static_cast<int32_t>(tokens_.integer("an operand", 0, size() - 1));
    const bool in_scope = number >= program_.begin(section_) || program_.is_invariant(number);
    if (!in_scope || in_closed_loop_[number] || is_effect(program_.instructions[number].op)) {
      tokens_.malformed("operand ", number, " is not a value of this section or of setup");
    }
    return number;
  }

  void read_fields(Instruction& in) {
    const bool observing = section_ == Section::observe || section_ == Section::observe_back;
    std::vector<Slot>& saves = observing ? observe_saves_ : step_saves_;
    switch (in.op) {
      case Op::constant:
        in.value = tokens_.number<double>("a number");
        return;
      case Op::constants:
        in.offset = static_cast<int32_t>(program_.numbers.size());
        for (int32_t e = 0; e < in.size; ++e) program_.numbers.push_back(tokens_.number<double>("a number"));
        return;
      case Op::slice:
        in.slot = tokens_.integer("a first entry", 0, kMaxArraySize - 1);
        return;
      case Op::product:
        in.slot = tokens_.integer("a depth", 1, kMaxArraySize);
        in.row = tokens_.integer("a choice of turned factors", 0, 3);
        return;
      case Op::get:
      case Op::set:
        return read_state(in);
      case Op::param:
      case Op::load:
        in.slot = tokens_.integer("an input", 0, std::ssize(program_.inputs) - 1);
        return read_row(in, program_.inputs[in.slot]);
      case Op::lookup:
        in.slot = tokens_.integer("an input", 0, std::ssize(program_.inputs) - 1);
        return check_kind(program_.inputs[in.slot], program_.inputs[in.slot].kind == Kind::curve);
      case Op::store:
        in.slot = tokens_.integer("an output", 0, std::ssize(program_.outputs) - 1);
        read_row(in, program_.outputs[in.slot]);
        return record_store(in);
      // Tape slots and sums are numbered in the order that they are first written, so none has a gap.
      case Op::save:
        in.slot = tokens_.integer("a tape slot", std::ssize(saves), std::ssize(saves));
        saves.push_back(new_slot(in, observing ? program_.observe_saves : program_.step_saves));
        return use_slot(in, saves);
      case Op::sum:
      case Op::sum_squares:
        in.slot = tokens_.integer("a sum", 0, std::ssize(sums_));
        program_.accumulates |= in.slot < std::ssize(sums_);
        if (in.slot == std::ssize(sums_)) sums_.push_back(new_slot(in, program_.sums));
        program_.accumulates |=
            section_ == Section::end ? program_.sums > kFewSums : section_ != Section::start_back;
        return use_slot(in, sums_);
      case Op::restore:
        in.slot = tokens_.integer("a tape slot", 0, std::ssize(saves) - 1);
        return use_slot(in, saves);
      case Op::total:
        in.slot = tokens_.integer("a sum", 0, std::ssize(sums_) - 1);
        return use_slot(in, sums_);
      default:
        if (info(in.op).fields > 0) in.slot = tokens_.integer("a draw site", 0, kMaxSlots - in.size);
    }
  }

  static Slot new_slot(const Instruction& in, int32_t& entries) {
    return {std::exchange(entries, entries + in.size), in.size};
  }

  void use_slot(Instruction& in, const std::vector<Slot>& slots) const {
    in.offset = slots[in.slot].offset;
    if (in.size == slots[in.slot].size) return;
    tokens_.malformed("'", info(in.op).name, "' has size ", in.size, ", but its place has size ",
                      slots[in.slot].size);
  }

  void read_state(Instruction& in) {
    in.slot = tokens_.integer("a state", 0, program_.states - 1);
    if (in.op == Op::set && !states_set_.insert(in.slot).second)
      tokens_.malformed("'set' writes the same place twice");
    if (section_ == Section::start) states_[in.slot] = new_slot(in, program_.state_entries);
    use_slot(in, states_);
  }

  void read_row(Instruction& in, const Port& port) {
    const bool stepping = section_ == Section::step || section_ == Section::step_back;
    const bool scalar = section_ == Section::setup || section_ == Section::finish;
    const Kind usual = scalar ? Kind::param : section_ == Section::end ? Kind::payoff : Kind::path;
    const bool fits = stepping ? port.kind == Kind::curve || port.kind == Kind::stream : port.kind == usual;
    check_kind(port, fits);
    in.row = tokens_.integer("a component", 0, port.rows() - in.size);
  }

  void record_store(const Instruction& in) {
    std::map<int32_t, int32_t>& ends = stored_[in.slot];
    const auto after = ends.lower_bound(in.row + in.size);
    if (after != ends.begin() && std::prev(after)->second > in.row)
      tokens_.malformed("'store' writes the same place twice");
    ends.emplace(in.row, in.row + in.size);
    stores_ += in.size;
  }

  void find_what_is_only_summed() {
    std::vector<Instruction>& all = program_.instructions;
    for (int32_t number = 0; number < size(); ++number) {
      Instruction& in = all[number];
      if (is_marker(in.op)) continue;
      for (int i = 0; i < info(in.op).operands && in.op != Op::sum; ++i)
        all[program_.operand(number, i)].is_only_summed = false;
      const auto varies = [&](int i) { return !program_.is_invariant(program_.operand(number, i)); };
      const bool is_per_path = !program_.is_invariant(number) && number < program_.begin(Section::finish);
      in.is_only_summed =
          is_per_path && (in.op == Op::scatter || (in.op == Op::product && varies(0) && varies(1)));
    }
  }

  void check_kind(const Port& port, bool fits) const {
    if (fits) return;
    tokens_.malformed("section ", kSectionNames[static_cast<int>(section_)], " cannot use ",
                      kKindNames[static_cast<int>(port.kind)], " '", port.name, "'");
  }

  int32_t size() const { return static_cast<int32_t>(program_.instructions.size()); }

  struct OpenLoop {
    int32_t number, nexts;
  };

  TokenReader tokens_;
  Program& program_;
  Section section_ = Section::setup;
  std::vector<Slot> states_, sums_, observe_saves_, step_saves_;
  std::set<int32_t> states_set_;                    // In this section.
  std::vector<std::map<int32_t, int32_t>> stored_;  // For each output: where each store starts and ends.
  int64_t stores_ = 0, entries_ = 0;
  int32_t carries_ = 0;  // Those that still wait for their `loop`.
  std::vector<OpenLoop> loops_;
  std::vector<bool> in_closed_loop_;
};

}  // namespace

std::shared_ptr<Program> read_program(std::string_view text) {
  const auto program = std::make_shared<Program>();
  ProgramReader(text, *program).read();
  return program;
}

std::shared_ptr<const Program> load_program(std::string_view text) {
  static TextCache<Program> cache(1024, 64 << 20);
  return cache.get(text, [&] {
    const auto program = read_program(text);
    gather_regions(*program);
    return program;
  });
}

}  // namespace tensor0
