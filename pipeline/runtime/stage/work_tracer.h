#pragma once

#include "pipeline/runtime/device/device_actor.h"
#include "pipeline/runtime/stage/executor.h"
#include "pipeline/runtime/stage/observer.h"

namespace troupe::pipeline {

/// Adds to a stage's work what its observer asks for: a span in the recording, a range and a time for each
/// node, and a look at each probe. Work that nobody follows never comes here.
class WorkTracer {
 public:
  /// How to launch a task's instructions a range at a time, from within a stream's task.
  struct Launcher {
    const Executor* executor = nullptr;
    std::byte* arena = nullptr;
    std::function<void(InstructionRange)> launch;
  };

  /// `place` reads "stage 1 on cpu 1".
  WorkTracer(const graph::Model& model, const Plan& plan, Observer& observer, std::string place)
      : model_(model),
        plan_(observer.records() ? observer.share(plan) : nullptr),
        observer_(observer),
        place_(std::move(place)) {}

  bool follows(const Command& command) const { return command.trace_level().timed || follows_nodes(command); }
  void follow(Launcher launcher, Work& work) const;

 private:
  class NodeTracer;

  bool follows_nodes(const Command& command) const;
  bool annotates_nodes(const Command& command) const;
  bool times_nodes(const Command& command) const;
  bool inspects(const Command& command) const;

  const graph::Model& model_;
  std::shared_ptr<const Plan> plan_;
  Observer& observer_;
  std::string place_;
};

}  // namespace troupe::pipeline
