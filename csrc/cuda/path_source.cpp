#include "cuda/path_source.h"

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"
#include "cuda/model_source.h"
#include "embedded_sources.h"

namespace tensor0::cuda {
namespace {

constexpr int64_t kPlaneSize = 32;  // The shuffles and tiles of walker.cuh assume it.
constexpr int64_t kPreferredPlanes = 4;
constexpr int64_t kStaticSharedBytes = 48 << 10;
constexpr int64_t kSharedSetupBytes = 8 << 10;
// A short setup is repeated by each cube, which saves a launch. A long one would hold up all its threads.
constexpr int64_t kMostRepeatedScalars = 128;
// Setup takes a thread for each entry of its widest array. Only a very wide one repays having few registers.
constexpr int64_t kMostSetupUnits = 256, kVeryWideArray = 1 << 13, kVeryWideSetupUnits = 1024;
// The banks of shared memory span this much, and a row of a window should too.
constexpr int64_t kBankBytes = 128;
// Each entry in the exchange is padded by a packet, so that packets of neighbouring entries hit other banks.
constexpr int64_t kPacketBytes = 16;

struct TileGeometry {
  int64_t window, skew, pitch, planes;

  int64_t values(int64_t tiles) const { return planes * tiles * (window + skew) * pitch; }
};

struct TileChooser {
  int64_t tiles, real_bytes;
  const Hardware& hardware;

  int64_t widest() const { return kBankBytes / real_bytes; }
  int64_t narrowest() const { return std::max<int64_t>(hardware.transaction_bytes() / real_bytes, 4); }

  TileGeometry with(int64_t window, bool is_skewed, int64_t planes) const {
    const int64_t pitch = kPlaneSize + widest() / window;  // Reading across paths then hits every bank once.
    return {window, is_skewed ? std::min(window, 2 * narrowest()) : 0, pitch, planes};
  }

  TileGeometry for_lone_planes(bool is_skewed, int64_t room) const {
    const int64_t most_planes = hardware.plane_count_per_cube(kPreferredPlanes * kPlaneSize, kPlaneSize);
    for (int64_t planes = most_planes; planes >= 1; planes /= 2) {
      for (int64_t window = widest(); window >= narrowest(); window /= 2) {
        const TileGeometry geometry = with(window, is_skewed, planes);
        if (geometry.values(tiles) * real_bytes <= room) return geometry;
        if (planes == most_planes && planes > 1)
          break;  // Halving the cube costs less than halving the window.
      }
    }
    return {0, 0, kPlaneSize, most_planes};
  }

