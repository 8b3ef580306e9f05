#include "core/hardware.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0 {
namespace {

// Far above any device, and small enough that a product of two fits.
constexpr int64_t kMaxProperty = int64_t{1} << 31;
constexpr int64_t kMaxWork = int64_t{1} << 62;
constexpr int64_t kMaxPlanesPerCube = 8;
// The most that a multiprocessor of any CUDA card holds. Too much work only queues; too little leaves it
// idle.
constexpr int64_t kDefaultUnitsPerWorker = 2048;

void check_range(const char* name, std::optional<int64_t> value, int64_t low, int64_t high = kMaxProperty) {
  if (value && (*value < low || *value > high)) {
    reject("Hardware: ", name, " must be between ", low, " and ", high, ", got ", *value, ".");
  }
}

}  // namespace

Hardware::Hardware(HardwareProperties properties) : p_(std::move(properties)) {
  check_range("plane_size_min", p_.plane_size_min, 0);
  check_range("plane_size_max", p_.plane_size_max, p_.plane_size_min);
  check_range("max_units_per_cube", p_.max_units_per_cube, 1);
  check_range("max_cube_dim_x", p_.max_cube_dim_x, 1);
  check_range("max_cube_dim_y", p_.max_cube_dim_y, 1);
  check_range("workers", p_.workers, 1);
  check_range("units_per_worker", p_.units_per_worker, 1);
  check_range("max_shared_memory", p_.max_shared_memory, 0);
  check_range("reserved_shared_memory", p_.reserved_shared_memory, 0);
  check_range("load_bytes", p_.load_bytes, 1);
  check_range("max_vector_values", p_.max_vector_values, 1);
  check_range("transaction_bytes", p_.transaction_bytes, 1);
}

int64_t Hardware::plane_dim() const {
  if (!p_.plane_ops) {
    throw Refusal("no_plane_ops",
                  concat(p_.name, " has no plane operations. Use dispatch_plane_size() to size a launch."));
  }
  if (p_.plane_size_max == 0)
    throw Refusal("unknown_plane_size", concat(p_.name, " does not report the width of its planes."));
  if (p_.plane_size_min != p_.plane_size_max) {
    throw Refusal("plane_size_range",
                  concat(p_.name, " reports planes of ", p_.plane_size_min, " to ", p_.plane_size_max,
                         " units, not one width. Use dispatch_plane_size() to size a launch."));
  }
  return p_.plane_size_max;
}

int64_t Hardware::plane_size() const {
  return p_.plane_size_min == 1 && p_.plane_size_max == 1 ? 1 : plane_dim();
}

int64_t Hardware::dispatch_plane_size() const { return std::max<int64_t>(p_.plane_size_max, 1); }

int64_t Hardware::full_cube_planes() const {
  return is_cpu() ? p_.workers.value_or(1)
                  : std::max<int64_t>(p_.max_units_per_cube / dispatch_plane_size(), 1);
}

int64_t Hardware::cube_dim_1d(int64_t units) const {
  check_range("units", units, 0, kMaxWork);
  return std::clamp<int64_t>(units, 1,
                             std::min(p_.max_units_per_cube, p_.max_cube_dim_x.value_or(kMaxProperty)));
}

int64_t Hardware::strip_budget(int64_t plane_size) const {
  check_range("plane_size", plane_size, 1);
  return std::clamp<int64_t>(p_.max_units_per_cube / plane_size, 1, p_.max_cube_dim_y.value_or(kMaxProperty));
}

int64_t Hardware::plane_count_per_cube(int64_t working_units, int64_t plane_dim) const {
  check_range("working_units", working_units, 0, kMaxWork);
  check_range("plane_dim", plane_dim, 1);
  const int64_t limit = is_cpu() ? full_cube_planes() : std::min(kMaxPlanesPerCube, strip_budget(plane_dim));
  const int64_t planes = std::clamp<int64_t>(working_units / plane_dim, 1, limit);
  return is_cpu() ? planes : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(planes)));
}

std::optional<int64_t> Hardware::units_to_fill() const {
  if (is_cpu()) return p_.workers;
  if (!p_.workers) return std::nullopt;
  return *p_.workers * p_.units_per_worker.value_or(kDefaultUnitsPerWorker);
}

std::optional<int64_t> Hardware::cubes_to_fill(int64_t units_per_cube) const {
  check_range("units_per_cube", units_per_cube, 1);
  const auto units = units_to_fill();
  return units ? std::optional(ceil_div(*units, units_per_cube)) : std::nullopt;
}

int64_t Hardware::shared_memory_budget() const {
  return std::max<int64_t>(p_.max_shared_memory - p_.reserved_shared_memory, 0);
}

int64_t Hardware::load_values(int64_t item_bytes) const {
  check_range("the item size", item_bytes, 1);
  return std::max<int64_t>(p_.load_bytes / item_bytes, 1);
}

int64_t Hardware::vector_ceiling(int64_t item_bytes) const {
  return std::min(load_values(item_bytes), p_.max_vector_values.value_or(kMaxProperty));
}

int64_t Hardware::staggered_pitch(int64_t run, int64_t item_bytes) const {
  check_range("run", run, 0, kMaxWork);
  check_range("the item size", item_bytes, 1);
  const int64_t per_transaction = std::max<int64_t>(p_.transaction_bytes / item_bytes, 1);
  return (ceil_div(run, per_transaction) | 1) * per_transaction;
}

}  // namespace tensor0
