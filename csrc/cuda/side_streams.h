// Runs jobs side by side on a GPU when each of them waits for its own stream, as cuSOLVER's do.
#pragma once

#include <vector>

#include "cuda/device.h"

namespace tensor0::cuda {

class SideStreams {
 public:
  // For so many `jobs`, which will see all that `queue` holds now.
  SideStreams(const Queue& queue, int64_t jobs);

  // Calls `run(job)` for each job, on a thread for each stream, which first calls `adopt(stream)`. What is
  // put on the queue afterwards sees their results. A single job runs on this thread and on the queue
  // itself, and so do all while a graph is being captured.
  void share(const std::function<void(void* stream)>& adopt,
             const std::function<void(int64_t job)>& run) const;

 private:
  void* main_;
  int64_t jobs_;
  std::vector<void*> streams_;
};

}  // namespace tensor0::cuda
