#include "cpu/paths.h"

#include <algorithm>
#include <cstring>

#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/machine_code.h"
#include "cpu/scalar_machine.h"

namespace tensor0::cpu {
namespace {

// Waking a second thread costs about as much as this many operations on one tile.
constexpr int64_t kOperationsPerWorker = 1000;
// So many terms of a matrix product take as long as one operation.
constexpr int64_t kTermsPerOperation = 4;
// The registers that every step uses should stay in the second-level cache.
constexpr int64_t kWorkingBytes = 512 << 10;
constexpr int64_t kFewestGroups = 128;

// A program with many registers takes fewer paths at a time.
int64_t tile_bytes(const MachineCode& code) {
  int64_t bytes = kRegisterBytes;
  while (bytes > kRegisterAlignment && (code.registers - code.staging_registers) * bytes > kWorkingBytes)
    bytes /= 2;
  return bytes;
}

// Where the parts of one worker's memory start. The scalar registers come first.
struct WorkerMemory {
  int64_t pitch, product_scratch, shared, registers, step_tape, observe_tape, bytes;

  WorkerMemory(const PathCall& call, const MachineCode& code) {
    const Program& program = *call.program;
    pitch = std::min(tile_bytes(code), round_up(call.paths_of(0) * call.real_bytes(), kRegisterAlignment));
    product_scratch = ScalarMachine::bytes(code);
    shared = product_scratch + (code.has_product ? kProductScratchBytes : 0);
    registers = shared + round_up(code.shared_entries * call.real_bytes(), kRegisterAlignment);
    step_tape = registers + code.registers * pitch;
    observe_tape = step_tape + tape_values(call.steps_taken(), program.step_saves, pitch);
    bytes = observe_tape + tape_values(call.columns(), program.observe_saves, pitch);
  }
};

// Takes one tile of paths through the whole grid, and back again for an adjoint.
template <class T>
class TileRunner {
 public:
  TileRunner(const PathCall& call, const MachineCode& code, const SumPlan& plan, const WorkerMemory& layout,
             char* memory)
      : call_(call),
        program_(*call.program),
        code_(code),
        plan_(plan),
        scalars_(call, code, memory, memory + layout.product_scratch),
        arrays_(layout.pitch / sizeof(T), memory + layout.product_scratch),
        shared_(reinterpret_cast<T*>(memory + layout.shared)),
        step_tape_(memory + layout.step_tape),
        observe_tape_(memory + layout.observe_tape),
        tile_{memory + layout.registers, layout.pitch, layout.pitch, nullptr, 0, 0, false, 0, {}} {
    // What a skipped region leaves is still computed with, and stray bits could be slow subnormals.
    if (!program_.regions.empty()) std::memset(shared_, 0, layout.step_tape - layout.shared);
  }

  // `partials` is the group's row of sums; see [Sums over paths] in path_call.h.
  void run(int64_t series, int64_t group, double* partials) {
    if (series != series_) enter_series(series);
    partials_ = partials;
    std::fill_n(partials, plan_.row_length, 0.0);
    const int64_t group_paths = plan_.tiles_per_group * lanes();
    const int64_t end = std::min(paths_, (group + 1) * group_paths);
    for (first_ = group * group_paths; first_ < end; first_ += lanes()) run_tile();
  }

 private:
  void run_tile() {
    count_ = std::min(lanes(), paths_ - first_);
    tile_.bytes = round_up(count_ * sizeof(T), kRegisterAlignment);
    tile_.first_path = call_.first_path + tile_.member.replicate + first_ * call_.path_stride();
    run_once(Section::start, 0);
    const int64_t columns = call_.columns(), steps = call_.steps_taken();
    for (int64_t column = 0, step = 0; column < columns; ++column) {
      for (; step < call_.point(column); ++step) run_at<Section::step>(step, step, steps);
      run_at<Section::observe>(step, column, columns);
    }
    tile_.column = columns - 1;
    run_once(Section::end, steps);
    if (!program_.walks_back()) return;
    for (int64_t column = columns - 1, point = steps; column >= 0; --column) {
      run_at<Section::observe_back>(point, column, columns);
      for (const int64_t next = column ? call_.point(column - 1) : 0; point > next; --point) {
        run_at<Section::step_back>(point - 1, point - 1, steps);
      }
    }
    run_once(Section::start_back, 0);
  }

  T* reg(int64_t number) const { return reinterpret_cast<T*>(tile_.registers + number * tile_.pitch); }
  int64_t lanes() const { return tile_.pitch / sizeof(T); }

