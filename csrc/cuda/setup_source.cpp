#include "cuda/setup_source.h"

#include <algorithm>
#include <utility>

#include "cuda/formula_source.h"

namespace tensor0::cuda {
namespace {

// Beyond this many, the parameters are read through a call.
constexpr int64_t kMostInlinedReads = 64;
// A thread has so many entries of such an array that it should wait for several at once.
constexpr int32_t kLeastUnrolledSize = 1 << 13;

// Every thread computes each scalar k, as `vk`. They share out the entries of an array, which is in the
// scratch.
class SetupWriter {
 public:
  SetupWriter(const Program& program, const Invariants& invariants, const SumLayout& sums)
      : program_(program),
        invariants_(invariants),
        sums_(sums),
        reads_many_(std::ranges::count(program.instructions, Op::param, &Instruction::op) >
                    kMostInlinedReads) {}

  SetupSource write() && {
    const char* const shared =
        "(const PathLaunch& launch, const Ports& ports, Member member, double* scratch, ";
    write_numbers();
    text_ += concat("TENSOR0_FORMULA void set_up", shared, "Real* tables, Real* invariants) {\n");
    write_section(Section::setup);
    write_tables();
    text_ += concat("}\nTENSOR0_FORMULA void finish", shared,
                    "const double* totals, const double* exact_totals) {\n");
    if (program_.finishes()) {
      is_finishing_ = true;
      scratch_values_ = 0;
      write_curves();
      write_section(Section::setup);
      write_section(Section::finish);
    }
    return {concat("namespace tensor0 {\n", text_, "}\n}\n"), scratch_values_};
  }

 private:
  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  std::string output(int32_t slot) const { return concat("ports.at[", program_.inputs.size() + slot, "]"); }

  void write_numbers() {
    if (program_.numbers.empty()) return;
    text_ += "__device__ const unsigned long long kNumbers[] = {";
    for (const double number : program_.numbers)
      text_ += std::to_string(std::bit_cast<uint64_t>(number)) + "u,";
    text_ += "};\n";
  }

  void write_section(Section section) {
    for (int32_t number = program_.begin(section); number < program_.end(section); ++number) {
      if (!is_marker(at(number).op)) at(number).op == Op::store ? write_store(number) : write_value(number);
    }
    close_loop();
  }

  void write_value(int32_t number) {
    const Instruction& in = at(number);
    if (in.size > 1 && !is_in_scratch(number)) return;
    const bool is_left_by_setup = is_finishing_ && program_.is_invariant(number);
    if (crosses_entries(in.op)) wait_for_arrays();
    if (is_in_scratch(number)) {
      places_[number] = std::exchange(scratch_values_, scratch_values_ + in.size);
      if (!is_left_by_setup) write_array(number);
    }
    if (in.size > 1) return;
    in.op == Op::scatter ? wait_for_arrays() : close_loop();
    const std::string value = in.op == Op::scatter ? in_scratch(number, "0") : computed(number, "0");
    text_ += concat("  [[maybe_unused]] const double v", number, " = ", value, ";\n");
    if (!is_finishing_ && invariants_.scalars().contains(number))
      text_ += concat("  invariants[", invariants_.scalars().at(number), "] = static_cast<Real>(v", number,
                      ");\n");
  }

  // An array without operands costs no more to read than a copy of it would.
  bool is_in_scratch(int32_t number) const {
    return at(number).op == Op::scatter || (at(number).size > 1 && info(at(number).op).operands > 0);
  }

  std::string in_scratch(int32_t number, const std::string& e) const {
    return concat("scratch[", places_.at(number), " + ", e, "]");
  }

  void write_array(int32_t number) {
    const Instruction& in = at(number);
    if (in.op == Op::scatter) {
      text_ +=
          concat("  scatter_once(&", in_scratch(number, "0"), ", ", in.size, ", ", at(in.operands[0]).size,
                 ", ", reader_of(in.operands[0]), ", ", reader_of(in.operands[1]), ");\n");
    } else {
      for_entries(in.size, concat(in_scratch(number, "e"), " = ", computed(number, "e")));
    }
    has_unshared_writes_ = true;
  }

  std::string reader_of(int32_t value) const {
    return concat("[&](int k) -> double { return ", entry(value, "k"), "; }");
  }

  std::string entry(int32_t operand, const std::string& e) const {
    const int32_t number = program_.source(operand);
    if (at(number).size == 1) return concat("v", number);
    return is_in_scratch(number) ? in_scratch(number, e) : computed(number, e);
  }

