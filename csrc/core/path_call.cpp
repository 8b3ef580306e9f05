#include "core/path_call.h"

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0 {

void check_path_range(const char* operation, int64_t paths, int64_t first_path) {
  if (paths < 0 || paths > kMaxPathIndex)
    reject(operation, ": m must be between 0 and 2^48, got ", paths, ".");
  if (first_path < 0 || first_path > kMaxPathIndex - paths) {
    reject(operation, ": first_path must be between 0 and 2^48 - m, got ", first_path, " with m = ", paths,
           ".");
  }
}

void check_budget(const char* operation, int64_t budget) {
  if (budget < 1) reject(operation, ": budget must be at least 1 byte, got ", budget, ".");
}

void check_path_extents(const PathCall& call) {
  check_path_range("paths", call.paths, call.first_path);
  check_budget("paths", call.budget);
  if (call.path_stride() < 1 || call.path_stride() > kMaxReplicates)
    reject("paths: replicates must be between 1 and ", kMaxReplicates, ", got ", call.path_stride(), ".");
  if (!call.at) return;
  if (call.at->empty()) reject("paths: at is empty. Name a grid point, or pass None for all of them.");
  int64_t previous = -1;
  for (const int64_t point : *call.at) {
    if (point <= previous || point > call.steps) {
      reject("paths: at must be strictly increasing within [0, ", call.steps, "], but it holds ", point, ".");
    }
    previous = point;
  }
}

std::vector<int64_t> port_shape(const Port& port, const PathCall& call) {
  std::vector<int64_t> shape;
  if (port.per_path() || call.replicates) shape.push_back(port.per_path() ? call.paths : *call.replicates);
  if (port.width) shape.push_back(port.width);
  if (port.has_positions()) shape.push_back(port.kind == Kind::path ? call.columns() : call.steps);
  return shape;
}

Channel port_channel(const Port& port, void* data, std::span<const int64_t> strides, bool batched,
                     bool is_double, std::optional<int64_t> replicates) {
  Channel channel{data, 0, 0, 0, 0, is_double};
  auto stride = strides.begin();
  if (batched) channel.member = *stride++;
  if (port.per_path() || replicates) channel.replicate = *stride++;
  if (port.per_path()) channel.path = channel.replicate * replicates.value_or(1);
  if (port.width) channel.row = *stride++;
  if (port.has_positions()) channel.step = *stride++;
  return channel;
}

int64_t tape_values(int64_t positions, int64_t entries, int64_t lanes) {
  return std::min(saturating_product(positions, entries, lanes), int64_t{1} << 48);
}

SumPlan plan_sums(const PathCall& call, RowSums sums, int64_t tile_paths, int64_t fewest_groups,
                  int64_t series_bytes) {
  constexpr int64_t kAccumulatingBytes = 64 << 20, kMostAccumulatingGroups = 8192;
  SumPlan plan;
  plan.row_length = sums.entries;
  for (const Port& port : call.program->outputs) {
    plan.curve_starts.push_back(plan.row_length);
    if (port.kind == Kind::curve) plan.row_length += port.rows() * call.steps_taken();
  }
  const int64_t tiles = ceil_div(call.paths_of(0), tile_paths), row_bytes = plan.row_length * sizeof(double);
  if (sums.accumulates) {
    const int64_t groups = std::clamp(kAccumulatingBytes / row_bytes, fewest_groups, kMostAccumulatingGroups);
    plan.tiles_per_group = ceil_div(tiles, ceil_div(groups, call.path_stride()));
  }
  plan.groups = ceil_div(tiles, plan.tiles_per_group);
  plan.wave_groups = plan.groups;
  plan.wave_series = call.series();
  if (series_bytes)
    plan.wave_series = std::clamp<int64_t>(call.sum_budget() / series_bytes, 1, call.series());
  if (plan.row_length == 0) return plan;
  const int64_t rows = call.sum_budget() / row_bytes;
  plan.wave_groups = std::min(plan.groups, std::max<int64_t>(rows / kGroupsPerLeaf, 1) * kGroupsPerLeaf);
  plan.wave_series = std::clamp<int64_t>(rows / (plan.wave_groups + 1), 1, plan.wave_series);
  return plan;
}

}  // namespace tensor0
