#include "cuda/path_source.h"

#include <algorithm>
#include <bit>
#include <map>

#include "core/error.h"
#include "embedded_sources.h"

namespace tensor0::cuda {
namespace {

constexpr int64_t kPlaneSize = 32;  // The shuffles and tiles of walker.cuh assume it.
constexpr int64_t kPreferredPlanes = 4;
constexpr int64_t kStaticSharedBytes = 48 << 10;
constexpr int64_t kSharedSetupBytes = 8 << 10;
// The banks of shared memory span this much, and a row of a window should too.
constexpr int64_t kBankBytes = 128;
// Unrolling a block of four steps pays for short steps; for long ones it only slows the compiler.
constexpr int32_t kMaxUnrolledInstructions = 160;
// Further invariants are read where they are used: in registers they would only be spilled.
constexpr int32_t kMaxBoundInvariants = 64;

struct TileGeometry {
  int64_t window, skew, pitch, planes;
};

TileGeometry choose_tiles(int64_t tiles, int64_t real_bytes, bool is_skewed, int64_t room,
                          const Hardware& hardware) {
  const int64_t widest = kBankBytes / real_bytes,
                narrowest = std::max<int64_t>(hardware.transaction_bytes() / real_bytes, 4);
  const int64_t most_planes = hardware.plane_count_per_cube(kPreferredPlanes * kPlaneSize, kPlaneSize);
  for (int64_t planes = most_planes; planes >= 1; planes /= 2) {
    for (int64_t window = widest; window >= narrowest; window /= 2) {
      const int64_t pitch = kPlaneSize + widest / window;  // Reading across paths then hits every bank once.
      const int64_t skew = is_skewed ? std::min(window, 2 * narrowest) : 0;
      if (planes * tiles * (window + skew) * pitch * real_bytes <= room) return {window, skew, pitch, planes};
      if (planes == most_planes && planes > 1) break;  // Halving the cube costs less than halving the window.
    }
  }
  return {0, 0, kPlaneSize, most_planes};
}

// Writes the struct Model that sweeps.cuh drives. Value k is `vk`, state k is `sk`, the block of four that
// value k comes from is `bk`, and an invariant k in the precision of the paths is `uk`.
class ModelWriter {
 public:
  explicit ModelWriter(const Program& program) : program_(program) {
    const auto length = [&](Section section) { return program.end(section) - program.begin(section); };
    unrolled_ = !program.has_loop() &&
                length(Section::step) + length(Section::step_back) + length(Section::observe) <=
                    kMaxUnrolledInstructions;
    for (const Port& port : program.outputs) {
      first_curves_.push_back(curves_);
      if (port.kind == Kind::curve) curves_ += port.rows();
    }
    for (int index = 1; index < kSectionCount - 1; ++index) {
      if (static_cast<Section>(index) == Section::observe_back) tile_ = 0;  // The way back reuses the tiles.
      write_per_path(static_cast<Section>(index));
    }
  }

  int64_t tiles() const { return tiles_; }
  int64_t invariants() const { return std::ssize(invariants_); }

  std::string text(bool shares_setup) const {
    std::string bind, members = members_;
    for (const auto& [number, place] : invariants_) {
      if (place >= kMaxBoundInvariants) continue;
      members += concat("  Real u", number, ";\n");
      bind += concat("    u", number, " = invariants[", place, "];\n");
    }
    members += "  const Real* unbound;\n";
    bind += "    unbound = invariants;\n";
    for (int32_t state = 0; state < program_.states; ++state) members += concat("  Real s", state, ";\n");
    const char* const scalar = "(const PathLaunch& launch, const Ports& ports, long long member, ";
    return concat(std::boolalpha, "namespace tensor0 {\nstruct Model {\n  static constexpr bool kAdjoint = ",
                  program_.is_adjoint(), ", kSharesSetup = ", shares_setup, ", kUnrolled = ", unrolled_,
                  ";\n  static constexpr int kInvariants = ", invariants(), ";\n", members,
                  "  static TENSOR0_FORMULA void setup", scalar, "Real* invariants) {\n",
                  scalar_body(Section::setup, true), "  }\n",
                  "  TENSOR0_FORMULA void bind(const Real* invariants) {\n", bind, "  }\n", methods_,
                  "  static TENSOR0_FORMULA void finish", scalar, "const double* totals) {\n", curve_writes(),
                  "    if (threadIdx.x != 0) return;\n", scalar_body(Section::setup),
                  scalar_body(Section::finish), "  }\n};\n}\n");
  }

