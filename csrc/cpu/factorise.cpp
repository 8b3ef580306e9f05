#include "cpu/factorise.h"

#include <algorithm>
#include <exception>

#include "core/error.h"
#include "core/factorise/stages.h"

namespace tensor0::cpu {
namespace {

using factorise::Kind;
using factorise::Task;
using factorise::work_of;

// Up to this work, our own solver takes less time than a call of LAPACK through torch.
constexpr double kMostOwnWork = 16 * 16 * 16;
// The first pays for waking a thread. From the second on, LAPACK gains from threads of its own.
constexpr double kWorkPerWorker = 1 << 12, kLeastThreadedWork = 1 << 22;

template <class Stored>
void run_task(const factorise::Call& call, const Task& task, const factorise::LargeSolver& solve_large) {
  const factorise::Alone team;
  factorise::scale<Stored>(team, call, task);
  if (call.kind == Kind::svd && std::isnan(call.units[task.number]))
    reject("svd: a block holds NaN or infinity. Check the steps that made it.");
  if (work_of(task.block) <= kMostOwnWork) {
    using Number = factorise::Wide<Stored>;
    const Scratch work(factorise::workspace_of(task.block) * sizeof(Number));
    factorise::solve<Stored>(team, call, task, reinterpret_cast<Number*>(work.data()));
  } else {
    solve_large(task);
  }
  factorise::finish<Stored>(team, call, task);
}

}  // namespace

void factorise_blocks(const factorise::Call& call, std::span<const Task> tasks, const Threads& threads,
                      const factorise::LargeSolver& solve_large) {
  const auto run = [&](const Task& task) {
    factorise::with_stored_type(call, [&]<class Stored>() { run_task<Stored>(call, task, solve_large); });
  };
  double work = 0;
  for (const Task& task : tasks) work += work_of(task.block);
  // A block that outweighs all the others would leave their threads idle, so it has them all to itself.
  while (!tasks.empty() && work_of(tasks.front().block) > std::max(kLeastThreadedWork, 2 * work / 3)) {
    run(tasks.front());
    work -= work_of(tasks.front().block);
    tasks = tasks.subspan(1);
  }
  const int64_t workers =
      threads.workers_for(static_cast<int64_t>(std::min<double>(tasks.size(), work / kWorkPerWorker)));
  std::vector<std::exception_ptr> failures(workers);
  threads.share(workers, std::ssize(tasks), [&](int64_t worker, int64_t number) {
    try {
      if (!failures[worker]) run(tasks[number]);
    } catch (...) {
      failures[worker] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace tensor0::cpu
