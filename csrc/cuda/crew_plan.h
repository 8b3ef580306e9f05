// How a GPU shares out the arrays of a program, and where its threads must wait for each other.
//
// [Crews] Without arrays, one plane takes a tile of 32 paths. With them, all planes of a cube take one tile
// together, as a crew. Entry e of every array belongs to plane e % planes, and each plane computes all
// scalars for itself. So work entry by entry stays in a thread's registers. What is read across entries is
// first published in the crew's exchange. A section runs in phases with a barrier between them, and a phase
// reads only what earlier ones published.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cuda/crew_size.h"

namespace tensor0::cuda {

class CrewPlan {
 public:
  struct Value {
    bool is_needed = false;
    // A slice or join whose one reader takes its entries straight from its operands.
    bool is_inlined = false;
    int32_t phase = 0;          // The first in which it can be read.
    int32_t last_own_read = 0;  // The last phase in which an entry is read by the plane that has it.
    int32_t published_in = -1;  // The phase that publishes it, if one does.
    int64_t published_at = 0;   // Its first entry in the exchange.
    int64_t collected_at = 0;   // Likewise for what a value that `is_collected` adds up there.
  };

  explicit CrewPlan(const Program& program);

  const Value& operator[](int32_t number) const { return values_[number]; }
  bool has_crew() const { return has_crew_; }
  int32_t planes() const { return size_.planes; }
  int32_t register_slots() const { return size_.register_slots; }
  int64_t exchange_entries() const { return exchange_entries_; }
  int32_t phases(Section section) const { return phases_[static_cast<int>(section)]; }

  // A product with one entry. Each plane adds up its own terms, so neither factor is published.
  bool is_dot(int32_t number) const;
  // A product with a large matrix that all paths share. A thread takes a few rows of a few paths.
  bool is_tiled(int32_t number) const;
  // One of those two, or a scatter. It is added up in the exchange, in the phase before its own.
  bool is_collected(int32_t number) const;
  // An array without operands. It is read afresh at each use, and so takes no registers.
  bool is_leaf(int32_t number) const;

 private:
  using Visit = std::function<void(int32_t value, bool is_across)>;

  const Instruction& at(int32_t number) const { return program_.instructions[number]; }
  bool reads_across(int32_t reader, int operand) const;
  void visit_reads(int32_t number, const Visit& visit) const;
  void find_needed(int32_t begin, int32_t end);
  int32_t find_phases(int32_t begin, int32_t end);
  int32_t earliest_phase(int32_t first, int32_t last) const;
  void place_in_exchange(int32_t begin, int32_t end, int32_t phases);

  const Program& program_;
  std::vector<Value> values_;
  bool has_crew_;
  CrewSize size_;
  int64_t exchange_entries_ = 0;
  std::array<int32_t, kSectionCount> phases_{};
};

}  // namespace tensor0::cuda
