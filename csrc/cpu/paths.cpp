#include "cpu/paths.h"

#include <algorithm>
#include <cstring>

#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/machine_code.h"

namespace tensor0::cpu {
namespace {

// Waking a second thread costs about as much as this many operations on one tile.
constexpr int64_t kOperationsPerWorker = 1000;

// Runs setup and finish for one batch member, in float64.
class ScalarMachine {
 public:
  static int64_t bytes(const Program& program) {
    return std::ssize(program.instructions) * kRegisterAlignment;
  }

  ScalarMachine(const PathCall& call, const MachineCode& code, char* registers)
      : call_(call), program_(*call.program), code_(code), registers_(registers) {}

  double value(int32_t number) const { return *lanes(number); }

  void run(Section section, int64_t member, const double* totals = nullptr) const {
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      const Instruction& instruction = program_.instructions[number];
      if (instruction.op == Op::constant) fill(number, instruction.value);
      if (instruction.op == Op::steps) fill(number, static_cast<double>(call_.steps));
      if (instruction.op == Op::total) fill(number, totals[instruction.slot]);
      if (instruction.op == Op::param) {
        const Channel& input = call_.inputs[instruction.slot];
        const int64_t offset = member * input.member + instruction.row * input.row;
        fill(number, input.is_double ? static_cast<double*>(input.data)[offset]
                                     : static_cast<float*>(input.data)[offset]);
      }
    }
    const auto& operations = code_[section].operations;
    kernels().run_operations(
        true, operations.data(), operations.size(),
        {registers_, kRegisterAlignment, kRegisterAlignment, nullptr, 0, 0, false, 0, {}});
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      const Instruction& instruction = program_.instructions[number];
      if (instruction.op != Op::store) continue;
      const Channel& output = call_.outputs[instruction.slot];
      static_cast<double*>(output.data)[member * output.member + instruction.row * output.row] =
          value(program_.source(instruction.operands[0]));
    }
  }

 private:
  double* lanes(int32_t number) const {
    return reinterpret_cast<double*>(registers_ + number * kRegisterAlignment);
  }
  void fill(int32_t number, double value) const {
    std::fill_n(lanes(number), kRegisterAlignment / sizeof(double), value);
  }

  const PathCall& call_;
  const Program& program_;
  const MachineCode& code_;
  char* registers_;
};

// One worker's memory: scalar registers, tile registers, then the tapes of step and observe.
struct WorkerMemory {
  int64_t pitch, registers, step_tape, observe_tape, bytes;

  WorkerMemory(const PathCall& call, const MachineCode& code) {
    const Program& program = *call.program;
    pitch = std::min(kRegisterBytes, round_up(call.paths * call.real_bytes(), kRegisterAlignment));
    registers = ScalarMachine::bytes(program);
    step_tape = registers + code.registers * pitch;
    observe_tape = step_tape + call.steps_taken() * program.step_saves * pitch;
    bytes = observe_tape + call.columns() * program.observe_saves * pitch;
  }
};

// Takes one tile of paths through the whole grid, and back again for an adjoint.
template <class T>
class TileRunner {
 public:
  static constexpr int64_t kPaths = kRegisterBytes / sizeof(T);

  TileRunner(const PathCall& call, const MachineCode& code, const SumPlan& plan, const WorkerMemory& layout,
             char* memory)
      : call_(call),
        program_(*call.program),
        code_(code),
        plan_(plan),
        scalars_(call, code, memory),
        step_tape_(memory + layout.step_tape),
        observe_tape_(memory + layout.observe_tape),
        tile_{memory + layout.registers, layout.pitch, layout.pitch, nullptr, 0, 0, false, 0, {}} {}

  // `partials` is the tile's row of sums; see [Sums over paths] in path_call.h.
  void run(int64_t member, int64_t group, double* partials) {
    if (member != member_) enter_member(member);
    first_ = group * kPaths;
    count_ = std::min(kPaths, call_.paths - first_);
    partials_ = partials;
    tile_.first_path = call_.first_path + first_;
    run_once(Section::start);
    const int64_t columns = call_.columns(), steps = call_.steps_taken();
    for (int64_t column = 0, step = 0; column < columns; ++column) {
      for (; step < call_.point(column); ++step) run_at<Section::step>(step, step, steps);
      run_at<Section::observe>(step, column, columns);
    }
    if (!program_.is_adjoint()) return;
    for (int64_t column = columns - 1, point = steps; column >= 0; --column) {
      run_at<Section::observe_back>(point, column, columns);
      for (const int64_t next = column ? call_.point(column - 1) : 0; point > next; --point) {
        run_at<Section::step_back>(point - 1, point - 1, steps);
      }
    }
    run_once(Section::start_back);
    for (int32_t sum = 0; sum < program_.sums; ++sum) partials[sum] = sum_over_paths(code_.sums[sum]);
  }

