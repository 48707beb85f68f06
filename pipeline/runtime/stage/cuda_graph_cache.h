#pragma once

#include <map>
#include <vector>

#include "pipeline/runtime/stage/executor.h"

namespace troupe::pipeline {

/// A stage's tasks as CUDA graphs, which launch hundreds of kernels at the cost of one. A graph fixes every
/// address, so a task has one for each place where the plan puts its memory, and for each Fault if it can
/// report a bad index.
class CudaGraphCache {
 public:
  /// A task, and every address that its graphs fix.
  struct Occurrence {
    Occurrence(const Task& own, const Executor& executor, const Part& part, std::byte* arena);

    const Task* task;
    std::optional<const kernels::Fault*> fault;  ///< If it needs one, for its user to fill in.
    std::vector<const void*> addresses;

    friend auto operator<=>(const Occurrence&, const Occurrence&) = default;
  };

  /// Whether there are several launches to save, and no stage of the user's among them objects.
  static bool suits(const Task& task);

  /// Whether `launch` is about to make a graph, which must wait until no transfer is in flight on the GPU.
  bool will_capture(const Occurrence& occurrence) const;

  /// Calls `enqueue` the first time, since much never comes again. Then captures it, and from then on
  /// replays.
  void launch(const Occurrence& occurrence, memory::Stream& stream, const std::function<void()>& enqueue);

 private:
  std::map<Occurrence, memory::Stream::Task> replays_;  ///< Empty for what has come once.
  std::size_t launch_count_ = 0;                        ///< In all of those.
  bool has_failed_ = false;
};

}  // namespace troupe::pipeline
