// Which drivers and cards a build can serve, and what NVRTC should compile for. None of it needs a GPU.
//
// An architecture is written 86 for compute capability 8.6, and a CUDA release 12080 for 12.8.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensor0::cuda {

struct Target {
  int architecture;
  bool is_ptx;  // The driver finishes compiling PTX, for any card of this architecture or a later one.

  // "sm_86" or "compute_86".
  std::string name() const;
};

// The best of the `known` architectures for `card`: the nearest machine code that it runs, or else the
// nearest PTX. Nothing if the card is older than all of them.
std::optional<Target> nearest_target(int card, const std::vector<int>& known);

// Such as "12.8".
std::string release_text(int release);

// Why a driver for the release `driver` cannot run a build with that `runtime`, and the way out. Nothing if
// it can. A `driver` of 0 means that there is none.
std::optional<std::string> driver_problem(int driver, int runtime);

// The same for a card for which the driver, giving `reason`, found no code among the `built` architectures.
std::string unserved_card(const std::string& name, int card, const std::vector<int>& built,
                          const std::string& reason);

}  // namespace tensor0::cuda
