// One run of a program, as both executors receive it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/channel.h"
#include "core/program.h"

namespace tensor0 {

inline constexpr int64_t kMaxGridPoints = (int64_t{1} << 31) - 64;
inline constexpr int64_t kMaxPathIndex = int64_t{1} << 48;
inline constexpr int64_t kMaxReplicates = 1 << 16;

// [Replicates] Row j of a call's paths is in replicate j % replicates, which has parameters and sums of its
// own. Executors take each replicate of each member as a *series* of paths, and know no difference between
// them.
struct PathCall {
  const Program* program;
  bool double_precision;
  int64_t members;  // Batch members; each has its own parameters and may have its own key.
  int64_t paths, first_path;
  int64_t steps;                               // Grid points less one.
  std::optional<std::span<const int64_t>> at;  // Stored grid points, increasing. All of them if absent.
  int64_t budget;                              // Bytes of scratch.
  Channel key;
  std::vector<Channel> inputs, outputs;
  std::optional<int64_t> replicates = std::nullopt;  // If given, parameters and curves have an axis for them.

  int64_t path_stride() const { return replicates.value_or(1); }
  int64_t series() const { return members * path_stride(); }
  Member member_of(int64_t series) const { return {series / path_stride(), series % path_stride()}; }
  int64_t paths_of(int64_t replicate) const {
    return (paths - replicate + path_stride() - 1) / path_stride();
  }
  int64_t columns() const { return at ? std::ssize(*at) : steps + 1; }
  int64_t point(int64_t column) const { return at ? (*at)[column] : column; }
  // Nothing after the last stored point can matter, so a run stops there.
  int64_t steps_taken() const { return point(columns() - 1); }
  // The tape and the partial sums leave an eighth of the budget for the allocator's rounding.
  int64_t tape_budget() const { return budget / 4 * 3; }
  int64_t sum_budget() const { return budget / 8; }
  int64_t real_bytes() const { return double_precision ? 8 : 4; }
};

void check_path_range(const char* operation, int64_t paths, int64_t first_path);
void check_budget(const char* operation, int64_t budget);

// Checks everything about a call that does not involve a tensor.
void check_path_extents(const PathCall& call);

// The sizes of a port's tensor without its batch axis: (paths or replicates, width, steps or columns), as far
// as it has them.
std::vector<int64_t> port_shape(const Port& port, const PathCall& call);

// The view of a tensor that has `port_shape`, with or without a batch axis before it.
Channel port_channel(const Port& port, void* data, std::span<const int64_t> strides, bool batched,
                     bool is_double, std::optional<int64_t> replicates = std::nullopt);

// [Sums over paths] A program sums over paths in float64, in an order fixed by the number of paths alone.
// Each group of neighbouring tiles adds to one row of partial sums; kGroupsPerLeaf rows make a leaf; and
// leaves are added in order. The executor may take any whole number of leaves at a time, as the budget
// allows. A row holds the program's sums and then, for each component of a curve output, one value a step.
inline constexpr int64_t kGroupsPerLeaf = 64;

struct SumPlan {
  int64_t row_length = 0;
  std::vector<int64_t> curve_starts;  // For each output: where it starts in a row, if it is a curve.
  int64_t tiles_per_group = 1;
  int64_t groups = 0;  // For each series.
  int64_t wave_groups = 0, wave_series = 0;

  int64_t partial_count() const { return wave_series * wave_groups * row_length; }
};

// The program's sums that an executor keeps in rows.
struct RowSums {
  int64_t entries = 0;
  bool accumulates = false;  // Whether a tile adds to some entry more than once.
};

// A group is one tile, unless the sums accumulate. Rows may then be as long as a matrix or a table, so groups
// grow to keep them few, though no fewer than `fewest_groups`. `series_bytes` is what else the executor keeps
// for each series of a wave.
SumPlan plan_sums(const PathCall& call, RowSums sums, int64_t tile_paths, int64_t fewest_groups,
                  int64_t series_bytes = 0);

// The values on the tape of `positions` steps or points that save `entries` each, for a tile of `lanes`. It
// sticks at a number that no allocation has, and that is safe to add up and to count in bytes.
int64_t tape_values(int64_t positions, int64_t entries, int64_t lanes);

}  // namespace tensor0
