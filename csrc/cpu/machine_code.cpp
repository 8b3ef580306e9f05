#include "cpu/machine_code.h"

#include <algorithm>
#include <set>

namespace tensor0::cpu {
namespace {

class Assembler {
 public:
  explicit Assembler(const Program& program)
      : program_(program),
        registers_(program.instructions.size(), -1),
        last_use_(program.instructions.size(), -1) {
    code_.registers = program.states;
  }

  MachineCode assemble() && {
    for (int index = 0; index < kSectionCount; ++index) {
      const auto section = static_cast<Section>(index);
      const bool scalar = section == Section::setup || section == Section::finish;
      code_.sections[index] = scalar ? assemble_scalar(section) : assemble_per_path(section);
    }
    return std::move(code_);
  }

 private:
  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  int32_t operand(int32_t number, int i) const { return program_.source(at(number).operands[i]); }
  int operand_count(int32_t number) const {
    return is_marker(at(number).op) ? 0 : info(at(number).op).operands;
  }

  // Markers, and the operands that only they name, are for differentiation alone.
  bool is_needed(int32_t number) const { return is_effect(at(number).op) || last_use_[number] >= 0; }

  SectionCode assemble_scalar(Section section) const {
    SectionCode code;
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      if (!is_math(at(number).op)) continue;
      Operation operation{at(number).op, number, {}, 0, 0};
      for (int i = 0; i < operand_count(number); ++i) operation.operands[i] = operand(number, i);
      code.operations.push_back(operation);
    }
    return code;
  }

  SectionCode assemble_per_path(Section section) {
    const int32_t begin = program_.begin(section), end = program_.end(section);
    find_last_uses(begin, end);
    write_states_in_place(begin, end);
    free_ = temporaries_;
    SectionCode code;
    for (int32_t number = begin; number < end; ++number) {
      const Op op = at(number).op;
      if (op == Op::get) registers_[number] = at(number).slot;
      if (op == Op::sum) code_.sums.push_back(register_of(operand(number, 0)));
      if (op == Op::loop) open_loop(number, code);
      if (op == Op::next && number == at(loops_.back().number).row) close_loop(code);
      const bool is_emitted = op != Op::get && op != Op::sum && op != Op::set && op < Op::loop;
      if (is_emitted && is_needed(number)) emit(number, code);
    }
    emit_sets(begin, end, code);
    return code;
  }

