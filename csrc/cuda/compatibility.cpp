#include "cuda/compatibility.h"

#include <algorithm>

#include "core/error.h"

namespace tensor0::cuda {
namespace {

constexpr int kOldestCard = 75;
// Earlier drivers allow a kernel only 4 KiB of arguments.
constexpr int kOldestDriver = 12010;
// Machine code runs on later cards of its major version, except that of these systems on a chip.
constexpr int kEmbeddedArchitectures[] = {72, 87, 88, 101, 110};

std::string capability_text(int architecture) { return concat(architecture / 10, ".", architecture % 10); }

}  // namespace

std::string Target::name() const { return concat(is_ptx ? "compute_" : "sm_", architecture); }

std::optional<Target> nearest_target(int card, const std::vector<int>& known) {
  int nearest = 0;
  for (const int architecture : known) {
    const bool is_embedded = std::ranges::count(kEmbeddedArchitectures, architecture) > 0;
    if (architecture == card || (architecture < card && !is_embedded))
      nearest = std::max(nearest, architecture);
  }
  if (nearest == 0) return std::nullopt;
  return Target{nearest, nearest / 10 != card / 10};
}

std::string release_text(int release) { return concat(release / 1000, ".", release % 1000 / 10); }

// A runtime works with every driver of its own major release, and with later ones.
std::optional<std::string> driver_problem(int driver, int runtime) {
  if (driver == 0) return "no NVIDIA driver was found. Install one, or use device='cpu'.";
  const int needed = std::max(runtime / 1000 * 1000, kOldestDriver);
  if (driver >= needed) return std::nullopt;
  const char* const driver_series = needed == kOldestDriver ? " (530 or later)"
                                    : needed == 13000       ? " (580 or later)"
                                                            : "";
  const char* const other_way =
      driver >= kOldestDriver
          ? ", or install a torch-tensor0 wheel, or build it with nvcc 12.8 or 12.9 (set CUDA_HOME)"
          : "";
  return concat("the NVIDIA driver supports CUDA ", release_text(driver),
                ", but this torch-tensor0 was built with CUDA ", release_text(runtime),
                " and needs a driver for CUDA ", release_text(needed), driver_series, ". Update the driver",
                other_way, ".");
}

std::string unserved_card(const std::string& name, int card, const std::vector<int>& built,
                          const std::string& reason) {
  std::string text = concat(name, " has compute capability ", capability_text(card), ", and ");
  if (card < kOldestCard) {
    return concat(text, "torch-tensor0 needs ", capability_text(kOldestCard),
                  " or later. Use a newer card, or device='cpu'.");
  }
  text += "this torch-tensor0 was built for";
  for (const int architecture : built) text += concat(" ", capability_text(architecture));
  return concat(text, " (", reason,
                "). Build it from source with TORCH_CUDA_ARCH_LIST=", capability_text(card),
                ", and an nvcc that knows this card.");
}

}  // namespace tensor0::cuda