  void enter_series(int64_t series) {
    const Member member = call_.member_of(series);
    series_ = series;
    paths_ = call_.paths_of(member.replicate);
    scalars_.run(Section::setup, member);
    for (const auto& [instruction, size, place] : code_.invariants) {
      const double* const entries = scalars_.entries(instruction);
      if (place.is_shared) std::copy_n(entries, size, shared_ + place.first);
      for (int32_t e = 0; e < size && !place.is_shared; ++e)
        std::fill_n(reg(place.first + e), lanes(), static_cast<T>(entries[e]));
    }
    const auto* key = static_cast<const uint64_t*>(call_.key.data) + call_.key.start_of(member);
    tile_.key = draw_key(key[0], key[call_.key.row]);
    tile_.inputs = call_.inputs.data();
    tile_.shared = shared_;
    tile_.member = member;
    tile_.path_stride = static_cast<uint32_t>(call_.path_stride());
  }

  void execute(const SectionCode& section) const {
    run_section(section, call_.double_precision, tile_, kernels_,
                [&](const Crossing& found) { cross(found); });
  }

  ArrayView<T> view(Place place) const {
    if (place.is_shared) return {shared_ + place.first, 1, 0};
    return {reg(std::max(place.first, 0)), place.step * lanes(), 1};
  }

  [[gnu::noinline]] void cross(const Crossing& crossing) const {
    const int32_t number = program_.reader(crossing.instruction);
    const Instruction &in = program_.instructions[number], &sum = program_.instructions[crossing.instruction];
    const int32_t first_size = program_.instructions[in.operands[0]].size;
    const ArrayView<T> result = view(crossing.result), a = view(crossing.operands[0]),
                       b = view(crossing.operands[1]);
    if (is_sum(in.op)) {
      for (int32_t e = 0; e < in.size; ++e)
        partials_[sum.offset + e] += sum_over_paths(a.at(e), a.lane == 0, in.op == Op::sum_squares);
    } else if (sum.op == Op::sum && in.op == Op::product) {
      arrays_.add_product(partials_ + sum.offset, a, b, program_.shape(number), count_);
    } else if (sum.op == Op::sum) {
      arrays_.scatter(ArrayView<double>{partials_ + sum.offset, 1, 0}, in.size, a, b, first_size, count_);
    } else if (in.op == Op::product) {
      arrays_.multiply(result, a, b, program_.shape(number));
    } else if (in.op == Op::gather) {
      arrays_.gather(result, in.size, a, first_size, b);
    } else {
      std::fill_n(result.data, in.size * lanes(), T{0});
      arrays_.scatter(result, in.size, a, b, first_size, lanes());
    }
  }

  void run_once(Section section, int64_t index) {
    tile_.index = index;
    tile_.refill = true;
    tile_.stage = 0;
    for (const Staged& staged : code_[section].loads) stage_in(staged, 0, 1);
    execute(code_[section]);
    for (const Staged& staged : code_[section].stores) stage_out(staged, 0, 1);
  }

  // `position` counts steps, or stored columns, and `positions` is how many there are.
  template <Section kSection>
  void run_at(int64_t index, int64_t position, int64_t positions) {
    constexpr bool kForward = kSection == Section::step || kSection == Section::observe;
    constexpr bool kStepping = kSection == Section::step || kSection == Section::step_back;
    const SectionCode& section = code_[kSection];
    if (section.empty()) return;
    tile_.index = tile_.step = index;
    tile_.column = position;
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
    const int64_t offset = channel.start_of(tile_.member) + first_ * channel.path + staged.row * channel.row +
                           position * channel.step;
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
      for (int64_t i = 0; i < length; ++i) sums[i] += sum_over_paths(reg(staged.place + i), false, false);
      return;
    }
    const Channel& output = call_.outputs[staged.port];
    kernels_.copy_rectangle(sizeof(T), address(output, staged, begin),
                            reinterpret_cast<char*>(reg(staged.place)),
                            {count_, length, 1, lanes(), output.path, output.step});
  }

  double sum_over_paths(const T* values, bool is_shared, bool of_squares) const {
    const double sum = kernels_.sum_lanes(sizeof(T) == 8, values, is_shared ? 1 : count_, of_squares);
    return is_shared ? sum * static_cast<double>(count_) : sum;
  }