 private:
  T* reg(int64_t number) const { return reinterpret_cast<T*>(tile_.registers + number * tile_.pitch); }
  int64_t lanes() const { return tile_.pitch / sizeof(T); }

  void enter_member(int64_t member) {
    member_ = member;
    scalars_.run(Section::setup, member);
    for (const Invariant& invariant : code_.invariants) {
      std::fill_n(reg(invariant.reg), lanes(), static_cast<T>(scalars_.value(invariant.instruction)));
    }
    const auto* key = static_cast<const uint64_t*>(call_.key.data) + member * call_.key.member;
    tile_.key = draw_key(key[0], key[call_.key.row]);
    tile_.inputs = call_.inputs.data();
    tile_.member = member;
  }

  void execute(const SectionCode& section) const {
    kernels_.run_operations(call_.double_precision, section.operations.data(), section.operations.size(),
                            tile_);
  }

  void run_once(Section section) {
    tile_.index = 0;
    tile_.refill = true;
    execute(code_[section]);
  }

  // `position` counts steps, or stored columns, and `positions` is how many there are.
  template <Section kSection>
  void run_at(int64_t index, int64_t position, int64_t positions) {
    constexpr bool kForward = kSection == Section::step || kSection == Section::observe;
    constexpr bool kStepping = kSection == Section::step || kSection == Section::step_back;
    const SectionCode& section = code_[kSection];
    if (section.operations.empty()) return;
    tile_.index = tile_.step = index;
    tile_.refill = kForward ? index % 4 == 0 : index % 4 == 3 || position == positions - 1;
    tile_.stage = position % kStagedPositions;
    tile_.tape = kStepping ? step_tape_ + position * program_.step_saves * tile_.pitch
                           : observe_tape_ + position * program_.observe_saves * tile_.pitch;
    const int64_t begin = position - tile_.stage, length = std::min(kStagedPositions, positions - begin);
    const bool at_begin = tile_.stage == 0, at_end = tile_.stage == length - 1;
    if (kForward ? at_begin : at_end) {
      for (const Staged& staged : section.loads) stage_in(staged, begin, length);
    }
    execute(section);
    if (kForward ? at_end : at_begin) {
      for (const Staged& staged : section.stores) stage_out(staged, begin, length);
    }
  }

  char* address(const Channel& channel, const Staged& staged, int64_t position) const {
    const int64_t offset =
        member_ * channel.member + first_ * channel.path + staged.row * channel.row + position * channel.step;
    return reinterpret_cast<char*>(static_cast<T*>(channel.data) + offset);
  }

  void stage_in(const Staged& staged, int64_t begin, int64_t length) const {
    const Channel& input = call_.inputs[staged.port];
    if (count_ < lanes()) std::fill_n(reg(staged.place), length * lanes(), T{0});
    kernels_.copy_rectangle(sizeof(T), reinterpret_cast<char*>(reg(staged.place)),
                            address(input, staged, begin),
                            {length, count_, input.step, input.path, lanes(), 1});
  }

  void stage_out(const Staged& staged, int64_t begin, int64_t length) const {
    if (program_.outputs[staged.port].kind == Kind::curve) {
      double* const sums =
          partials_ + plan_.curve_starts[staged.port] + staged.row * call_.steps_taken() + begin;
      for (int64_t i = 0; i < length; ++i) sums[i] = sum_over_paths(staged.place + i);
      return;
    }
    const Channel& output = call_.outputs[staged.port];
    kernels_.copy_rectangle(sizeof(T), address(output, staged, begin),
                            reinterpret_cast<char*>(reg(staged.place)),
                            {count_, length, 1, lanes(), output.path, output.step});
  }

  double sum_over_paths(int64_t number) const {
    double sum = 0;
    for (int64_t lane = 0; lane < count_; ++lane) sum += reg(number)[lane];
    return sum;
  }

