#include "cuda/fourier_plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"
#include "embedded_sources.h"

namespace tensor0::cuda {
namespace {

// A larger cube would leave a unit too few registers.
constexpr int64_t kMostUnits = 512, kFewestUnits = 128;
// With this many teams side by side, a pass reads and writes whole transactions.
constexpr int kPassColumns = 8;
constexpr int kLongestPassLog = 9;

}  // namespace

std::string FourierKernel::source_text(const Hardware& hardware) const {
  // A whole convolution holds two transforms in registers, so half as many units fit.
  const bool holds_two = (!is_pass && source == FourierSource::rows) || source == FourierSource::product;
  const int64_t resident_units = holds_two || double_precision ? kMostUnits : 2 * kMostUnits;
  const std::string geometry =
      concat(std::boolalpha, "namespace tensor0 {\nusing Real = ", double_precision ? "double" : "float",
             ";\nconstexpr int kPlaneSize = ", hardware.plane_dim(), ", kLogLength = ", log_length,
             ", kLogDepth = ", log_depth(), ", kColumns = ", columns,
             ", kCubesPerWorker = ", std::min<int64_t>(resident_units / units(), 16),
             ";\nconstexpr bool kIsPass = ", is_pass, ", kKeepsRoots = ", keeps_roots(),
             ";\nconstexpr auto kSource = FourierSource(", static_cast<int>(source),
             ");\nconstexpr auto kSink = FourierSink(", static_cast<int>(sink), ");\n}\n");
  using namespace embedded;
  return concat(philox_h, draws_h, gamma_slope_h, channel_h, fourier_h, fourier_launch_h, math_cuh, geometry,
                fourier_cuh);
}

std::vector<FourierKernel> plan_fourier(int log_length, bool double_precision, FourierSource source,
                                        FourierSink sink, const Hardware& hardware) {
  const auto fits = [&](const FourierKernel& kernel) {
    return kernel.units() <= hardware.cube_dim_1d(kMostUnits) &&
           kernel.shared_bytes() <= hardware.shared_memory_budget();
  };
  FourierKernel whole = {double_precision, false, log_length, 1, source, sink};
  whole.columns = static_cast<int>(ceil_div(hardware.cube_dim_1d(kFewestUnits), whole.units()));
  if (fits(whole)) return {whole};

  FourierKernel pass = {double_precision,    true, kLongestPassLog, kPassColumns, FourierSource::scratch,
                        FourierSink::scratch};
  while (pass.log_length > pass.log_depth() && !fits(pass)) --pass.log_length;
  const int count = std::max<int>(ceil_div(log_length, pass.log_length), 2);
  if (!fits(pass) || log_length / count < pass.log_depth()) {
    throw Refusal("shared_memory", concat(hardware.properties().name,
                                          " has too little shared memory for a Fourier transform of 2^",
                                          log_length, " points."));
  }
  std::vector passes(count, pass);
  for (int index = 0; index < count; ++index) passes[index].log_length = (log_length + index) / count;
  passes.front().source = source, passes.back().sink = sink;
  return passes;
}

}  // namespace tensor0::cuda