  std::string computed(int32_t number, const std::string& e) const {
    const Instruction& in = at(number);
    switch (in.op) {
      case Op::constant:
        return literal(in.value);
      case Op::constants:
        return concat("__longlong_as_double(kNumbers[", in.offset, " + ", e, "])");
      case Op::range:
        return concat("static_cast<double>(", e, ")");
      case Op::steps:
        return "launch.steps";
      case Op::total:
        return total(in.slot, e);
      case Op::param:
        return concat(reads_many_ ? "read_one_of_many" : "read_param", "(ports.at[", in.slot, "], member, ",
                      in.row, " + ", e, ")");
      case Op::slice:
      case Op::join:
        return moved_entry(program_, number, e,
                           [&](int32_t value, const std::string& where) { return entry(value, where); });
      case Op::gather:
        return entry(in.operands[0], position_at(entry(in.operands[1], e), at(in.operands[0]).size));
      case Op::product:
        return concat("product_entry<", product_type(program_, number), ">(", e, ", ",
                      reader_of(in.operands[0]), ", ", reader_of(in.operands[1]), ")");
      default:
        return math_call(in, [&](int32_t operand) { return entry(operand, e); });
    }
  }

  std::string total(int32_t slot, const std::string& e) const {
    const auto part = [&](const char* name, const std::map<int32_t, int64_t>& places) {
      return places.contains(slot) ? concat("__ldg(", name, " + ", places.at(slot), " + ", e, ")") : "-0.0";
    };
    return concat("(", part("totals", sums_.in_row), " + ", part("exact_totals", sums_.exact), ")");
  }

  // All threads write a scalar, with the same value.
  void write_store(int32_t number) {
    const Instruction& in = at(number);
    const std::string e = in.size > 1 ? "e" : "0";
    const std::string store = concat("write_param(", output(in.slot), ", member, ", in.row, " + ", e, ", ",
                                     entry(in.operands[0], e), ")");
    if (in.size > 1) return for_entries(in.size, store);
    close_loop();
    text_ += concat("  ", store, ";\n");
  }

  void write_tables() {
    if (!invariants_.tables().empty()) wait_for_arrays();
    for (const auto& [table, place] : invariants_.tables()) {
      const std::string source =
          concat("(e / ", table.length, " * ", table.outer, " + e % ", table.length, " * ", table.inner, ")");
      for_entries(table.rows * table.length,
                  concat("tables[", place, " + e / ", table.length, " * ", table.pitch(), " + e % ",
                         table.length, "] = static_cast<Real>(", entry(table.number, source), ")"));
    }
    close_loop();
    has_unshared_writes_ = false;
  }

  void write_curves() {
    int64_t curves = 0;
    for (int32_t slot = 0; slot < std::ssize(program_.outputs); ++slot) {
      const Port& port = program_.outputs[slot];
      if (port.kind != Kind::curve) continue;
      text_ += concat("  write_curves(launch, ", output(slot), ", member, ", port.rows(), ", totals + ",
                      sums_.row.entries, " + ", curves, "ll * launch.steps_taken);\n");
      curves += port.rows();
    }
  }

  // Neighbouring statements on arrays of one size share a loop. A thread has the same entries in every loop.
  void for_entries(int32_t size, const std::string& statement) {
    if (size != loop_size_) {
      close_loop();
      text_ += concat("#pragma unroll ", size < kLeastUnrolledSize ? 1 : 4,
                      "\n  for (int e = threadIdx.x; e < ", size, "; e += blockDim.x) {\n");
    }
    loop_size_ = size;
    text_ += concat("    ", statement, ";\n");
  }

  void close_loop() {
    if (std::exchange(loop_size_, 0)) text_ += "  }\n";
  }

  void wait_for_arrays() {
    close_loop();
    if (std::exchange(has_unshared_writes_, false)) text_ += "  __syncthreads();\n";
  }

  const Program& program_;
  const Invariants& invariants_;
  const SumLayout& sums_;
  const bool reads_many_;
  bool is_finishing_ = false, has_unshared_writes_ = false;
  int32_t loop_size_ = 0;
  std::map<int32_t, int64_t> places_;  // In the scratch.
  int64_t scratch_values_ = 0;
  std::string text_;
};

}  // namespace

int64_t Invariants::place_of(const Table& table) {
  const auto [found, is_new] = tables_.emplace(table, table_values_);
  if (is_new) table_values_ += table.rows * table.pitch();
  return found->second;
}

SetupSource render_setup(const Program& program, const Invariants& invariants, const SumLayout& sums) {
  return SetupWriter(program, invariants, sums).write();
}

}  // namespace tensor0::cuda
