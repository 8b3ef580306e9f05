#include "cpu/machine_code.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/integer.h"

namespace tensor0::cpu {
namespace {

// The action of an instruction that acts entry by entry.
Action action_of(Op op) {
  constexpr std::pair<Op, Action> kOthers[] = {{Op::load, Action::load},     {Op::restore, Action::restore},
                                               {Op::store, Action::store},   {Op::save, Action::save},
                                               {Op::index, Action::index},   {Op::column, Action::column},
                                               {Op::gather, Action::gather}, {Op::lookup, Action::lookup},
                                               {Op::gamma, Action::gamma},   {Op::poisson, Action::poisson}};
  for (const auto& [other, action] : kOthers) {
    if (op == other) return action;
  }
  return is_math(op) ? static_cast<Action>(op) : is_block_draw(op) ? Action::pick : Action::copy;
}

Operation operation_on(Action action, int32_t result, std::initializer_list<Place> operands) {
  Operation operation{.action = action, .result = result};
  for (int i = 0; const Place from : operands) {
    operation.sources[i] = from.is_shared ? Source::shared : Source::own;
    operation.operands[i++] = from.first;
  }
  return operation;
}

// [Runs] Neighbouring instructions on arrays of one size make a run. The machine takes one entry through the
// whole run before the next, so a value that is not read after its run needs one register and not a block.
class Assembler {
 public:
  explicit Assembler(const Program& program)
      : program_(program), values_(program.instructions.size()), shared_(program.instructions.size()) {
    code_.registers = program.state_entries;
    code_.lines.push_back(0);
    for (int32_t number = 0; number < std::ssize(program.instructions); ++number) {
      const bool is_scalar = program.is_invariant(number) || number >= program.begin(Section::finish);
      code_.lines.push_back(code_.lines.back() + (is_scalar ? lines_of(number) : 0));
      code_.has_product |= at(number).op == Op::product;
      values_[number].owner = number;
      values_[number].is_shared = program.is_invariant(number) || (!is_scalar && is_computed_once(number));
      if (is_scalar || at(number).op != Op::slice || at(number).size == 1) continue;
      values_[number].owner = values_[operand(number, 0)].owner;
      values_[number].first_entry = values_[operand(number, 0)].first_entry + at(number).slot;
    }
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
  struct Value {
    int32_t owner, first_entry = 0;  // A slice of an array is no copy, but a part of its owner's registers.
    int32_t last_use = -1, run_end = -1;
    int32_t readers = 0;     // Whatever may read an entry more than once counts as two.
    bool is_shared = false;  // It then gets registers only for the readers that need them.
    Place place;
  };

  // An operation for entry 0 of a run, and how far each of its numbers moves from one entry to the next.
  struct Repeated {
    Operation first, step;
    bool is_read_once;
  };

  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  int32_t operand(int32_t number, int i) const { return program_.operand(program_.reader(number), i); }
  int operand_count(int32_t number) const {
    return is_marker(at(number).op) ? 0 : info(at(program_.reader(number)).op).operands;
  }
  int32_t lines_of(int32_t number) const {
    return static_cast<int32_t>(ceil_div(at(number).size, kRegisterAlignment / sizeof(double)));
  }

  // Markers, and the operands that only they name, are for differentiation alone.
  bool is_needed(int32_t number) const { return is_effect(at(number).op) || values_[number].last_use >= 0; }
  bool is_emitted(int32_t number) const {
    return is_needed(number) && at(number).op != Op::get && at(number).op != Op::set;
  }
  bool reads_table(int32_t number) const {
    return at(number).op == Op::gather && program_.is_invariant(operand(number, 0));
  }
  bool is_entrywise(int32_t number) const {
    return reads_table(number) || (!crosses_entries(at(number).op) && !is_sum(at(number).op));
  }

  // The operands of its operation. A table is named in another way.
  int first_operand(int32_t number) const { return reads_table(number); }

  bool is_computed_once(int32_t number) const {
    if (at(number).size > 1 || !is_entrywise(number)) return false;
    Operation operation{.action = action_of(at(number).op)};
    for (int i = first_operand(number); i < operand_count(number); ++i)
      operation.sources[i] = values_[operand(number, i)].is_shared ? Source::shared : Source::own;
    return gives_shared(operation);
  }

  SectionCode assemble_scalar(Section section) const {
    SectionCode code;
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      if (crosses_entries(at(number).op)) add_crossing({0, number, {}, {}}, code);
      for (int32_t line = 0; is_math(at(number).op) && line < lines_of(number); ++line) {
        Operation operation{.action = action_of(at(number).op), .result = code_.lines[number] + line};
        for (int i = 0; i < operand_count(number); ++i) {
          operation.sources[i] = Source::own;
          operation.operands[i] = code_.lines[operand(number, i)] + (at(operand(number, i)).size > 1) * line;
        }
        code.operations.append(operation);
      }
    }
    code.operations.end_chain();
    return code;
  }

