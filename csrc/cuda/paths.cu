#include "cuda/paths.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/integer.h"
#include "core/text_cache.h"
#include "cuda/crew_size.h"
#include "cuda/jit/path_launch.h"
#include "cuda/kernel_cache.h"
#include "cuda/path_source.h"
#include "cuda/path_sums.h"

namespace tensor0::cuda {
namespace {

// Without a tape, cubes beyond those that fill the device cost nothing and even out the finish.
constexpr int64_t kOversubscription = 16;
// A row this short has no window between its first and its last, so skewing it would gain nothing.
constexpr int64_t kShortRowBytes = 256;
// With so few stored points, a crew writes them itself.
constexpr int64_t kFewColumns = 4;
constexpr int64_t kFewestGroups = 1024;

struct LoadedKernels {
  cudaKernel_t setup, paths, finish;
  PathGeometry geometry;
  int64_t resident_teams;
};

// The library is never unloaded: a captured graph may launch its kernels at any later time.
LoadedKernels load_kernels(const Program& program, bool double_precision, Rows rows, int device) {
  constexpr const char* kAction = "loading a path kernel";
  const Hardware& device_hardware = hardware(device);
  const auto [source, geometry] = render_paths(program, double_precision, rows, device_hardware);
  const CompiledKernel compiled = compile_cached(source, architecture(device));
  cudaLibrary_t library;
  check(cudaLibraryLoadData(&library, compiled.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        kAction);
  LoadedKernels kernels{nullptr, nullptr, nullptr, geometry, 0};
  check(cudaLibraryGetKernel(&kernels.setup, library, "tensor0_paths_setup"), kAction);
  check(cudaLibraryGetKernel(&kernels.paths, library, "tensor0_paths"), kAction);
  check(cudaLibraryGetKernel(&kernels.finish, library, "tensor0_paths_finish"), kAction);
  check(cudaKernelSetAttributeForDevice(kernels.paths, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(geometry.shared_bytes), device),
        kAction);
  int cubes = 0;
  const int64_t units = geometry.max_teams * geometry.team_planes * device_hardware.plane_dim();
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&cubes, static_cast<const void*>(kernels.paths),
                                                      static_cast<int>(units), geometry.shared_bytes),
        "sizing a path kernel");
  kernels.resident_teams = std::max(cubes, 1) * geometry.max_teams * device_hardware.workers().value_or(1);
  return kernels;
}

Rows rows_of(const PathCall& call, int device) {
  const Program& program = *call.program;
  if (needs_crew(program)) {
    const bool has_stream = std::ranges::count(program.inputs, Kind::stream, &Port::kind) > 0;
    return call.columns() <= kFewColumns && !has_stream ? Rows::direct : Rows::aligned;
  }
  const int64_t row_bytes = call.columns() * call.real_bytes();
  const bool is_skewed = !program.finishes() && !program.has_end() && row_bytes > kShortRowBytes &&
                         row_bytes % hardware(device).transaction_bytes() != 0;
  return is_skewed ? Rows::skewed : Rows::aligned;
}

LoadedKernels kernels_for(const PathCall& call, int device) {
  const Program& program = *call.program;
  struct Variants {
    mutable std::mutex mutex;
    mutable std::map<std::tuple<int, bool, Rows>, LoadedKernels> loaded;
  };
  static TextCache<Variants> cache(1 << 14, 256 << 20);
  const auto variants = cache.get(program.text, [] { return std::make_shared<Variants>(); });
  const std::lock_guard lock(variants->mutex);
  const Rows rows = rows_of(call, device);
  const std::tuple variant(device, call.double_precision, rows);
  if (!variants->loaded.contains(variant))
    variants->loaded.emplace(variant, load_kernels(program, call.double_precision, rows, device));
  return variants->loaded.at(variant);
}

// Evenly spaced points, which include the whole grid and any one or two, need no table.
void describe_points(const PathCall& call, const Queue& queue, PathLaunch& launch) {
  launch.columns = static_cast<int>(call.columns());
  launch.at_first = static_cast<int>(call.point(0));
  launch.at_stride = launch.columns > 1 ? static_cast<int>(call.point(1) - call.point(0)) : 0;
  const auto uneven = [&](int64_t left, int64_t right) { return right - left != launch.at_stride; };
  if (!call.at || std::adjacent_find(call.at->begin(), call.at->end(), uneven) == call.at->end()) return;
  const std::vector<int> points(call.at->begin(), call.at->end());
  void* table = queue.allocate(points.size() * sizeof(int));
  upload(queue, table, points.data(), points.size() * sizeof(int));
  launch.at = static_cast<const int*>(table);
}

void launch_generated(cudaKernel_t kernel, int64_t cubes, int64_t units, int64_t shared_bytes,
                      PathLaunch& launch, std::vector<Channel>& ports, const Queue& queue) {
  void* arguments[] = {&launch, ports.data()};
  check(cudaLaunchKernel(static_cast<const void*>(kernel), dim3(cubes), dim3(units), arguments, shared_bytes,
                         static_cast<cudaStream_t>(queue.stream)),
        "launching a path kernel");
}

}  // namespace