  // Sets and sums take effect when the section ends, so their operands live until then. So do carries, and
  // the values from outside a loop that each of its turns reads again.
  void find_last_uses(int32_t begin, int32_t end) {
    state_last_use_.assign(program_.states, -1);
    std::vector<int32_t> innermost(end - begin, -1);
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op == Op::carry) last_use_[number] = end;
      if (at(number).op == Op::loop)
        std::fill_n(&innermost[number - begin], at(number).row - number + 1, number);
    }
    for (int32_t number = end - 1; number >= begin; --number) {
      if (!is_needed(number)) continue;
      const bool is_deferred = at(number).op == Op::set || at(number).op == Op::sum;
      for (int i = 0; i < operand_count(number); ++i) {
        const int32_t value = operand(number, i);
        int32_t& last = at(value).op == Op::get ? state_last_use_[at(value).slot] : last_use_[value];
        last = std::max(last, is_deferred || value < innermost[number - begin] ? end : number);
      }
    }
  }

  void open_loop(int32_t number, SectionCode& code) {
    loops_.push_back({number, code.operations.size()});
    code.operations.push_back({Op::loop, 0, {registers_[at(number).slot]}, 0, 0});
  }

  // All carries change at once: one that feeds another is set aside, and the condition is written last.
  void close_loop(SectionCode& code) {
    const auto [loop, position] = loops_.back();
    loops_.pop_back();
    const int32_t first = at(loop).slot, last = at(loop).row;
    std::vector<Operation> writes;
    for (int32_t number = last; number > last - (loop - first); --number) {
      const int32_t value = operand(number, 0), carry = registers_[at(number).slot];
      const int32_t from =
          at(value).op == Op::carry ? set_aside(register_of(value), code) : register_of(value);
      writes.push_back({Op::next, carry, {registers_[first], from, carry}, 0, 0});
    }
    code.operations.insert(code.operations.end(), writes.begin(), writes.end());
    const size_t end = code.operations.size();
    for (const int32_t reg : lasting_values(loop)) code.operations.push_back({Op::carry, reg, {}, 0, 0});
    for (size_t i = position; i < end; ++i) {
      if (is_block_draw(code.operations[i].op) && code.operations[i].result >= 0)
        code.operations.push_back({Op::uniform, -1, {}, code.operations[i].place, 0});
    }
    code.operations[position].place = static_cast<int32_t>(end - position - 1);
    code.operations[position].site = static_cast<uint32_t>(code.operations.size() - end);
  }

  // The registers of the carries, and of whatever differs between paths and comes from outside.
  std::set<int32_t> lasting_values(int32_t loop) const {
    std::set<int32_t> lasting(&registers_[at(loop).slot], &registers_[loop]);
    for (int32_t number = loop; number <= at(loop).row; ++number) {
      for (int i = 0; i < operand_count(number); ++i) {
        const int32_t value = operand(number, i);
        if (value < loop && !program_.is_invariant(value) && registers_[value] >= 0)
          lasting.insert(registers_[value]);
      }
    }
    return lasting;
  }

  int32_t set_aside(int32_t from, SectionCode& code) {
    return code.operations.emplace_back(Operation{Op::set, take_temporary(), {from}, 0, 0}).result;
  }

  // A new value can be computed straight into its state if the old one is not read afterwards.
  void write_states_in_place(int32_t begin, int32_t end) {
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op != Op::set) continue;
      const int32_t value = operand(number, 0), state = at(number).slot;
      const bool computed_here = value >= begin && at(value).op != Op::get && registers_[value] < 0;
      if (computed_here && state_last_use_[state] <= value) registers_[value] = state;
    }
  }

  void emit(int32_t number, SectionCode& code) {
    const Instruction& instruction = at(number);
    Operation operation{instruction.op, 0, {}, instruction.slot, static_cast<uint32_t>(instruction.slot)};
    for (int i = 0; i < operand_count(number); ++i) operation.operands[i] = register_of(operand(number, i));
    for (int i = 0; i < operand_count(number); ++i) release_after(operand(number, i), number);
    if (!is_effect(instruction.op)) {
      if (registers_[number] < 0) registers_[number] = take_temporary();
      operation.result = registers_[number];
    }
    if (is_block_draw(instruction.op)) operation.place = reserve(4);
    if (instruction.op == Op::lookup) operation.place = program_.inputs[instruction.slot].rows();
    if (instruction.op == Op::load || instruction.op == Op::store) {
      operation.place = reserve(kStagedPositions);
      (instruction.op == Op::load ? code.loads : code.stores)
          .push_back({instruction.slot, instruction.row, operation.place});
    }
    code.operations.push_back(operation);
  }

  // All states change at once, so an old state that feeds another is set aside before any is written.
  void emit_sets(int32_t begin, int32_t end, SectionCode& code) {
    std::vector<Operation> writes;
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op != Op::set) continue;
      int32_t from = register_of(operand(number, 0));
      if (from == at(number).slot) continue;
      if (at(operand(number, 0)).op == Op::get) from = set_aside(from, code);
      writes.push_back({Op::set, at(number).slot, {from}, 0, 0});
    }
    code.operations.insert(code.operations.end(), writes.begin(), writes.end());
  }

  int32_t register_of(int32_t value) {
    if (registers_[value] < 0) {
      registers_[value] = reserve(1);
      code_.invariants.push_back({value, registers_[value]});
    }
    return registers_[value];
  }

  void release_after(int32_t value, int32_t use) {
    if (last_use_[value] != use || program_.is_invariant(value) || registers_[value] < program_.states)
      return;
    last_use_[value] = -1;  // An instruction may name the same operand twice.
    free_.push_back(registers_[value]);
  }

  int32_t take_temporary() {
    if (free_.empty()) return temporaries_.emplace_back(reserve(1));
    const int32_t reg = free_.back();
    free_.pop_back();
    return reg;
  }

  int32_t reserve(int32_t count) { return (code_.registers += count) - count; }

  struct OpenLoop {
    int32_t number;
    size_t position;  // Among the operations.
  };

  const Program& program_;
  MachineCode code_;
  std::vector<OpenLoop> loops_;
  std::vector<int32_t> registers_, last_use_, state_last_use_, temporaries_, free_;
};

}  // namespace

const MachineCode& machine_code(const Program& program) {
  return program.memo<MachineCode>({}, [&] { return Assembler(program).assemble(); });
}

}  // namespace tensor0::cpu