  static void add_crossing(Crossing crossing, SectionCode& code) {
    code.operations.end_chain();
    crossing.position = code.operations.size();
    code.crossings.push_back(crossing);
  }

  SectionCode assemble_per_path(Section section) {
    const int32_t begin = program_.begin(section), end = program_.end(section);
    find_last_uses(begin, end);
    find_runs(begin, end);
    write_states_in_place(begin, end);
    free_ = temporaries_;
    SectionCode code;
    reserve_blocks(begin, end, code);
    for (int32_t number = begin; number < end; ++number) {
      const Op op = at(number).op;
      for (const Region& region : program_.regions_at(number)) open_region(region, code);
      if (op == Op::get) values_[number].place = {at(number).offset};
      if (op == Op::loop) open_loop(number, code);
      if (op == Op::next && number == at(loops_.back().number).row) close_loop(code);
      if (op < Op::loop && is_emitted(number))
        is_entrywise(number) ? emit(number, code) : emit_crossing(number, code);
      for (const Region& region : program_.regions_at(number)) {
        if (values_[region.condition.value].last_use == number) release(region.condition.value);
      }
      for (; !region_ends_.empty() && region_ends_.back() == number + 1; region_ends_.pop_back())
        code.operations.close_skip();
    }
    emit_sets(begin, end, code);
    code.operations.end_chain();
    return code;
  }

  // A block that a region draws from is filled when the region first runs, if it does.
  void reserve_blocks(int32_t begin, int32_t end, SectionCode& code) {
    for (int32_t number = begin, guarded_end = 0; number < end; ++number) {
      for (const Region& region : program_.regions_at(number))
        guarded_end = std::max(guarded_end, region.end);
      if (!is_block_draw(at(number).op) || !is_needed(number)) continue;
      blocks_[number] = reserve(4 * at(number).size);
      if (number < guarded_end) code.operations.append({.action = Action::expire, .place = blocks_[number]});
    }
  }

  void open_region(const Region& region, SectionCode& code) {
    Operation skip = operation_on(Action::skip, 0, {place_of(region.condition.value)});
    skip.site = region.condition.holds;
    code.operations.open_skip(skip);
    region_ends_.push_back(region.end);
  }

  // Sets take effect when the section ends, so their operands live until then. So do carries, and the values
  // from outside a loop that each of its turns reads again.
  void find_last_uses(int32_t begin, int32_t end) {
    state_last_use_.assign(program_.states, -1);
    std::vector<int32_t> innermost(end - begin, -1);
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op == Op::carry) values_[number].last_use = end;
      if (at(number).op == Op::loop)
        std::fill_n(&innermost[number - begin], at(number).row - number + 1, number);
    }
    for (int32_t number = end - 1; number >= begin; --number) {
      if (!is_needed(number)) continue;
      for (int i = 0; i < operand_count(number); ++i) {
        const int32_t value = values_[operand(number, i)].owner;
        const bool is_repeat = (i > 0 && operand(number, i - 1) == value);
        const bool reads_once =
            is_entrywise(number) && value == operand(number, i) && at(value).size == at(number).size;
        note_read(value, at(number).op == Op::set || value < innermost[number - begin] ? end : number);
        values_[value].readers += reads_once ? !is_repeat : 2;
      }
      for (const Region& region : program_.regions_at(number)) {
        note_read(region.condition.value, number);
        values_[region.condition.value].readers += 2;
      }
    }
  }

