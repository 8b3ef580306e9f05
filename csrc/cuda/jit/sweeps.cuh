// The kernels that take a generated Model through the grid. Steps go in blocks of four, as draws do.
// Most blocks store all of their points or none; for a short model those run unrolled, without a branch.
namespace tensor0 {

TENSOR0_FORMULA void sweep_forward(Model& model, const Walker& walker) {
  const int columns = walker.launch.columns, steps = walker.launch.steps_taken;
  int column = 0, next_point = walker.point(0);
  const bool is_dense = !walker.launch.at && walker.launch.at_stride == 1;
  for (int block = 0;; block += 4) {
    if (block % kWindowOrOne == 0) model.step_stage_in(walker, block, steps);
    model.step_fetch(walker, block);
    if (Model::kUnrollsSteps && next_point >= block + 4) {
#pragma unroll
      for (int phase = 0; phase < 4; ++phase) model.step(walker, block + phase, block + phase, phase);
      continue;
    }
    if (Model::kUnrollsPoints && is_dense && next_point == block && column + 4 < columns &&
        (!kTiles || column == block)) {
#pragma unroll
      for (int phase = 0; phase < 4; ++phase) {
        model.observe(walker, block + phase, column + phase, phase);
        model.step(walker, block + phase, block + phase, phase);
      }
      column += 4;
      next_point += 4;
      if ((column & (kWindowOrOne - 1)) == 0) model.observe_stage_out(walker, column - 1, columns);
      continue;
    }
#pragma unroll 1
    for (int phase = 0; phase < 4; ++phase) {
      const int index = block + phase;
      if (index == next_point) {
        model.observe(walker, index, column, 0);
        ++column;
        if ((column & (kWindowOrOne - 1)) == 0 || column == columns) {
          model.observe_stage_out(walker, column - 1, columns);
          if (column == columns) return;
        }
        next_point = walker.point(column);
      }
      model.step(walker, index, index, phase);
    }
  }
}

TENSOR0_FORMULA void sweep_backward(Model& model, const Walker& walker) {
  const int columns = walker.launch.columns, steps = walker.launch.steps_taken;
  int column = columns - 1, next_point = steps;
  for (int block = steps & ~3; block >= 0; block -= 4) {
    if ((block + 4) % kWindowOrOne == 0 || block + 4 > steps) model.step_back_stage_in(walker, block, steps);
    model.step_back_fetch(walker, block);
    if (Model::kUnrollsSteps && next_point < block) {
#pragma unroll
      for (int phase = 3; phase >= 0; --phase) model.step_back(walker, block + phase, block + phase, phase);
    } else {
#pragma unroll 1
      for (int phase = 3; phase >= 0; --phase) {
        const int index = block + phase;
        if (index < steps) model.step_back(walker, index, index, phase);
        if (index != next_point) continue;
        if ((column + 1) % kWindowOrOne == 0 || column + 1 == columns)
          model.observe_back_stage_in(walker, column, columns);
        model.observe_back(walker, index, column, 0);
        next_point = --column >= 0 ? walker.point(column) : -1;
      }
    }
    if (block % kWindowOrOne == 0) model.step_back_stage_out(walker, block, steps);
  }
}

// Shows the compiler that a plane shares `value`, so that counters and keys can use its uniform registers.
TENSOR0_FORMULA unsigned uniform(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(0xFFFFFFFF, value);
#else
  return __shfl_sync(0xFFFFFFFF, value, 0);
#endif
}

// What tensor0_paths_setup leaves for one series.
struct MemberMemory {
  char* start;

