#include "cuda/crew_plan.h"

#include <algorithm>
#include <map>

namespace tensor0::cuda {
namespace {

// A matrix this large is applied to the whole tile at once.
constexpr int32_t kLeastTiledRows = 12, kLeastTiledDepth = 8;
// Slices and joins are inlined into each other up to this depth.
constexpr int32_t kDeepestInlining = 12;

// Entries of the exchange that are written in phase `first` and read until phase `last`.
struct Lease {
  int32_t first, last;
  int64_t entries;
  int64_t* place;
};

}  // namespace

CrewPlan::CrewPlan(const Program& program)
    : program_(program),
      values_(program.instructions.size()),
      has_crew_(needs_crew(program)),
      size_(crew_size(program)) {
  for (int index = 1; index < kSectionCount - 1; ++index) {
    const int32_t begin = program.section_starts[index], end = program.section_starts[index + 1];
    find_needed(begin, end);
    phases_[index] = has_crew_ ? find_phases(begin, end) : 1;
    place_in_exchange(begin, end, phases_[index]);
  }
}

bool CrewPlan::is_dot(int32_t number) const {
  return at(number).op == Op::product && at(number).size == 1 && !at(number).is_only_summed;
}

bool CrewPlan::is_tiled(int32_t number) const {
  if (at(number).op != Op::product) return false;
  const bool is_left = program_.is_invariant(program_.operand(number, 0));
  const ProductShape shape = program_.shape(number);
  return is_left != program_.is_invariant(program_.operand(number, 1)) && shape.depth >= kLeastTiledDepth &&
         (is_left ? shape.left : shape.right).count >= kLeastTiledRows;
}

bool CrewPlan::is_collected(int32_t number) const {
  return is_dot(number) || is_tiled(number) || (at(number).op == Op::scatter && !at(number).is_only_summed);
}

bool CrewPlan::is_leaf(int32_t number) const {
  return at(number).size > 1 && info(at(number).op).operands == 0;
}

bool CrewPlan::reads_across(int32_t reader, int operand) const {
  const Op op = at(reader).op;
  if (op == Op::product) return !is_dot(reader);
  if (at(reader).is_only_summed) return false;
  return crosses_entries(op) && at(program_.operand(reader, operand)).size > 1 &&
         (op != Op::gather || operand == 0);
}

// Visits the values that `number` reads, apart from invariants, and looking through what is inlined.
void CrewPlan::visit_reads(int32_t number, const Visit& visit) const {
  const int32_t reader = program_.reader(number);
  for (int i = 0; i < info(at(reader).op).operands; ++i) {
    const int32_t value = program_.operand(reader, i);
    if (program_.is_invariant(value)) continue;
    values_[value].is_inlined ? visit_reads(value, visit) : visit(value, reads_across(reader, i));
  }
}

void CrewPlan::find_needed(int32_t begin, int32_t end) {
  std::vector<int32_t> reads(end - begin), depth(end - begin);
  for (int32_t number = end - 1; number >= begin; --number) {
    const Op op = at(number).op;
    Value& value = values_[number];
    value.is_needed = is_effect(op) || op == Op::carry || reads[number - begin] > 0;
    value.is_inlined = (op == Op::slice || op == Op::join) && reads[number - begin] == 1 &&
                       depth[number - begin] > 0 && depth[number - begin] <= kDeepestInlining;
    const int32_t reader = program_.reader(number);
    for (int i = 0; value.is_needed && i < info(at(reader).op).operands; ++i) {
      const int32_t operand = program_.operand(reader, i);
      if (operand < begin) continue;
      ++reads[operand - begin];
      // An end that spreads a few dates over many strikes finds them sooner in the exchange.
      const bool spreads = at(reader).op == Op::gather && at(reader).size > at(operand).size &&
                           program_.is_in(Section::end, number);
      if (reads_across(reader, i) && at(reader).op != Op::product && !spreads)
        depth[operand - begin] = 1 + (value.is_inlined ? depth[number - begin] : 0);
    }
  }
}

// The first phase that has all that the instructions from `first` to `last` read.
int32_t CrewPlan::earliest_phase(int32_t first, int32_t last) const {
  int32_t phase = 0;
  for (int32_t number = first; number <= last; ++number) {
    if (!values_[number].is_needed) continue;
    visit_reads(number, [&](int32_t value, bool is_across) {
      phase = std::max(phase, values_[value].phase + is_across);
    });
  }
  return phase;
}

int32_t CrewPlan::find_phases(int32_t begin, int32_t end) {
  // Terms of one sum keep their order if the same threads add them, or else if a barrier is between them.
  struct Adder {
    int32_t threads;  // Which threads add: the rows of a product, or 0 for the planes that have the entries.
    int32_t phase;
  };
  std::map<int32_t, Adder> adders;
  int32_t phases = 1;
  for (int32_t number = begin; number < end; ++number) {
    if (!values_[number].is_needed || values_[number].is_inlined) continue;
    int32_t last = number;  // A loop is taken whole.
    while (at(last).op == Op::carry) ++last;
    if (at(last).op == Op::loop) last = at(last).row;
    int32_t phase = earliest_phase(number, last) + is_collected(number);
    const int32_t reader = program_.reader(number);
    if (is_sum(at(number).op) && at(reader).op != Op::scatter) {
      const int32_t threads = at(reader).op == Op::product ? program_.shape(reader).left.count : 0;
      Adder& before = adders.try_emplace(at(number).slot, Adder{threads, phase}).first->second;
      phase = std::max(phase, before.phase + (before.threads != threads));
      before = {threads, phase};
    }
    for (int32_t member = number; member <= last; ++member) values_[member].phase = phase;
    phases = std::max(phases, phase + 1);
    number = last;
  }
  // States change only when the section ends.
  for (int32_t number = begin; number < end; ++number) {
    if (at(number).op == Op::set) values_[number].phase = phases - 1;
  }
  return phases;
}

void CrewPlan::place_in_exchange(int32_t begin, int32_t end, int32_t phases) {
  std::map<int32_t, Lease> published;
  std::vector<Lease> leases;
  for (int32_t number = begin; number < end; ++number) {
    if (!values_[number].is_needed || values_[number].is_inlined) continue;
    const int32_t phase = values_[number].phase - is_collected(number);
    if (is_collected(number))
      leases.push_back(
          {phase, phase + 1, is_dot(number) ? planes() : at(number).size, &values_[number].collected_at});
    visit_reads(number, [&](int32_t read, bool is_across) {
      Value& value = values_[read];
      if (!is_across) {
        value.last_own_read = std::max(value.last_own_read, phase);
        return;
      }
      Lease& lease =
          published.try_emplace(read, Lease{phases, 0, at(read).size, &value.published_at}).first->second;
      value.published_in = lease.first = std::min(lease.first, is_leaf(read) ? phase - 1 : value.phase);
      lease.last = std::max(lease.last, phase);
    });
  }
  for (const auto& [number, lease] : published) leases.push_back(lease);
  std::ranges::stable_sort(leases, {}, &Lease::first);
  std::map<int64_t, const Lease*> taken;
  for (const Lease& lease : leases) {
    std::erase_if(taken, [&](const auto& entry) { return entry.second->last < lease.first; });
    int64_t place = 0;
    for (const auto& [start, other] : taken) {
      if (place + lease.entries <= start) break;
      place = start + other->entries;
    }
    taken[*lease.place = place] = &lease;
    exchange_entries_ = std::max(exchange_entries_, place + lease.entries);
  }
}

}  // namespace tensor0::cuda