  // Only the narrowest window may take so much room that a worker holds fewer than three crews.
  TileGeometry for_crew(int64_t planes, int64_t room) const {
    for (int64_t window = widest(); window >= narrowest(); window /= 2) {
      const TileGeometry geometry = with(window, false, planes);
      if (geometry.values(tiles) * real_bytes <= (window / 2 < narrowest() ? room : room / 3))
        return geometry;
    }
    return {0, 0, kPlaneSize, planes};
  }
};

}  // namespace

PathSource render_paths(const Program& program, bool double_precision, Rows rows, const Hardware& hardware) {
  if (hardware.plane_dim() != kPlaneSize) {
    throw Refusal("wrong_plane_size",
                  concat(hardware.properties().name, " has planes of ", hardware.plane_dim(),
                         " units, but path kernels need ", kPlaneSize, "."));
  }
  const CrewPlan crew(program);
  const SumLayout sums(program, crew.planes());
  const ModelSource model = render_model(program, crew, sums);
  const SetupSource setup = render_setup(program, model.invariants, sums);
  const int64_t real_bytes = double_precision ? 8 : 4;

  const int64_t scalars = std::ssize(model.invariants.scalars()), scalar_bytes = (scalars + 1) * real_bytes;
  const bool shares_scalars = scalar_bytes <= kSharedSetupBytes;
  const int64_t scratch_bytes = round_up(setup.scratch_values * 8, 16);
  const int64_t array_bytes = scratch_bytes + model.invariants.table_values() * real_bytes;
  const int64_t widest = std::ranges::max(program.instructions, {}, &Instruction::size).size;
  const int64_t setup_units = hardware.cube_dim_1d(
      widest >= kVeryWideArray ? kVeryWideSetupUnits
                               : std::min(round_up(widest, kPlaneSize), kMostSetupUnits));
  const bool sets_up_ahead = array_bytes || scalars > kMostRepeatedScalars;
  const int64_t member_bytes = sets_up_ahead ? round_up(array_bytes + scalar_bytes, 16) : 0;

  // The kernel's own declarations may be padded.
  const int64_t bulk_values = sums.in_bulk.empty() ? 0 : kPlaneSize * (kPlaneSize + 1);
  const int64_t bulk_bytes =
      (bulk_values * (crew.has_crew() ? crew.planes() : kPreferredPlanes) + 1) * real_bytes;
  const int64_t own_bytes =
      (shares_scalars ? scalar_bytes : real_bytes) + bulk_bytes + (crew.has_crew() ? 64 : 0);
  const int64_t room = hardware.shared_memory_budget() - own_bytes;
  const int64_t exchange_pitch = kPlaneSize + kPacketBytes / real_bytes;
  const int64_t exchange_values = crew.exchange_entries() * exchange_pitch;
  const int64_t shared_exchange = exchange_values * real_bytes <= room ? exchange_values : 0;
  const int64_t spare = room - shared_exchange * real_bytes;
  const int64_t pending_values = model.pending_values * real_bytes <= spare / 2 ? model.pending_values : 0;
  const TileChooser chooser{model.tiles, real_bytes, hardware};
  const TileGeometry tiles =
      crew.has_crew()
          ? chooser.for_crew(crew.planes(), rows == Rows::direct ? -1 : spare - pending_values * real_bytes)
          : chooser.for_lone_planes(rows == Rows::skewed && !program.finishes(),
                                    std::min(room, kStaticSharedBytes - own_bytes));
  const int64_t held_values = model.held_values * crew.planes() * kPlaneSize;

  const std::string constants =
      concat(std::boolalpha, "using Real = ", double_precision ? "double" : "float",
             ";\nconstexpr int kPlaneSize = ", kPlaneSize, ", kMaxPlanes = ", tiles.planes,
             ", kPorts = ", program.inputs.size() + program.outputs.size(), ", kTiles = ", model.tiles,
             ", kWindow = ", tiles.window, ", kSkew = ", tiles.skew, ", kTilePitch = ", tiles.pitch,
             ";\nconstexpr int kCrewPlanes = ", crew.planes(), ", kExchangePitch = ", exchange_pitch,
             ", kPendingValues = ", pending_values, ", kSharedExchange = ", shared_exchange,
             ", kBulkValues = ", bulk_values, ", kInvariants = ", scalars, ", kSetupUnits = ", setup_units,
             ";\nconstexpr bool kHasCrew = ", crew.has_crew(), ", kAccumulates = ", sums.row.accumulates,
             ", kSharesInvariants = ", shares_scalars, ";\nconstexpr long long kHeldValues = ", held_values,
             ", kExactEntries = ", sums.exact_entries, ", kScratchBytes = ", scratch_bytes,
             ", kArrayBytes = ", array_bytes, ", kMemberBytes = ", member_bytes, ";\n");
  using namespace embedded;
  return {
      concat(philox_h, draws_h, gamma_slope_h, channel_h, array_shapes_h, path_launch_h, math_cuh, constants,
             walker_cuh, arrays_cuh, setup.text, model.text, sweeps_cuh),
      {.team_planes = crew.planes(),
       .max_teams = crew.has_crew() ? 1 : tiles.planes,
       .shared_bytes =
           crew.has_crew() ? (shared_exchange + pending_values + tiles.values(model.tiles)) * real_bytes : 0,
       .team_values = held_values + exchange_values - shared_exchange,
       .member_bytes = member_bytes,
       .setup_units = setup_units,
       .row_sums = sums.row,
       .exact_entries = sums.exact_entries,
       .exact_terms = sums.exact_terms}};
}

}  // namespace tensor0::cuda