  const Kernels& kernels_ = kernels();
  const PathCall& call_;
  const Program& program_;
  const MachineCode& code_;
  const SumPlan& plan_;
  const ScalarMachine scalars_;
  const ArrayOperations<T> arrays_;
  T* const shared_;
  char* const step_tape_;
  char* const observe_tape_;
  Tile tile_;
  int64_t series_ = -1, paths_ = 0, first_ = 0, count_ = 0;
  double* partials_ = nullptr;
};

void add_leaves(double* partials, int64_t groups, int64_t row_length, double* totals) {
  for (int64_t first = 0; first < groups; first += kGroupsPerLeaf) {
    double* const leaf = partials + first * row_length;
    for (int64_t group = first + 1; group < std::min(groups, first + kGroupsPerLeaf); ++group) {
      for (int64_t i = 0; i < row_length; ++i) leaf[i] += partials[group * row_length + i];
    }
    for (int64_t i = 0; i < row_length; ++i) totals[i] += leaf[i];
  }
}

template <class T>
void write_curves(const PathCall& call, const SumPlan& plan, Member member, const double* totals) {
  for (size_t port = 0; port < call.outputs.size(); ++port) {
    if (call.program->outputs[port].kind != Kind::curve) continue;
    const Channel& output = call.outputs[port];
    const double* sum = totals + plan.curve_starts[port];
    for (int64_t row = 0; row < call.program->outputs[port].rows(); ++row) {
      T* const curve = static_cast<T*>(output.data) + output.start_of(member) + row * output.row;
      for (int64_t step = 0; step < call.steps_taken(); ++step)
        curve[step * output.step] = static_cast<T>(*sum++);
    }
  }
}

template <class T>
void run_in_precision(const PathCall& call, const Threads& threads) {
  const MachineCode& code = machine_code(*call.program);
  const WorkerMemory layout(call, code);
  const RowSums sums{call.program->sums, call.program->accumulates};
  const SumPlan plan = plan_sums(call, sums, layout.pitch / sizeof(T), kFewestGroups);
  const int64_t total_count = plan.wave_series * plan.row_length;
  const int64_t sum_bytes = (plan.partial_count() + total_count) * sizeof(double);
  const int64_t tiles = plan.wave_series * plan.wave_groups;
  int64_t step_operations = std::ssize(call.program->instructions) + code.product_terms / kTermsPerOperation;
  step_operations = std::max<int64_t>(step_operations, std::ssize(code[Section::step].operations));
  const int64_t operations =
      saturating_product(tiles, plan.tiles_per_group, call.steps_taken() + 1, step_operations);
  const int64_t workers = threads.workers_for(
      std::min({tiles, operations / kOperationsPerWorker, call.tape_budget() / layout.bytes}));

  const Scratch scratch(workers * layout.bytes + sum_bytes);
  double* const totals = reinterpret_cast<double*>(scratch.data() + workers * layout.bytes);
  double* const partials = totals + total_count;
  const ScalarMachine scalars(call, code, scratch.data(), scratch.data() + layout.product_scratch);
  // Apart, so that workers do not write to each other's cache lines.
  struct alignas(128) Worker {
    TileRunner<T> runner;
  };
  std::vector<Worker> runners;
  for (int64_t worker = 0; worker < workers; ++worker) {
    runners.push_back({{call, code, plan, layout, scratch.data() + worker * layout.bytes}});
  }

  for (int64_t first_series = 0; first_series < call.series(); first_series += plan.wave_series) {
    const int64_t count = std::min(plan.wave_series, call.series() - first_series);
    std::fill_n(totals, total_count, 0.0);
    for (int64_t first_group = 0; first_group < plan.groups; first_group += plan.wave_groups) {
      const int64_t groups = std::min(plan.wave_groups, plan.groups - first_group);
      // Neighbouring tiles share a huge page, and two threads that fault on one page wait for each other.
      const int64_t run_length = ceil_div(count * groups, workers * 8);
      threads.share(workers, ceil_div(count * groups, run_length), [&](int64_t worker, int64_t run) {
        for (int64_t tile = run * run_length; tile < std::min(count * groups, (run + 1) * run_length);
             ++tile) {
          runners[worker].runner.run(first_series + tile / groups, first_group + tile % groups,
                                     partials + tile * plan.row_length);
        }
      });
      for (int64_t series = 0; series < count && plan.row_length; ++series) {
        add_leaves(partials + series * groups * plan.row_length, groups, plan.row_length,
                   totals + series * plan.row_length);
      }
    }
    for (int64_t series = 0; series < count && call.program->finishes(); ++series) {
      const Member member = call.member_of(first_series + series);
      scalars.run(Section::setup, member);
      scalars.run(Section::finish, member, totals + series * plan.row_length);
      write_curves<T>(call, plan, member, totals + series * plan.row_length);
    }
  }
}

}  // namespace

void run_paths(const PathCall& call, const Threads& threads) {
  call.double_precision ? run_in_precision<double>(call, threads) : run_in_precision<float>(call, threads);
}

}  // namespace tensor0::cpu