 private:
  int32_t output_port(int32_t slot) const { return static_cast<int32_t>(program_.inputs.size()) + slot; }

  static std::string math_call(const Instruction& instruction, auto name_of) {
    std::string call = concat("op_", info(instruction.op).name, "(");
    for (int i = 0; i < info(instruction.op).operands; ++i)
      call += (i ? ", " : "") + name_of(instruction.operands[i]);
    return call + ")";
  }

  static std::string literal(double value) {
    return concat("__longlong_as_double(", std::bit_cast<uint64_t>(value), "ull)");
  }

  std::string scalar_body(Section section, bool publishes = false) const {
    const auto name_of = [&](int32_t number) { return concat("v", program_.source(number)); };
    const bool reads_many =
        std::ranges::count(program_.instructions, Op::param, &Instruction::op) > kMaxBoundInvariants;
    const char* const read = reads_many ? "read_one_of_many" : "read_param";
    std::string body;
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      const Instruction& in = program_.instructions[number];
      if (is_marker(in.op)) continue;
      if (in.op == Op::store) {
        body += concat("    write_param(ports.at[", output_port(in.slot), "], member, ", in.row, ", ",
                       name_of(in.operands[0]), ");\n");
        continue;
      }
      const std::string value = in.op == Op::constant ? literal(in.value)
                                : in.op == Op::steps  ? "launch.steps"
                                : in.op == Op::total  ? concat("totals[", in.slot, "]")
                                : in.op == Op::param
                                    ? concat(read, "(ports.at[", in.slot, "], member, ", in.row, ")")
                                    : math_call(in, name_of);
      body += concat("    [[maybe_unused]] const double v", number, " = ", value, ";\n");
      if (publishes && invariants_.contains(number))
        body += concat("    invariants[", invariants_.at(number), "] = static_cast<Real>(v", number, ");\n");
    }
    return body;
  }

  std::string curve_writes() const {
    std::string body;
    for (int32_t slot = 0; slot < std::ssize(program_.outputs); ++slot) {
      for (int32_t row = 0; program_.outputs[slot].kind == Kind::curve && row < program_.outputs[slot].rows();
           ++row) {
        body +=
            concat("    write_curve(launch, ports.at[", output_port(slot), "], member, ", row, ", totals + ",
                   program_.sums, " + ", first_curves_[slot] + row, "ll * launch.steps_taken);\n");
      }
    }
    return body;
  }

  std::string per_path_name(int32_t operand) {
    const int32_t number = program_.source(operand);
    if (!program_.is_invariant(number)) return concat("v", number);
    const Instruction& instruction = program_.instructions[number];
    if (instruction.op == Op::constant) return concat("Real(", literal(instruction.value), ")");
    const int32_t place = invariants_.emplace(number, invariants_.size()).first->second;
    return place < kMaxBoundInvariants ? concat("u", number) : concat("fresh(unbound + ", place, ")");
  }

  struct Parts {
    std::string fetch, stage_in, body, stage_out;
  };