void run_paths(const PathCall& call, const Queue& queue) {
  const Program& program = *call.program;
  const Hardware& device = hardware(queue.device);
  const LoadedKernels kernels = kernels_for(call, queue.device);
  const int64_t plane = device.plane_dim();
  const PathGeometry& geometry = kernels.geometry;
  const ExactSums exact(call, geometry, plane);
  const SumPlan plan =
      plan_sums(call, geometry.row_sums, plane, kFewestGroups, geometry.member_bytes + exact.member_bytes());
  std::vector<Channel> ports = call.inputs;
  ports.insert(ports.end(), call.outputs.begin(), call.outputs.end());

  PathLaunch launch{};
  launch.key = call.key;
  launch.paths = call.paths;
  launch.first_path = call.first_path;
  launch.replicates = call.path_stride();
  launch.steps = static_cast<int>(call.steps);
  launch.steps_taken = static_cast<int>(call.steps_taken());
  launch.row_length = plan.row_length;
  launch.tiles_per_group = plan.tiles_per_group;
  launch.step_tape_end = tape_values(round_up(call.steps_taken() + 1, 4), program.step_saves, plane);
  launch.observe_tape_end = launch.step_tape_end + tape_values(call.columns(), program.observe_saves, plane);
  launch.team_values = launch.observe_tape_end + round_up(geometry.team_values, plane);
  describe_points(call, queue, launch);

  // Each team in flight has a tape, so the budget caps how many there are.
  const int64_t sum_bytes = (plan.partial_count() + plan.wave_series * plan.row_length) * sizeof(double);
  const int64_t tape_bytes = launch.team_values * call.real_bytes();
  const int64_t teams_in_flight =
      tape_bytes ? std::clamp<int64_t>(call.tape_budget() / tape_bytes, 1, kernels.resident_teams)
                 : kernels.resident_teams * kOversubscription;
  const int64_t teams = device.plane_count_per_cube(
      std::min({geometry.max_teams, plan.wave_groups, teams_in_flight}) * plane, plane);
  const auto cubes_for = [&](int64_t series, int64_t groups) {
    const int64_t items = series * ceil_div(groups, teams);
    return ceil_div(items, ceil_div(items, teams_in_flight / teams));
  };
  if (sum_bytes) {
    launch.partials = static_cast<double*>(queue.allocate(sum_bytes));
    launch.totals = launch.partials + plan.partial_count();
  }
  const int64_t most_cubes = cubes_for(plan.wave_series, plan.wave_groups);
  if (tape_bytes) launch.tape = queue.allocate(most_cubes * teams * tape_bytes);
  if (geometry.member_bytes)
    launch.member_memory = static_cast<char*>(queue.allocate(plan.wave_series * geometry.member_bytes));
  exact.allocate(plan.wave_series, queue, launch);
  const auto launch_for_series = [&](cudaKernel_t kernel) {
    const int64_t cubes =
        std::min<int64_t>(launch.series, device.cubes_to_fill(geometry.setup_units).value_or(1));
    launch_generated(kernel, cubes, geometry.setup_units, 0, launch, ports, queue);
  };

  for (launch.first_series = 0; launch.first_series < call.series();
       launch.first_series += plan.wave_series) {
    launch.series = std::min<int64_t>(plan.wave_series, call.series() - launch.first_series);
    exact.clear(launch, queue);
    if (geometry.member_bytes) launch_for_series(kernels.setup);
    for (launch.first_group = 0; launch.first_group < plan.groups; launch.first_group += plan.wave_groups) {
      launch.groups = std::min<int64_t>(plan.wave_groups, plan.groups - launch.first_group);
      launch_generated(kernels.paths, std::min(most_cubes, cubes_for(launch.series, launch.groups)),
                       teams * geometry.team_planes * plane, geometry.shared_bytes, launch, ports, queue);
      add_rows(launch, queue);
    }
    exact.round(launch, queue);
    if (program.finishes()) launch_for_series(kernels.finish);
  }
}

}  // namespace tensor0::cuda
