#pragma once

#include "pipeline/plan/serving.h"

namespace troupe::pipeline {

/// Where and when each tensor lies in one device's arena. A step is a kernel launch, counted on that device.
struct TensorMap {
  struct Entry {
    enum class Role : std::uint8_t { result, workspace, literals, received };

    Role role = Role::result;
    memory::Use use = memory::Use::workspace;
    int stage = 0;
    std::optional<Pass> pass;  ///< Of the task that writes it.
    std::int64_t micro_batch = 0;
    graph::Origin origin = 0;  ///< Of a result or a workspace.
    std::string name;          ///< Of an input of the model.
    Bytes offset;
    Bytes size;
    std::int64_t first_step = 0;
    std::int64_t last_step = 0;
  };

  std::vector<Entry> entries;
  std::int64_t step_count = 0;

  /// By step, with each tensor padded to the alignment.
  std::vector<Bytes> live_bytes() const;
};

/// By device. It follows the addresses that the executors use, and takes nothing else from the planner. A
/// message is live during the tasks that its transfer overlaps.
std::vector<TensorMap> map_tensors(const GlobalOrder& global_order, const Plan& plan);

/// How a request's micro-batches go through a deployment, until they repeat.
GlobalOrder global_order_of(const Executable& executable, const Deployment& deployment, const Plan& plan);

}  // namespace troupe::pipeline