  void write_per_path(Section section) {
    Parts parts;
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      const Instruction& instruction = program_.instructions[number];
      if (instruction.op == Op::loop) {
        open_loop(number, parts);
      } else if (instruction.op == Op::next) {
        if (number == program_.instructions[loops_.back().number].row) close_loop(parts);
      } else if (is_effect(instruction.op)) {
        parts.body += concat("    ", effect(section, instruction, parts), ";\n");
      } else if (!is_marker(instruction.op)) {
        const std::string computed = value(section, number, parts);
        parts.body += concat(instruction.op == Op::carry ? "    " : "    const ", "Real v", number, " = ",
                             computed, ";\n");
      }
    }
    // States change only when the section ends.
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      const Instruction& instruction = program_.instructions[number];
      if (instruction.op == Op::set)
        parts.body += concat("    s", instruction.slot, " = next", instruction.slot, ";\n");
    }
    const auto method = [&](const char* suffix, const char* arguments, const std::string& body) {
      methods_ +=
          concat("  TENSOR0_FORMULA void ", kSectionNames[static_cast<int>(section)], suffix,
                 "(const Walker& w, ", arguments, ") {", body.empty() ? "" : "\n" + body + "  ", "}\n");
    };
    method("_fetch", "int block", parts.fetch);
    method("_stage_in", "int position, int positions", parts.stage_in);
    method("", "int index, int position, int phase", parts.body);
    method("_stage_out", "int position, int positions", parts.stage_out);
  }

  std::string noise() const { return loops_.empty() ? "w.noise" : concat("noise", loops_.back().number); }
  std::string turn() const { return loops_.empty() ? "index" : concat("turn", loops_.back().number); }

  // A lane past the last path may hold anything, and so takes no turn.
  void open_loop(int32_t number, Parts& parts) {
    parts.body +=
        concat("    const Noise<M> noise", number, "{w.noise.path_low, w.noise.path_high, loop_key(", noise(),
               ".key, ", loops_.size(), ", ", turn(), ")};\n");
    loops_.push_back({number, parts.body.size()});
    parts.body +=
        concat("#pragma unroll 1\n    for (unsigned ", turn(), " = 0; v", program_.instructions[number].slot,
               " > 0 && ", turn(), " < kMaxTurns && w.lane < w.paths; ++", turn(), ") {\n");
  }

  void close_loop(Parts& parts) {
    const int32_t loop = loops_.back().number, last = program_.instructions[loop].row;
    std::string writes;
    for (int32_t number = last - (loop - program_.instructions[loop].slot) + 1; number <= last; ++number) {
      const Instruction& next = program_.instructions[number];
      parts.body += concat("    const Real v", number, " = ", per_path_name(next.operands[0]), ";\n");
      writes += concat("    v", next.slot, " = v", number, ";\n");
    }
    parts.body += writes + "    }\n";
    loops_.pop_back();
  }

  std::string draw_in_loop(int32_t number, Parts& parts) const {
    const Instruction& in = program_.instructions[number];
    parts.body.insert(loops_.back().position, concat("    Four<Real> b", number, "{};\n"));
    parts.body += concat("    if (", turn(), " % 4 == 0) b", number, " = ", info(in.op).name, "s(", noise(),
                         ", ", in.slot, "u, ", turn(), " / 4);\n");
    return concat("pick(b", number, ", ", turn(), " % 4)");
  }

  std::string tape_slot(Section section, int32_t slot) const {
    const bool stepping = section == Section::step || section == Section::step_back;
    return stepping ? concat("w.step_slot(", program_.step_saves, ", ", slot, ", position)")
                    : concat("w.observe_slot(", program_.observe_saves, ", ", slot, ", position)");
  }

  std::string from_block(int32_t number, const std::string& block, Parts& parts) {
    members_ += concat("  Four<Real> b", number, ";\n");
    parts.fetch += concat("    b", number, " = ", block, ";\n");
    return concat("pick(b", number, ", phase)");
  }

  // "port, row, tile" for a tensor that goes through a tile of its own.
  std::string take_tile(int32_t port, int32_t row) {
    tiles_ = std::max(tiles_, tile_ + 1);
    return concat(port, ", ", row, ", ", tile_++);
  }

  std::string value(Section section, int32_t number, Parts& parts) {
    const Instruction& in = program_.instructions[number];
    const char* const name = info(in.op).name;
    switch (in.op) {
      case Op::index:
        return "static_cast<Real>(index)";
      case Op::get:
        return concat("s", in.slot);
      case Op::uniform:
      case Op::normal:
      case Op::exponential:
        if (!loops_.empty()) return draw_in_loop(number, parts);
        return from_block(number, concat(name, "s(w.noise, ", in.slot, "u, block >> 2)"), parts);
      case Op::gamma:
      case Op::poisson:
        return concat(name, "<M>(", noise(), ", ", in.slot, "u, ", turn(), ", ",
                      per_path_name(in.operands[0]),
                      in.op == Op::poisson ? ", " + per_path_name(in.operands[1]) : "", ")");
      case Op::carry:
        return per_path_name(in.operands[0]);
      case Op::lookup:
        return concat("w.look_up(", in.slot, ", ", program_.inputs[in.slot].rows(), ", ",
                      per_path_name(in.operands[0]), ", position)");
      case Op::restore:
        if (section != Section::step_back || !unrolled_) return tape_slot(section, in.slot);
        return from_block(number, concat("w.restore_block(", program_.step_saves, ", ", in.slot, ", block)"),
                          parts);
      case Op::load: {
        if (program_.inputs[in.slot].kind == Kind::curve)
          return concat("__ldg(w.address(", in.slot, ", ", in.row, ", position))");
        const std::string where = take_tile(in.slot, in.row);
        parts.stage_in += concat("    w.move<false>(", where, ", position, positions);\n");
        return concat("w.load(", where, ", position, phase)");
      }
      default:
        return math_call(in, [&](int32_t operand) { return per_path_name(operand); });
    }
  }

  std::string effect(Section section, const Instruction& in, Parts& parts) {
    const std::string operand = per_path_name(in.operands[0]);
    if (in.op == Op::set) return concat("const Real next", in.slot, " = ", operand);
    if (in.op == Op::save) return concat(tape_slot(section, in.slot), " = ", operand);
    if (in.op == Op::sum) return concat("w.sum(", in.slot, ", ", operand, ")");
    if (program_.outputs[in.slot].kind == Kind::curve) {
      return concat("w.sum_curve(", program_.sums, ", ", first_curves_[in.slot] + in.row, ", position, ",
                    operand, ")");
    }
    const std::string where = take_tile(output_port(in.slot), in.row);
    parts.stage_out += concat("    w.move<true>(", where, ", position, positions);\n");
    return concat("w.store(", where, ", position, phase, ", operand, ")");
  }

  struct OpenLoop {
    int32_t number;
    size_t position;  // In the body: where to declare what outlives a turn.
  };

  const Program& program_;
  std::vector<OpenLoop> loops_;
  bool unrolled_;
  std::vector<int32_t> first_curves_;
  int32_t curves_ = 0;
  int64_t tile_ = 0, tiles_ = 0;
  std::map<int32_t, int32_t> invariants_;  // The place of each among those that setup publishes.
  std::string members_, methods_;
};

}  // namespace

