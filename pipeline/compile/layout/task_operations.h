#pragma once

#include <vector>

#include "pipeline/compile/flow/dataflow.h"
#include "pipeline/compile/layout/plan.h"

namespace troupe::pipeline {

/// Which operations each task of a micro-batch runs.
struct TaskOperations {
  struct Task {
    int stage = 0;
    Pass pass = Pass::forward;
    std::vector<int> operations;  ///< In the order in which they run.
    int bucket = 0;
  };

  std::vector<Task> tasks;         ///< A stage has F, or F and B, or F, I and W, one after another.
  std::vector<int> forward_tasks;  ///< By stage.
  std::vector<int> homes;          ///< By operation: the task that runs it first, unless it is floating.
};

TaskOperations assign_operations(const Dataflow& flow, const Plan& plan);

/// For a replica's last micro-batch: divides each device's last pass into buckets of gradients, unless
/// another stage waits for it. That stage's own pass then hides the exchange.
TaskOperations divide_into_buckets(const TaskOperations& whole, const Dataflow& flow, const Plan& plan);

}  // namespace troupe::pipeline
