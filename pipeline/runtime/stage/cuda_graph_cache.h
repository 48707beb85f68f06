#pragma once

#include <map>
#include <vector>

#include "pipeline/runtime/stage/executor.h"

namespace troupe::pipeline {

/// A stage's tasks as CUDA graphs, which launch hundreds of kernels at the cost of one. A graph fixes every
/// address, so a task has one for each place where the plan puts its memory. Calls that can report a
/// bad index are launched plainly between graphs, since their Fault is another for each batch.
class CudaGraphCache {
 public:
  /// A task, and every address that its graphs fix.
  struct Occurrence {
    Occurrence(const Task& own, const Executor& executor, const Part& part, std::byte* arena);

    const Task* task;
    std::vector<const void*> addresses;

    friend auto operator<=>(const Occurrence&, const Occurrence&) = default;
  };

  /// Whether there are several launches to save, and no stage of the user's among them objects.
  static bool suits(const Task& task);

  /// Whether `launch` is about to make a graph, which must wait until no transfer is in flight on the GPU.
  bool will_capture(const Occurrence& occurrence) const;

  /// Calls `enqueue` the first time, since much never comes again. Then captures it, and from then on
  /// replays.
  void launch(const Occurrence& occurrence, memory::Stream& stream,
              const std::function<void(InstructionRange)>& enqueue);

 private:
  struct Graph {
    InstructionRange range;
    memory::Stream::Task replay;
  };

  static std::vector<Graph> capture(const Task& task, memory::Stream& stream,
                                    const std::function<void(InstructionRange)>& enqueue);

  std::map<Occurrence, std::vector<Graph>> graphs_;  ///< Empty for what has come once.
  std::size_t launch_count_ = 0;                     ///< In all of those.
  bool has_failed_ = false;
};

}  // namespace troupe::pipeline