PathSource render_paths(const Program& program, bool double_precision, bool is_skewed,
                        const Hardware& hardware) {
  if (hardware.plane_dim() != kPlaneSize) {
    throw Refusal(concat(hardware.properties().name, " has planes of ", hardware.plane_dim(),
                         " units, but path kernels need ", kPlaneSize, "."));
  }
  const ModelWriter model(program);
  const int64_t real_bytes = double_precision ? 8 : 4;
  const int64_t setup_bytes = (model.invariants() + 1) * real_bytes;
  const bool shares_setup = setup_bytes <= kSharedSetupBytes;
  const int64_t room = std::min(kStaticSharedBytes, hardware.shared_memory_budget()) -
                       (shares_setup ? setup_bytes : real_bytes);
  const TileGeometry tiles =
      choose_tiles(model.tiles(), real_bytes, is_skewed && !program.is_adjoint(), room, hardware);
  const std::string geometry =
      concat("using Real = ", double_precision ? "double" : "float",
             ";\nconstexpr int kPlaneSize = ", kPlaneSize, ", kMaxPlanes = ", tiles.planes,
             ", kPorts = ", program.inputs.size() + program.outputs.size(), ", kTiles = ", model.tiles(),
             ", kWindow = ", tiles.window, ", kSkew = ", tiles.skew, ", kTilePitch = ", tiles.pitch, ";\n");
  using namespace embedded;
  return {concat(philox_h, draws_h, gamma_slope_h, channel_h, path_launch_h, math_cuh, geometry, walker_cuh,
                 model.text(shares_setup), sweeps_cuh),
          tiles.planes};
}

}  // namespace tensor0::cuda
