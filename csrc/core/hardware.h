// What a device offers, and the launch geometry that follows. A plane is a warp, a cube a block and a unit
// a thread; on a CPU a plane is one unit and a worker is a core.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace tensor0 {

// The device cannot answer the question that was put to it. The kind travels as a tag, as in core/error.h;
// torch_tensor0/ops/_errors.py lists the kinds.
struct Refusal : std::runtime_error {
  Refusal(const std::string& kind, const std::string& message)
      : std::runtime_error("[tensor0:refusal:" + kind + "] " + message) {}
};

struct HardwareProperties {
  std::string name = "unnamed";
  std::string backend = "cuda";
  int64_t plane_size_min = 0, plane_size_max = 0;  // Both 0 when the width is unknown.
  bool plane_ops = false;
  int64_t max_units_per_cube = 256;
  std::optional<int64_t> max_cube_dim_x, max_cube_dim_y;
  std::optional<int64_t> workers, units_per_worker;
  int64_t max_shared_memory = 0, reserved_shared_memory = 0;
  int64_t load_bytes = 16;
  std::optional<int64_t> max_vector_values;
  int64_t transaction_bytes = 32;
  bool shared_f32_atomic_add = false, bulk_tensor_copy = false, unit_async_copy = false, barrier_ops = false;
  bool accumulator_as_a = false;

  bool operator==(const HardwareProperties&) const = default;
};

class Hardware {
 public:
  explicit Hardware(HardwareProperties properties);

  const HardwareProperties& properties() const { return p_; }
  bool is_cpu() const { return p_.backend == "cpu"; }

  int64_t plane_dim() const;
  int64_t plane_size() const;
  int64_t dispatch_plane_size() const;
  int64_t full_cube_planes() const;
  int64_t cube_dim_1d(int64_t units) const;
  int64_t strip_budget(int64_t plane_size) const;
  int64_t plane_count_per_cube(int64_t working_units, int64_t plane_dim) const;
  std::optional<int64_t> workers() const { return p_.workers; }
  std::optional<int64_t> units_to_fill() const;
  std::optional<int64_t> cubes_to_fill(int64_t units_per_cube) const;
  int64_t shared_memory_budget() const;
  int64_t load_values(int64_t item_bytes) const;
  int64_t vector_ceiling(int64_t item_bytes) const;
  int64_t transaction_bytes() const { return p_.transaction_bytes; }
  int64_t staggered_pitch(int64_t run, int64_t item_bytes) const;
  bool shared_f32_atomic_add() const { return p_.shared_f32_atomic_add; }
  bool bulk_tensor_copy() const { return p_.bulk_tensor_copy && p_.barrier_ops; }
  bool unit_async_copy() const { return p_.unit_async_copy && p_.barrier_ops; }
  bool barrier_ops() const { return p_.barrier_ops; }
  bool accumulator_as_a() const { return p_.accumulator_as_a; }

 private:
  HardwareProperties p_;
};

}  // namespace tensor0
