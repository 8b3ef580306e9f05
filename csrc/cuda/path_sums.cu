#include "cuda/path_sums.h"

#include <cuda_runtime.h>

#include <algorithm>

#include "core/error.h"
#include "core/integer.h"

namespace tensor0::cuda {
namespace {

constexpr int kLeavesAtOnce = 512, kFewLeaves = 2, kTotalsAtOnce = 64;
constexpr int kRoundedAtOnce = 32, kWordsAtOnce = 13;
// The copies of exact sums should stay in the second-level cache.
constexpr int64_t kExactCopiesBytes = 16 << 20, kMostExactCopies = 64;

// One cube for each total; see [Sums over paths] in path_call.h.
__global__ void add_leaves(const PathLaunch launch) {
  __shared__ double leaves[kLeavesAtOnce];
  const int64_t leaf_count = (launch.groups + kGroupsPerLeaf - 1) / kGroupsPerLeaf;
  for (int64_t place = blockIdx.x; place < launch.series * launch.row_length; place += gridDim.x) {
    const double* partials = launch.partials + place / launch.row_length * launch.groups * launch.row_length +
                             place % launch.row_length;
    double total = threadIdx.x == 0 && launch.first_group ? launch.totals[place] : 0;
    for (int64_t first = 0; first < leaf_count; first += blockDim.x) {
      const int64_t begin = (first + threadIdx.x) * kGroupsPerLeaf;
      double leaf = 0;
#pragma unroll 16
      for (int64_t group = begin; group < begin + kGroupsPerLeaf; ++group) {
        leaf += group < launch.groups ? partials[group * launch.row_length] : 0;
      }
      leaves[threadIdx.x] = leaf;
      __syncthreads();
      for (int i = 0; threadIdx.x == 0 && i < blockDim.x && first + i < leaf_count; ++i) total += leaves[i];
      __syncthreads();
    }
    if (threadIdx.x == 0) launch.totals[place] = total;
  }
}

// The same sums in the same order, with one thread for each total.
__global__ void add_few_leaves(const PathLaunch launch) {
  for (int64_t place = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
       place < launch.series * launch.row_length; place += gridDim.x * int64_t{blockDim.x}) {
    const double* partials = launch.partials + place / launch.row_length * launch.groups * launch.row_length +
                             place % launch.row_length;
    double total = launch.first_group ? launch.totals[place] : 0;
    for (int64_t begin = 0; begin < launch.groups; begin += kGroupsPerLeaf) {
      const int count = static_cast<int>(std::min<int64_t>(+kGroupsPerLeaf, launch.groups - begin));
      double leaf = 0;
#pragma unroll 16
      for (int group = 0; group < count; ++group) leaf += partials[(begin + group) * launch.row_length];
      total += leaf;
    }
    launch.totals[place] = total;
  }
}

// A cube takes kRoundedAtOnce entries at a time, and shares out their words.
template <class T>
__global__ void round_exact_sums(const PathLaunch launch, int64_t entries) {
  using Format = ExactFormat<T>;
  __shared__ double parts[Format::kWords][kRoundedAtOnce];
  const int64_t totals = launch.series * entries, copy_words = Format::kWords * entries;
  for (int64_t first = blockIdx.x * int64_t{kRoundedAtOnce}; first < totals;
       first += gridDim.x * kRoundedAtOnce) {
    const int64_t place = std::min(first + threadIdx.x, totals - 1);
    const unsigned long long* const words =
        launch.exact_sums + place / entries * launch.exact_copies * copy_words + place % entries;
    for (int word = threadIdx.y; word < Format::kWords; word += blockDim.y) {
      long long limb = 0;
      double not_finite = 0;
#pragma unroll 8
      for (int64_t copy = 0; copy < launch.exact_copies; ++copy) {
        const unsigned long long bits = words[copy * copy_words + word * entries];
        limb += word < Format::kLimbs ? bits : 0;
        not_finite += __longlong_as_double(bits);
      }
      const int power = Format::kLowestPower + word * Format::kLimbBits;
      parts[word][threadIdx.x] = word < Format::kLimbs ? ldexp(static_cast<double>(limb), power) : not_finite;
    }
    __syncthreads();
    double total = 0;
    for (int word = 0; threadIdx.y == 0 && word < Format::kWords; ++word) total += parts[word][threadIdx.x];
    if (threadIdx.y == 0) launch.exact_totals[place] = total;
    __syncthreads();
  }
}

}  // namespace

void add_rows(const PathLaunch& launch, const Queue& queue) {
  if (launch.row_length == 0) return;
  const Hardware& device = hardware(queue.device);
  const int64_t leaves = ceil_div(launch.groups, kGroupsPerLeaf), totals = launch.series * launch.row_length;
  const bool are_few = leaves <= kFewLeaves;
  const int64_t units = device.cube_dim_1d(
      are_few ? kTotalsAtOnce : std::min<int64_t>(kLeavesAtOnce, round_up(leaves, device.plane_dim())));
  const int64_t cubes =
      std::min(are_few ? ceil_div(totals, units) : totals, device.cubes_to_fill(units).value_or(1));
  const auto kernel = are_few ? add_few_leaves : add_leaves;
  kernel<<<cubes, units, 0, static_cast<cudaStream_t>(queue.stream)>>>(launch);
  check(cudaGetLastError(), "summing gradients");
}

ExactSums::ExactSums(const PathCall& call, const PathGeometry& geometry, int64_t plane)
    : is_double_(call.double_precision), entries_(geometry.exact_entries) {
  if (entries_ == 0) return;
  const int64_t tiles = ceil_div(call.paths_of(0), plane);
  if (saturating_product(tiles, call.steps_taken() + 1, geometry.exact_terms) >
      ExactFormat<float>::kMostTerms) {
    reject("paths: the gradient of a table would add up more than 2^44 terms with m = ", call.paths,
           ". Take fewer paths in a call.");
  }
  copy_bytes_ = entries_ * (is_double_ ? ExactFormat<double>::kWords : ExactFormat<float>::kWords) * 8;
  copies_ = std::clamp<int64_t>(std::min(kExactCopiesBytes, call.sum_budget()) / copy_bytes_, 1,
                                std::min(kMostExactCopies, ceil_div(tiles, kGroupsPerLeaf)));
}

void ExactSums::allocate(int64_t members, const Queue& queue, PathLaunch& launch) const {
  if (entries_ == 0) return;
  launch.exact_copies = copies_;
  launch.exact_totals = static_cast<double*>(queue.allocate(members * member_bytes()));
  launch.exact_sums = reinterpret_cast<unsigned long long*>(launch.exact_totals + members * entries_);
}

void ExactSums::clear(const PathLaunch& launch, const Queue& queue) const {
  if (entries_ == 0) return;
  check(cudaMemsetAsync(launch.exact_sums, 0, launch.series * copies_ * copy_bytes_,
                        static_cast<cudaStream_t>(queue.stream)),
        "clearing gradients");
}

void ExactSums::round(const PathLaunch& launch, const Queue& queue) const {
  if (entries_ == 0) return;
  const dim3 units(kRoundedAtOnce, kWordsAtOnce);
  const int64_t cubes = std::min(ceil_div(launch.series * entries_, kRoundedAtOnce),
                                 hardware(queue.device).cubes_to_fill(units.x * units.y).value_or(1));
  const auto kernel = is_double_ ? round_exact_sums<double> : round_exact_sums<float>;
  kernel<<<cubes, units, 0, static_cast<cudaStream_t>(queue.stream)>>>(launch, entries_);
  check(cudaGetLastError(), "summing gradients");
}

}  // namespace tensor0::cuda
