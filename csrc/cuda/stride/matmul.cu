// All the small blocks of a block_matmul in one launch, in which a cube owns one square tile of one result.
// A small matrix times a very wide one is bound by memory, and has a kernel of its own.
#include <bit>

#include "cuda/stride/device_table.h"
#include "cuda/stride/primitives.h"
#include "cuda/stride/work.cuh"

namespace tensor0::cuda {
namespace {

using stride::Product;

// The units form a square of kTeam by kTeam, and each owns kOwned by kOwned entries.
constexpr int kTeam = 16, kOwned = 4, kSide = kTeam * kOwned, kUnits = kTeam * kTeam, kSlice = 16;
constexpr int kLoads = kSide * kSlice / kUnits;
// Past either, a launch of cuBLAS for this block alone costs less than it saves: it has tensor cores, and
// splits a long sum among cubes.
constexpr double kMostWork = 1 << 25;
constexpr int64_t kMostDepth = 1024;

// The most rows and depth of such a small matrix, and the fewest columns that keep a device busy with it.
constexpr int kThinSide = 32;
constexpr int64_t kFewestThinColumns = 1 << 16;

struct alignas(16) DeviceProduct {
  int64_t left, right, out;
  int32_t rows, columns, depth;
};

template <class T>
struct Factors {
  const T *left, *right;
  T* out;
  int64_t members, left_stride, right_stride, out_stride;
  bool transposes_left, transposes_right;
};

template <class T>
__device__ __forceinline__ void add_product(T& total, T a, T b) {
  if constexpr (stride::kIsComplex<T>) {
    total = {fma(a.re, b.re, fma(-a.im, b.im, total.re)), fma(a.re, b.im, fma(a.im, b.re, total.im))};
  } else {
    total = fma(a, b, total);
  }
}

// One factor as a tile reads it: `length` lines of `depth` entries. Neighbouring units read neighbours.
template <class T>
struct Side {
  const T* data;
  int length, depth, first;
  bool runs_in_depth;

  __device__ __forceinline__ int line_of(int load) const {
    const int number = load * kUnits + threadIdx.x;
    return runs_in_depth ? number / kSlice : number % kSide;
  }
  __device__ __forceinline__ int level_of(int load) const {
    const int number = load * kUnits + threadIdx.x;
    return runs_in_depth ? number % kSlice : number / kSide;
  }
  __device__ __forceinline__ void fetch(T (&values)[kLoads], int start) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int line = first + line_of(load), level = start + level_of(load);
      const int index = runs_in_depth ? line * depth + level : level * length + line;
      values[load] = line < length && level < depth ? data[index] : T{};
    }
  }
  __device__ __forceinline__ void stage(const T (&values)[kLoads], T (&slice)[kSlice][kSide + 1]) const {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) slice[level_of(load)][line_of(load)] = values[load];
  }
};

template <class T>
__global__ void __launch_bounds__(kUnits) multiply_tiles(WorkList<DeviceProduct> list, Factors<T> factors) {
  __shared__ T left_slice[kSlice][kSide + 1], right_slice[kSlice][kSide + 1];
  const int row = threadIdx.x / kTeam, column = threadIdx.x % kTeam;
  for (int64_t item = blockIdx.x; item < list.items * factors.members; item += gridDim.x) {
    const int64_t member = item / list.items;
    int64_t tile = item - member * list.items;
    const DeviceProduct block = find_entry(list, tile);
    const int across = (block.columns + kSide - 1) / kSide;
    const Side<T> left = {factors.left + member * factors.left_stride + block.left, block.rows, block.depth,
                          static_cast<int>(tile) / across * kSide, !factors.transposes_left};
    const Side<T> right = {factors.right + member * factors.right_stride + block.right, block.columns,
                           block.depth, static_cast<int>(tile) % across * kSide, factors.transposes_right};
    T totals[kOwned][kOwned] = {}, next_left[kLoads], next_right[kLoads];
    left.fetch(next_left, 0), right.fetch(next_right, 0);
    for (int start = 0; start < block.depth; start += kSlice) {
      left.stage(next_left, left_slice), right.stage(next_right, right_slice);
      __syncthreads();
      left.fetch(next_left, start + kSlice), right.fetch(next_right, start + kSlice);
      const int levels = min(kSlice, block.depth - start);
#pragma unroll 4
      for (int level = 0; level < levels; ++level) {
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
#pragma unroll
          for (int j = 0; j < kOwned; ++j)
            add_product(totals[i][j], left_slice[level][row + i * kTeam],
                        right_slice[level][column + j * kTeam]);
        }
      }
      __syncthreads();
    }
    T* const out = factors.out + member * factors.out_stride + block.out;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const int y = left.first + row + i * kTeam, x = right.first + column + j * kTeam;
        if (y < block.rows && x < block.columns) out[y * block.columns + x] = totals[i][j];
      }
    }
  }
}