  void note_read(int32_t value, int32_t number) {
    int32_t& last = at(value).op == Op::get ? state_last_use_[at(value).slot] : values_[value].last_use;
    last = std::max(last, number);
  }

  void find_runs(int32_t begin, int32_t end) {
    for (int32_t number = end - 1, next = -1; number >= begin; --number) {
      if (!is_emitted(number)) continue;
      const bool joins = next >= 0 && at(number).size > 1 && at(number).size == at(next).size &&
                         is_entrywise(number) && is_entrywise(next);
      values_[number].run_end = joins ? values_[next].run_end : number;
      next = number;
    }
  }

  void open_loop(int32_t number, SectionCode& code) {
    code.operations.append(operation_on(Action::loop, 0, {place_of(at(number).slot)}));
    loops_.push_back({number, code.operations.size() - 1});
  }

  // All carries change at once: one that feeds another is set aside, and the condition is written last.
  void close_loop(SectionCode& code) {
    const auto [loop, position] = loops_.back();
    loops_.pop_back();
    OperationList& operations = code.operations;
    const int32_t first = at(loop).slot, last = at(loop).row;
    std::vector<Operation> writes;
    for (int32_t number = last; number > last - (loop - first); --number) {
      const int32_t value = operand(number, 0);
      const Place carry = place_of(at(number).slot);
      const Place from = at(value).op == Op::carry ? set_aside(value, code) : registers_of(value, code);
      writes.push_back(operation_on(Action::next, carry.first, {place_of(first), from, carry}));
    }
    for (const Operation& write : writes) operations.append(write);
    const size_t end = operations.size();
    for (const int32_t reg : lasting_values(loop))
      operations.append({.action = Action::stop, .place = reg, .site = 1});
    for (auto block = blocks_.lower_bound(loop); block != blocks_.end() && block->first < last; ++block)
      operations.append({.action = Action::stop, .place = block->second, .site = 4});
    operations[position].place = static_cast<int32_t>(end - position - 1);
    operations[position].site = static_cast<uint32_t>(operations.size() - end);
  }

  // The registers of the carries, and of whatever differs between paths and comes from outside.
  std::set<int32_t> lasting_values(int32_t loop) const {
    std::set<int32_t> lasting;
    for (int32_t carry = at(loop).slot; carry < loop; ++carry) lasting.insert(values_[carry].place.first);
    for (int32_t number = loop; number <= at(loop).row; ++number) {
      for (int i = 0; i < operand_count(number); ++i) {
        const int32_t value = operand(number, i), reg = values_[value].place.first;
        if (value < loop && !values_[value].is_shared && reg >= 0) lasting.insert(reg);
      }
    }
    return lasting;
  }

  static void copy(int32_t to, Place from, int32_t size, SectionCode& code) {
    for (int32_t e = 0; e < size; ++e, from.first += from.step)
      code.operations.append(operation_on(Action::copy, to + e, {from}));
  }

  Place set_aside(int32_t value, SectionCode& code) {
    const Place from = place_of(value), to = {take_temporary(at(value).size)};
    copy(to.first, from, at(value).size, code);
    return to;
  }