  TENSOR0_FORMULA MemberMemory(const PathLaunch& launch, long long series)
      : start(launch.member_memory + series * kMemberBytes) {}
  TENSOR0_FORMULA double* scratch() const { return reinterpret_cast<double*>(start); }
  TENSOR0_FORMULA Real* tables() const { return reinterpret_cast<Real*>(start + kScratchBytes); }
  TENSOR0_FORMULA Real* invariants() const { return reinterpret_cast<Real*>(start + kArrayBytes); }
};

TENSOR0_FORMULA void share_invariants(const PathLaunch& launch, const Ports& ports, long long series,
                                      Real* shared) {
  __syncthreads();
  if constexpr (kMemberBytes > 0) {
    const Real* const invariants = MemberMemory(launch, series).invariants();
    for (int i = threadIdx.x; i < kInvariants; i += blockDim.x) shared[i] = invariants[i];
  } else if (threadIdx.x == 0) {
    // Setup is in float64, which many devices run slowly, so one thread does it for the cube.
    set_up(launch, ports, launch.member_of(series), nullptr, nullptr, shared);
  }
  __syncthreads();
}

TENSOR0_FORMULA void wait_for_team() { kHasCrew ? __syncthreads() : __syncwarp(); }

// In a crew, one plane saves a scalar on the tape and all of them read it.
TENSOR0_FORMULA void walk_tile(Model& model, const Walker& walker) {
  if (kHasCrew) __syncthreads();
  model.start_fetch(walker, 0);
  model.start(walker, 0, 0, 0);
  sweep_forward(model, walker);
  model.end(walker, walker.launch.steps_taken, walker.launch.columns - 1, 0);
  if constexpr (Model::kWalksBack) {
    if (kHasCrew) __syncthreads();
    sweep_backward(model, walker);
    model.start_back_fetch(walker, 0);
    model.start_back(walker, 0, 0, 0);
  }
}

// A team takes a group of tiles. It is one plane, or else a crew, which is the whole cube.
extern "C" __global__ void __launch_bounds__(kMaxPlanes* kPlaneSize)
    tensor0_paths(const __grid_constant__ PathLaunch launch, const __grid_constant__ Ports ports) {
  __shared__ Real lone_tiles[kWindow && kTiles && !kHasCrew ? kMaxPlanes * kTiles * kTileValues : 1];
  __shared__ Real shared_invariants[kSharesInvariants ? kInvariants + 1 : 1];
  __shared__ Real bulk[kBulkValues ? kMaxPlanes * kBulkValues : 1];
  extern __shared__ Packet crew_packets[];
  Real* const crew_memory = reinterpret_cast<Real*>(crew_packets);
  Real* const pending = crew_memory + kSharedExchange;
  for (int i = threadIdx.x; i < kPendingValues; i += blockDim.x) pending[i] = 0;
  const int lane = threadIdx.x % kPlaneSize, plane = uniform(threadIdx.x / kPlaneSize);
  const int teams = kHasCrew ? 1 : blockDim.x / kPlaneSize, team = kHasCrew ? 0 : plane;
  const long long cubes_per_series = (launch.groups + teams - 1) / teams;
  long long prepared = -1;
  for (long long item = blockIdx.x; item < launch.series * cubes_per_series; item += gridDim.x) {
    const long long series = item / cubes_per_series;
    const Member member = launch.member_of(series);
    const long long paths = (launch.paths - member.replicate + launch.replicates - 1) / launch.replicates;
    const long long group = (item - series * cubes_per_series) * teams + team;
    if (kSharesInvariants && series != prepared) share_invariants(launch, ports, series, shared_invariants);
    prepared = series;
    if (group >= launch.groups) continue;

    Model model;
    const MemberMemory from_setup(launch, series);
    model.bind(kSharesInvariants ? shared_invariants : from_setup.invariants());
    double* const partials = launch.partials + (series * launch.groups + group) * launch.row_length;
    if constexpr (kAccumulates) {
      for (long long i = kHasCrew ? threadIdx.x : lane; i < launch.row_length; i += kCrewPlanes * kPlaneSize)
        partials[i] = 0;
      wait_for_team();
    }
    const long long exact_copy =
        kExactEntries ? series * launch.exact_copies + group % launch.exact_copies : 0;
    unsigned long long* const exact_sums =
        launch.exact_sums + exact_copy * ExactFormat<Real>::kWords * kExactEntries;
    Real* const tiles = kHasCrew ? pending + kPendingValues : lone_tiles;
    Real* const tape = static_cast<Real*>(launch.tape) +
                       (static_cast<long long>(blockIdx.x) * teams + team) * launch.team_values;
    Real* const exchange = kSharedExchange ? crew_memory : tape + launch.observe_tape_end + kHeldValues;
    const auto* key = static_cast<const unsigned long long*>(launch.key.data) + launch.key.start_of(member);
    const PhiloxKey drawn = draw_key(key[0], key[launch.key.row]);
    const long long tile_count = kAccumulates ? launch.tiles_per_group : 1;
    for (long long tile = 0; tile < tile_count; ++tile) {
      const long long first_row = ((launch.first_group + group) * tile_count + tile) * kPlaneSize;
      if (kAccumulates && first_row >= paths) break;
      const unsigned long long path =
          launch.first_path + member.replicate + (first_row + lane) * launch.replicates;
      const Walker walker{launch,
                          ports,
                          {static_cast<unsigned>(path),
                           static_cast<unsigned>(path >> 32),
                           {uniform(drawn.low), uniform(drawn.high)}},
                          member,
                          first_row,
                          lane,
                          static_cast<int>(min(paths - first_row, static_cast<long long>(kPlaneSize))),
                          kHasCrew ? plane : 0,
                          tiles + (kWindow ? plane * kTiles * kTileValues : 0),
                          tape + lane,
                          partials,
                          exact_sums,
                          from_setup.tables(),
                          exchange + lane,
                          pending,
                          bulk + plane * kBulkValues};
      walk_tile(model, walker);
    }
  }
}

// Setup runs ahead of the paths if it has arrays, or many scalars.
extern "C" __global__ void __launch_bounds__(kSetupUnits)
    tensor0_paths_setup(const __grid_constant__ PathLaunch launch, const __grid_constant__ Ports ports) {
  if constexpr (kMemberBytes > 0) {
    for (long long series = blockIdx.x; series < launch.series; series += gridDim.x) {
      const MemberMemory memory(launch, series);
      set_up(launch, ports, launch.member_of(series), memory.scratch(), memory.tables(), memory.invariants());
    }
  }
}

// One cube for each series turns its totals into results.
extern "C" __global__ void __launch_bounds__(kSetupUnits)
    tensor0_paths_finish(const __grid_constant__ PathLaunch launch, const __grid_constant__ Ports ports) {
  for (long long series = blockIdx.x; series < launch.series; series += gridDim.x) {
    finish(launch, ports, launch.member_of(series), MemberMemory(launch, series).scratch(),
           launch.totals + series * launch.row_length, launch.exact_totals + series * kExactEntries);
  }
}

}  // namespace tensor0
