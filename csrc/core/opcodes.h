// The instruction set of a path program. docs/programs.md gives the meaning of each opcode.
#pragma once

#include <cstdint>

namespace tensor0 {

// A program's sections, in the order of their text.
enum class Section : uint8_t {
  setup,
  start,
  observe,
  step,
  end,
  observe_back,
  step_back,
  start_back,
  finish
};
inline constexpr int kSectionCount = 9;
inline constexpr const char* kSectionNames[kSectionCount] = {
    "setup", "start", "observe", "step", "end", "observe_back", "step_back", "start_back", "finish"};

// Sets of sections, one bit each.
inline constexpr unsigned kSetup = 1, kStart = 2, kObserve = 4, kStep = 8, kEnd = 16, kObserveBack = 32,
                          kStepBack = 64, kStartBack = 128, kFinish = 256;
inline constexpr unsigned kAnywhere = 511;
inline constexpr unsigned kPerPath = kAnywhere & ~(kSetup | kFinish);
inline constexpr unsigned kDrawing = kStart | kStep | kStepBack | kStartBack;

// Pure functions of one to three values: X(name, operands). Each executor supplies `op_<name>`.
#define TENSOR0_MATH_OPCODES(X) \
  X(add, 2)                     \
  X(sub, 2)                     \
  X(mul, 2)                     \
  X(div, 2)                     \
  X(fma, 3)                     \
  X(scale, 2)                   \
  X(guard, 2)                   \
  X(neg, 1)                     \
  X(abs, 1)                     \
  X(floor, 1)                   \
  X(min, 2)                     \
  X(max, 2)                     \
  X(sqrt, 1)                    \
  X(exp, 1)                     \
  X(expm1, 1)                   \
  X(log, 1)                     \
  X(log1p, 1)                   \
  X(pow, 2)                     \
  X(sin, 1)                     \
  X(cos, 1)                     \
  X(atan, 1)                    \
  X(tanh, 1)                    \
  X(lt, 2)                      \
  X(le, 2)                      \
  X(eq, 2)                      \
  X(where, 3)                   \
  X(gamma_slope, 2)

// The rest: X(name, operands, integer fields, sections).
#define TENSOR0_OTHER_OPCODES(X)                             \
  X(detach, 1, 0, kAnywhere)                                 \
  X(opaque, 1, 0, kAnywhere)                                 \
  X(discrete, 2, 0, kAnywhere)                               \
  X(edge, 1, 0, kAnywhere)                                   \
  X(kink, 1, 0, kAnywhere)                                   \
  X(chance, 1, 0, kAnywhere)                                 \
  X(standard, 1, 0, kAnywhere)                               \
  X(steer, 3, 0, kAnywhere)                                  \
  X(constant, 0, 0, kSetup)                                  \
  X(constants, 0, 0, kSetup)                                 \
  X(range, 0, 0, kSetup)                                     \
  X(steps, 0, 0, kSetup)                                     \
  X(param, 0, 2, kSetup)                                     \
  X(index, 0, 0, kPerPath)                                   \
  X(column, 0, 0, kObserve | kEnd | kObserveBack)            \
  X(get, 0, 1, kPerPath & ~kStart)                           \
  X(load, 0, 2, kStep | kEnd | kStepBack | kObserveBack)     \
  X(restore, 0, 1, kStepBack | kObserveBack)                 \
  X(total, 0, 1, kFinish)                                    \
  X(slice, 1, 1, kAnywhere)                                  \
  X(join, 2, 0, kAnywhere)                                   \
  X(gather, 2, 0, kAnywhere)                                 \
  X(scatter, 2, 0, kAnywhere)                                \
  X(product, 2, 2, kAnywhere)                                \
  X(lookup, 1, 1, kStep | kStepBack)                         \
  X(carry, 1, 0, kDrawing)                                   \
  X(uniform, 0, 1, kDrawing)                                 \
  X(normal, 0, 1, kDrawing)                                  \
  X(exponential, 0, 1, kDrawing)                             \
  X(gamma, 1, 1, kDrawing)                                   \
  X(poisson, 2, 1, kDrawing)                                 \
  X(set, 1, 1, kPerPath & ~kStartBack)                       \
  X(save, 1, 1, kObserve | kStep)                            \
  X(sum, 1, 1, kEnd | kObserveBack | kStepBack | kStartBack) \
  X(sum_squares, 1, 1, kEnd)                                 \
  X(store, 1, 2, kObserve | kEnd | kStepBack | kFinish)      \
  X(loop, 0, 0, kDrawing)                                    \
  X(next, 1, 0, kDrawing)

enum class Op : uint8_t {
#define X(name, ...) name,
  TENSOR0_MATH_OPCODES(X) TENSOR0_OTHER_OPCODES(X)
#undef X
};

struct OpInfo {
  const char* name;
  int operands;
  int fields;
  unsigned sections;
};

inline constexpr OpInfo kOps[] = {
#define X(name, operands) {#name, operands, 0, kAnywhere},
    TENSOR0_MATH_OPCODES(X)
#undef X
#define X(name, operands, fields, sections) {#name, operands, fields, sections},
        TENSOR0_OTHER_OPCODES(X)
#undef X
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }
constexpr bool is_math(Op op) { return op < Op::detach; }
// These only direct differentiation; their value is their first operand.
constexpr bool is_marker(Op op) { return op >= Op::detach && op <= Op::steer; }
// An entry of their result comes from other entries of their operands.
constexpr bool crosses_entries(Op op) { return op >= Op::slice && op <= Op::product; }
// These take no array and give none.
constexpr bool is_scalar_only(Op op) {
  return op == Op::steps || op == Op::index || op == Op::column || op == Op::lookup || op == Op::carry ||
         op == Op::gamma || op == Op::poisson || op >= Op::loop;
}
// These draw four steps' worth at a time.
constexpr bool is_block_draw(Op op) { return op >= Op::uniform && op <= Op::exponential; }
constexpr bool may_be_in_loop(Op op) {
  return op <= Op::steer || (op >= Op::lookup && op <= Op::poisson) || op >= Op::loop;
}
// These add to a sum over paths.
constexpr bool is_sum(Op op) { return op == Op::sum || op == Op::sum_squares; }
// These have no value.
constexpr bool is_effect(Op op) { return op >= Op::set; }

}  // namespace tensor0