  // A new value can be computed straight into its state if the old one is not read afterwards.
  void write_states_in_place(int32_t begin, int32_t end) {
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op != Op::set) continue;
      const int32_t value = operand(number, 0), last_read = state_last_use_[at(number).slot];
      const bool computed_here =
          !values_[value].is_shared && is_emitted(value) && values_[value].place.first < 0;
      if (computed_here && (last_read < value || (last_read == value && is_entrywise(value))))
        values_[value].place = {at(number).offset};
    }
  }

  void emit(int32_t number, SectionCode& code) {
    const Instruction& in = at(number);
    Value& value = values_[number];
    Operation first{.action = action_of(in.op), .place = in.offset, .site = static_cast<uint32_t>(in.slot)};
    Operation step{.action = first.action, .place = 1, .site = 1};
    for (int i = first_operand(number), k = 0; i < operand_count(number); ++i, ++k) {
      // An array that is the same for all paths still goes to registers, so one operand must come from them.
      first.sources[k] = Source::shared;
      const bool stays_shared = i + 1 == operand_count(number) && gives_shared(first);
      const bool may_share = reads_shared(first.action) && (value.is_shared || !stays_shared);
      const Place from = may_share ? place_of(operand(number, i)) : registers_of(operand(number, i), code);
      first.sources[k] = from.is_shared ? Source::shared : Source::own;
      first.operands[k] = from.first;
      step.operands[k] = at(operand(number, i)).size > 1 ? from.step : 0;
    }
    // What has another size is still read for later entries of the run.
    for (int i = 0; i < operand_count(number); ++i) {
      const int32_t owner = values_[operand(number, i)].owner;
      if (values_[owner].last_use == number)
        at(owner).size == in.size ? release(owner) : read_in_run_.push_back(owner);
    }
    if (value.is_shared) {
      first.result = place_of(number).first;
    } else if (!is_effect(in.op)) {
      const bool outlives_run = value.last_use > value.run_end;
      if (value.place.first < 0) value.place = {take_temporary(outlives_run ? in.size : 1), outlives_run};
      first.result = value.place.first;
      step.result = value.place.step;
    }
    if (is_block_draw(in.op)) {
      first.place = blocks_[number];
      step.place = 4;
      const Action action = region_ends_.empty() ? Action::draw : Action::draw_late;
      run_.push_back(
          {{.action = action, .law = in.op, .place = first.place, .site = first.site}, step, false});
    }
    if (in.op == Op::lookup) first.place = program_.inputs[in.slot].rows();
    if (reads_table(number)) {
      first.place = at(operand(number, 0)).size;
      first.site = place_of(operand(number, 0)).first;
      step.place = step.site = 0;
    }
    if (in.op == Op::load || in.op == Op::store) {
      step.place = program_.is_in(Section::end, number) ? 1 : kStagedPositions;
      first.place = reserve(step.place * in.size);
      code_.staging_registers += step.place * in.size;
      for (int32_t e = 0; e < in.size; ++e)
        (in.op == Op::load ? code.loads : code.stores)
            .push_back({in.slot, in.row + e, first.place + e * step.place});
    }
    const bool is_temporary = first.result >= program_.state_entries && in.op != Op::carry;
    run_.push_back({first, step, is_temporary && value.readers == 1});
    if (number == value.run_end) close_run(in.size, code);
  }

  void close_run(int32_t size, SectionCode& code) {
    for (int32_t e = 0; e < size; ++e) {
      for (auto& [operation, step, is_read_once] : run_) {
        code.operations.append(operation, is_read_once);
        operation.result += step.result;
        for (int i = 0; i < 3; ++i) operation.operands[i] += step.operands[i];
        operation.place += step.place;
        operation.site += step.site;
      }
    }
    run_.clear();
    for (const int32_t value : std::exchange(read_in_run_, {})) release(value);
  }

  // The result gets its registers while the operands still have theirs, as they must not overlap.
  void emit_crossing(int32_t number, SectionCode& code) {
    const int32_t reader = program_.reader(number), first = operand(number, 0);
    const Instruction& in = at(reader);
    Place& result = values_[number].place;
    if (!is_sum(at(number).op) && result.first < 0) result = {take_temporary(in.size)};
    if (in.op == Op::slice) {
      Place entries = place_of(first);
      entries.first += in.slot * entries.step;
      copy(result.first, entries, 1, code);
    } else if (in.op == Op::join) {
      copy(result.first, place_of(first), at(first).size, code);
      copy(result.first + at(first).size, place_of(operand(number, 1)), in.size - at(first).size, code);
    } else {
      Crossing crossing{0, number, result, {}};
      for (int i = 0; i < operand_count(number); ++i) {
        // A product of two invariants still has a result for each path.
        const bool may_share = in.op != Op::product || i == 0 || !crossing.operands[0].is_shared;
        const int32_t value = operand(number, i);
        crossing.operands[i] =
            program_.is_invariant(value) && may_share ? place_of(value) : registers_of(value, code);
      }
      add_crossing(crossing, code);
      if (in.op == Op::product) code_.product_terms += int64_t{in.size} * in.slot;
    }
    for (int i = 0; i < operand_count(number); ++i) {
      const int32_t owner = values_[operand(number, i)].owner;
      if (values_[owner].last_use == number) release(owner);
    }
  }

  // All states change at once, so an old state that feeds another is set aside before any is written.
  void emit_sets(int32_t begin, int32_t end, SectionCode& code) {
    std::vector<std::pair<int32_t, Place>> writes;
    for (int32_t number = begin; number < end; ++number) {
      if (at(number).op != Op::set) continue;
      const int32_t value = operand(number, 0);
      const Place from = place_of(value);
      if (!from.is_shared && from.first == at(number).offset) continue;
      writes.emplace_back(number, at(values_[value].owner).op == Op::get ? set_aside(value, code) : from);
    }
    for (const auto& [number, from] : writes) copy(at(number).offset, from, at(number).size, code);
  }

  // A shared value gets its entries when it is first asked for.
  Place place_of(int32_t value) {
    const int32_t owner = values_[value].owner;
    if (values_[owner].is_shared && shared_[owner].first < 0) {
      shared_[owner] = {code_.shared_entries, 1, true};
      code_.shared_entries += at(owner).size;
      if (program_.is_invariant(owner)) code_.invariants.push_back({owner, at(owner).size, shared_[owner]});
    }
    return part_of(value, values_[owner].is_shared ? shared_[owner] : values_[owner].place);
  }

  // An invariant fills its registers once, and equal entries share one. Any other shared value is copied now.
  Place registers_of(int32_t value, SectionCode& code) {
    const int32_t owner = values_[value].owner;
    Place& place = values_[owner].place;
    if (values_[owner].is_shared && place.first < 0) {
      const int32_t size = at(owner).op == Op::constant ? 1 : at(owner).size;
      place = {reserve(size), size > 1};
      if (program_.is_invariant(owner)) code_.invariants.push_back({owner, size, place});
    }
    if (values_[owner].is_shared && !program_.is_invariant(owner))
      copy(place.first, place_of(owner), 1, code);
    return part_of(value, place);
  }

  Place part_of(int32_t value, Place whole) const {
    whole.first += values_[value].first_entry * whole.step;
    return whole;
  }

  void release(int32_t number) {
    Value& value = values_[number];
    if (value.last_use < 0 || value.is_shared || value.place.first < program_.state_entries) return;
    value.last_use = -1;  // An instruction may name the same operand twice.
    free_[value.place.step ? at(number).size : 1].push_back(value.place.first);
  }

  // A block is only ever reused whole, so within a run an entry overwrites nothing but the same entry.
  int32_t take_temporary(int32_t size) {
    std::vector<int32_t>& free = free_[size];
    if (free.empty()) return temporaries_[size].emplace_back(reserve(size));
    const int32_t reg = free.back();
    free.pop_back();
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
  std::vector<Value> values_;
  std::vector<Place> shared_;
  std::vector<int32_t> state_last_use_, region_ends_;
  std::map<int32_t, int32_t> blocks_;  // The first register of the blocks of each block draw.
  std::map<int32_t, std::vector<int32_t>> temporaries_, free_;  // The first registers of blocks, by size.
  std::vector<Repeated> run_;
  std::vector<int32_t> read_in_run_;  // Values to release when the run ends.
};

}  // namespace

const MachineCode& machine_code(const Program& program) {
  return program.memo<MachineCode>({}, [&] { return Assembler(program).assemble(); });
}

}  // namespace tensor0::cpu
