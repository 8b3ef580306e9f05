#include "core/program.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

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
    for (int index = 0; index < kSectionCount; ++index) read_section(static_cast<Section>(index));
    if (tokens_.accept("origin")) {
      program_.origin = tokens_.rest();
    } else if (!tokens_.done()) {
      tokens_.malformed("'", TokenReader::printable(tokens_.word("")),
                        "' is not an opcode or the next section");
    }
    if (stores_ != output_rows()) tokens_.malformed("it leaves an output unwritten");
  }

 private:
  Port read_port() {
    const std::string_view kind = tokens_.word("a port kind");
    const auto* found = std::find(std::begin(kKindNames), std::end(kKindNames), kind);
    if (found == std::end(kKindNames))
      tokens_.malformed("'", TokenReader::printable(kind), "' is not a port kind");
    if (std::ssize(program_.inputs) + std::ssize(program_.outputs) >= kMaxPorts) {
      tokens_.malformed("it has more than ", kMaxPorts, " inputs and outputs");
    }
    std::string name = TokenReader::printable(tokens_.word("a port name"));
    const auto width = static_cast<int32_t>(tokens_.integer("a port width", 0, kMaxSlots));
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
    written_.clear();
    if (tokens_.accept(kSectionNames[index])) {
      while (const OpInfo* op = accept_opcode()) read_instruction(static_cast<Op>(op - kOps));
    }
    program_.section_starts[index + 1] = size();
    if (carries_ || !loops_.empty()) tokens_.malformed("a loop lacks its 'loop' or a 'next'");
    if (section == Section::start && std::ssize(written_) != program_.states &&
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
    for (int i = 0; i < info(op).operands; ++i) instruction.operands[i] = read_operand();
    if (op == Op::constant) instruction.value = tokens_.number<double>("a number");
    if (info(op).fields > 0) instruction.slot = read_slot(op);
    if (info(op).fields > 1) instruction.row = read_row(instruction);
    if (op == Op::lookup)
      check_kind(program_.inputs[instruction.slot], program_.inputs[instruction.slot].kind == Kind::curve);
    in_closed_loop_.push_back(false);
    follow_loops(instruction);
    if (is_effect(op) && op < Op::loop && !written_.emplace(op, instruction.slot, instruction.row).second) {
      tokens_.malformed("'", info(op).name, "' writes the same place twice");
    }
    stores_ += op == Op::store;
    program_.instructions.push_back(instruction);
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

  int32_t read_slot(Op op) {
    const bool observing = section_ == Section::observe || section_ == Section::observe_back;
    int32_t& saves = observing ? program_.observe_saves : program_.step_saves;
    switch (op) {
      case Op::get:
      case Op::set:
        return tokens_.integer("a state", 0, program_.states - 1);
      case Op::param:
      case Op::load:
      case Op::lookup:
        return tokens_.integer("an input", 0, std::ssize(program_.inputs) - 1);
      case Op::store:
        return tokens_.integer("an output", 0, std::ssize(program_.outputs) - 1);
      // Tape slots and sums are numbered in the order that they are written, so none has a gap.
      case Op::save:
        tokens_.integer("a tape slot", saves, saves);
        return saves++;
      case Op::sum:
        tokens_.integer("a sum", program_.sums, program_.sums);
        return program_.sums++;
      case Op::restore:
        return tokens_.integer("a tape slot", 0, saves - 1);
      case Op::total:
        return tokens_.integer("a sum", 0, program_.sums - 1);
      default:
        return tokens_.integer("a draw site", 0, kMaxSlots - 1);
    }
  }

  int32_t read_row(const Instruction& instruction) {
    const Port& port = (instruction.op == Op::store ? program_.outputs : program_.inputs)[instruction.slot];
    const bool stepping = section_ == Section::step || section_ == Section::step_back;
    const bool scalar = section_ == Section::setup || section_ == Section::finish;
    const bool fits = stepping ? port.kind == Kind::curve || port.kind == Kind::stream
                               : port.kind == (scalar ? Kind::param : Kind::path);
    check_kind(port, fits);
    return tokens_.integer("a component", 0, port.rows() - 1);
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
  std::set<std::tuple<Op, int32_t, int32_t>> written_;
  int64_t stores_ = 0;
  int32_t carries_ = 0;  // Those that still wait for their `loop`.
  std::vector<OpenLoop> loops_;
  std::vector<bool> in_closed_loop_;
};

}  // namespace

std::shared_ptr<const Program> load_program(std::string_view text) {
  static TextCache<Program> cache(1024, 64 << 20);
  return cache.get(text, [&] {
    const auto program = std::make_shared<Program>();
    ProgramReader(text, *program).read();
    return program;
  });
}

}  // namespace tensor0