  const Kernels& kernels_ = kernels();
  const PathCall& call_;
  const Program& program_;
  const MachineCode& code_;
  const SumPlan& plan_;
  const ScalarMachine scalars_;
  char* const step_tape_;
  char* const observe_tape_;
  Tile tile_;
  int64_t member_ = -1, first_ = 0, count_ = 0;
  double* partials_ = nullptr;
};

void add_leaves(const double* partials, int64_t groups, int64_t row_length, double* totals) {
  for (int64_t first = 0; first < groups; first += kGroupsPerLeaf) {
    for (int64_t i = 0; i < row_length; ++i) {
      double leaf = 0;
      for (int64_t group = first; group < std::min(groups, first + kGroupsPerLeaf); ++group) {
        leaf += partials[group * row_length + i];
      }
      totals[i] += leaf;
    }
  }
}

template <class T>
void write_curves(const PathCall& call, const SumPlan& plan, int64_t member, const double* totals) {
  for (size_t port = 0; port < call.outputs.size(); ++port) {
    if (call.program->outputs[port].kind != Kind::curve) continue;
    const Channel& output = call.outputs[port];
    const double* sum = totals + plan.curve_starts[port];
    for (int64_t row = 0; row < call.program->outputs[port].rows(); ++row) {
      T* const curve = static_cast<T*>(output.data) + member * output.member + row * output.row;
      for (int64_t step = 0; step < call.steps_taken(); ++step)
        curve[step * output.step] = static_cast<T>(*sum++);
    }
  }
}

template <class T>
void run_in_precision(const PathCall& call, const Threads& threads) {
  const MachineCode& code = machine_code(*call.program);
  const SumPlan plan = plan_sums(call, TileRunner<T>::kPaths);
  const WorkerMemory layout(call, code);
  const int64_t total_count = plan.wave_members * plan.row_length;
  const int64_t sum_bytes = (plan.partial_count() + total_count) * sizeof(double);
  const int64_t tiles = plan.wave_members * plan.wave_groups;
  const int64_t operations =
      saturating_product(tiles, call.steps_taken() + 1, std::ssize(call.program->instructions));
  const int64_t workers = threads.workers_for(
      std::min({tiles, operations / kOperationsPerWorker, call.tape_budget() / layout.bytes}));

  const Scratch scratch(workers * layout.bytes + sum_bytes);
  double* const totals = reinterpret_cast<double*>(scratch.data() + workers * layout.bytes);
  double* const partials = totals + total_count;
  const ScalarMachine scalars(call, code, scratch.data());
  // Apart, so that workers do not write to each other's cache lines.
  struct alignas(128) Worker {
    TileRunner<T> runner;
  };
  std::vector<Worker> runners;
  for (int64_t worker = 0; worker < workers; ++worker) {
    runners.push_back({{call, code, plan, layout, scratch.data() + worker * layout.bytes}});
  }

  for (int64_t first_member = 0; first_member < call.members; first_member += plan.wave_members) {
    const int64_t members = std::min(plan.wave_members, call.members - first_member);
    std::fill_n(totals, total_count, 0.0);
    for (int64_t first_group = 0; first_group < plan.groups; first_group += plan.wave_groups) {
      const int64_t groups = std::min(plan.wave_groups, plan.groups - first_group);
      // Neighbouring tiles share a huge page, and two threads that fault on one page wait for each other.
      const int64_t run_length = ceil_div(members * groups, workers * 8);
      threads.share(workers, ceil_div(members * groups, run_length), [&](int64_t worker, int64_t run) {
        for (int64_t tile = run * run_length; tile < std::min(members * groups, (run + 1) * run_length);
             ++tile) {
          runners[worker].runner.run(first_member + tile / groups, first_group + tile % groups,
                                     partials + tile * plan.row_length);
        }
      });
      for (int64_t member = 0; member < members && plan.row_length; ++member) {
        add_leaves(partials + member * groups * plan.row_length, groups, plan.row_length,
                   totals + member * plan.row_length);
      }
    }
    for (int64_t member = 0; member < members && call.program->is_adjoint(); ++member) {
      scalars.run(Section::setup, first_member + member);
      scalars.run(Section::finish, first_member + member, totals + member * plan.row_length);
      write_curves<T>(call, plan, first_member + member, totals + member * plan.row_length);
    }
  }
}

}  // namespace

void run_paths(const PathCall& call, const Threads& threads) {
  call.double_precision ? run_in_precision<double>(call, threads) : run_in_precision<float>(call, threads);
}

}  // namespace tensor0::cpu
