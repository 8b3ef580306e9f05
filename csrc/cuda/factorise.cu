#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "core/factorise/stages.h"
#include "cuda/factorise.h"
#include "cuda/side_streams.h"

namespace tensor0::cuda {
namespace {

using factorise::Call;
using factorise::Task;

constexpr int kLanes = 32, kMostGroups = 32;
// One thread block is faster than cuSOLVER up to about these sides.
constexpr int64_t kMostOwnRank = 96, kMostOwnLength = 1024;

// A thread block, whose groups are its warps. See [Teams] in core/factorise/team.h.
struct ThreadBlock {
  static constexpr int lanes = kLanes;
  int group, groups, lane;

  __device__ ThreadBlock() : group(threadIdx.y), groups(blockDim.y), lane(threadIdx.x) {}

  __device__ double sum(double x) const {
    for (int step = kLanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
  }

  __device__ double largest_of_all(double x) const {
    __shared__ double of_group[kMostGroups];
    for (int step = kLanes / 2; step > 0; step /= 2) x = fmax(x, __shfl_xor_sync(~0u, x, step));
    if (lane == 0) of_group[group] = x;
    wait();
    for (int other = 0; other < groups; ++other) x = fmax(x, of_group[other]);
    wait();
    return x;
  }

  __device__ void wait_for_lanes() const { __syncwarp(); }
  __device__ void wait() const { __syncthreads(); }
  __device__ bool any(bool is_so) const { return __syncthreads_or(is_so); }
};

struct Job {
  Task task;
  int64_t workspace;  // Where its own begins, if it is small.
};

template <class Stored>
__global__ __launch_bounds__(kLanes* kMostGroups) void scale_all(Call call, const Job* jobs) {
  factorise::scale<Stored>(ThreadBlock(), call, jobs[blockIdx.x].task);
}

template <class Stored>
__global__ __launch_bounds__(kLanes* kMostGroups) void solve_small(Call call, const Job* jobs,
                                                                   factorise::Wide<Stored>* work) {
  const Job job = jobs[blockIdx.x];
  factorise::solve<Stored>(ThreadBlock(), call, job.task, work + job.workspace);
}

template <class Stored>
__global__ __launch_bounds__(kLanes* kMostGroups) void finish_all(Call call, const Job* jobs) {
  factorise::finish<Stored>(ThreadBlock(), call, jobs[blockIdx.x].task);
}

bool is_small(const Task& task) {
  return task.block.rank <= kMostOwnRank && std::max(task.block.rows, task.block.columns) <= kMostOwnLength;
}

// A warp for each pair of columns of the widest block.
dim3 team_for(std::span<const Job> jobs) {
  int64_t rank = 1;
  for (const Job& job : jobs) rank = std::max(rank, is_small(job.task) ? job.task.block.rank : kMostOwnRank);
  return dim3(kLanes, std::min<int64_t>((rank + 1) / 2, kMostGroups));
}

template <class Stored>
void run_stages(const Call& call, std::span<const Task> tasks, const Queue& queue,
                const std::function<void(void*)>& adopt_stream, const factorise::LargeSolver& solve_large) {
  using Number = factorise::Wide<Stored>;
  std::vector<Job> jobs;
  std::vector<Task> large;
  int64_t workspace = 0;
  for (const Task& task : tasks) {
    if (is_small(task)) {
      jobs.push_back({task, workspace});
      workspace += factorise::workspace_of(task.block);
    } else {
      large.push_back(task);
    }
  }
  const size_t small_count = jobs.size();
  for (const Task& task : large) jobs.push_back({task, 0});
  const int64_t table_bytes = jobs.size() * sizeof(Job);
  Job* const table = static_cast<Job*>(queue.allocate(table_bytes));
  Number* const work = static_cast<Number*>(queue.allocate(workspace * sizeof(Number)));
  upload(queue, table, jobs.data(), table_bytes);

  const auto stream = static_cast<cudaStream_t>(queue.stream);
  scale_all<Stored><<<jobs.size(), team_for(jobs), 0, stream>>>(call, table);
  check(cudaGetLastError(), "scaling blocks");
  const SideStreams sides(queue, std::ssize(large));
  if (small_count) {
    const dim3 team = team_for(std::span(jobs).first(small_count));
    solve_small<Stored><<<small_count, team, 0, stream>>>(call, table, work);
    check(cudaGetLastError(), "factorising small blocks");
  }
  sides.share(adopt_stream, [&](int64_t number) { solve_large(large[number]); });
  finish_all<Stored><<<jobs.size(), team_for(jobs), 0, stream>>>(call, table);
  check(cudaGetLastError(), "scaling factors");
}

}  // namespace

void factorise_blocks(const Call& call, std::span<const Task> tasks, const Queue& queue,
                      const std::function<void(void*)>& adopt_stream,
                      const factorise::LargeSolver& solve_large) {
  factorise::with_stored_type(
      call, [&]<class Stored>() { run_stages<Stored>(call, tasks, queue, adopt_stream, solve_large); });
}

}  // namespace tensor0::cuda