// A unit owns one column of the result. kRows is at least its length.
template <class T, int kRows>
__global__ void __launch_bounds__(kUnits) multiply_columns(Product block, Factors<T> factors) {
  __shared__ T small[kThinSide][kRows];
  const int rows = block.rows, depth = block.depth;
  for (int64_t member = 0; member < factors.members; ++member) {
    const T* const left = factors.left + member * factors.left_stride + block.left;
    __syncthreads();
    for (int entry = threadIdx.x; entry < depth * kRows; entry += kUnits) {
      const int level = entry / kRows, row = entry % kRows;
      small[level][row] =
          row < rows ? left[factors.transposes_left ? level * rows + row : row * depth + level] : T{};
    }
    __syncthreads();
    for (int64_t column = int64_t{kUnits} * blockIdx.x + threadIdx.x; column < block.columns;
         column += int64_t{kUnits} * gridDim.x) {
      const T* right = factors.right + member * factors.right_stride + block.right + column;
      T totals[kRows] = {};
      constexpr int kAhead = 8;
      for (int start = 0; start < depth; start += kAhead) {
        T values[kAhead];
#pragma unroll
        for (int k = 0; k < kAhead; ++k, right += block.columns) values[k] = start + k < depth ? *right : T{};
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
          if (start + k >= depth) break;
#pragma unroll
          for (int row = 0; row < kRows; ++row) add_product(totals[row], small[start + k][row], values[k]);
        }
      }
      T* out = factors.out + member * factors.out_stride + block.out + column;
#pragma unroll
      for (int row = 0; row < kRows; ++row, out += block.columns) {
        if (row < rows) *out = totals[row];
      }
    }
  }
}

struct MatmulPlan {
  WorkListBuilder<DeviceProduct> tiles;
  DeviceTable table;
  std::vector<Product> thin, others;

  // kMostWork also keeps every index within a block below 2^31.
  MatmulPlan(const stride::Products& products, double weight) {
    for (const Product& block : products.blocks) {
      const int64_t count = ceil_div(block.rows, kSide) * ceil_div(block.columns, kSide);
      if (std::max(block.rows, block.depth) <= kThinSide && block.columns >= kFewestThinColumns &&
          !products.transposes_right) {
        thin.push_back(block);
      } else if (block.depth > kMostDepth ||
                 weight * count * kSide * kSide * round_up(block.depth, kSlice) > kMostWork) {
        others.push_back(block);
      } else {
        tiles.add({block.left, block.right, block.out, static_cast<int32_t>(block.rows),
                   static_cast<int32_t>(block.columns), static_cast<int32_t>(block.depth)},
                  count);
      }
    }
    tiles.move_to(table);
  }
};

}  // namespace

std::span<const Product> block_matmul(const stride::ProductCall& call, const Queue& queue) {
  if (!call.products.covers_all)
    fill_with_zeros(queue, call.out.data, call.members * call.products.out_size * call.item_bytes());
  const auto weight =
      static_cast<int64_t>(std::bit_floor<uint64_t>(call.members)) * (call.is_complex ? 4 : 1);
  const MatmulPlan& plan =
      call.products.memo<MatmulPlan>({weight}, [&] { return MatmulPlan(call.products, weight); });
  const auto launch = [&]<class T>() {
    const Factors<T> factors = {reinterpret_cast<const T*>(call.left.data),
                                reinterpret_cast<const T*>(call.right.data),
                                reinterpret_cast<T*>(call.out.data),
                                call.members,
                                call.left.member_stride,
                                call.right.member_stride,
                                call.out.member_stride,
                                call.products.transposes_left,
                                call.products.transposes_right};
    for (const Product& block : plan.thin) {
      const auto kernel = block.rows <= 8    ? multiply_columns<T, 8>
                          : block.rows <= 16 ? multiply_columns<T, 16>
                                             : multiply_columns<T, kThinSide>;
      launch_cubes(queue, ceil_div(block.columns, 4 * kUnits), kUnits, kernel, block, factors);
    }
    if (plan.tiles.items() == 0) return;
    launch_cubes(queue, plan.tiles.items() * call.members, kUnits, multiply_tiles<T>,
                 plan.tiles.in(plan.table.on(queue)), factors);
  };
  if (call.is_complex) {
    call.is_double ? launch.template operator()<stride::Complex<double>>()
                   : launch.template operator()<stride::Complex<float>>();
  } else {
    call.is_double ? launch.template operator()<double>() : launch.template operator()<float>();
  }
  return plan.others;
}

}  // namespace tensor0::cuda
