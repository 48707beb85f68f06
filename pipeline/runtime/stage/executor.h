#pragma once

#include <map>

#include "graph/model.h"
#include "kernels/call_counts.h"
#include "memory/arena.h"
#include "pipeline/compile/layout/global_order.h"
#include "pipeline/runtime/stage/borrowing.h"
#include "pipeline/runtime/stage/packings.h"

namespace troupe::pipeline {

struct HeldTensor {
  memory::Buffer buffer;
  Packing packing;
};

/// A stage's weights, gradients and optimizer state.
using StageState = std::map<StateKey, HeldTensor>;

/// Some of a task's instructions.
struct InstructionRange {
  std::size_t first = 0;
  std::size_t end = 0;
};

/// One stage's share of a program, with its kernels prepared.
class Executor : Immovable {
 public:
  struct Tools {
    const graph::Model& model;
    memory::Backend& backend;
    kernels::Library& library;
  };

  /// `state` has all that the stage needs of the program's, and outlives the executor unchanged.
  Executor(SharedProgram program, int stage, const StageState& state, const Tools& tools);

  std::byte* address(const Location& location, const Part& part, std::byte* arena) const;

  void copy_literals(memory::Stream& stream, int task, const Part& part, std::byte* arena) const;

  /// Must be called from a task given to the stream. An error names its node.
  void launch(int task, const Part& part, std::byte* arena, kernels::Fault* fault, InstructionRange range,
              std::span<const BorrowedInput> borrowed = {},
              memory::SpareThread* spare_thread = nullptr) const;

  const kernels::CallCounts& calls_of(int task) const { return tasks_.at(task).calls; }

  /// Host memory with room for any one probe. Null if the host can read the device's own.
  std::byte* probe_staging() const { return probe_staging_.get(); }

 private:
  struct PreparedTask {
    std::vector<std::unique_ptr<kernels::Kernel>> kernels;
    memory::Allocation literals;
    kernels::CallCounts calls;
  };

  const graph::Model& model_;
  SharedProgram program_;
  std::vector<std::byte*> state_;  ///< By place in the program's.
  std::map<int, PreparedTask> tasks_;
  memory::Allocation probe_staging_;
};

/// `node "fc1" (Gemm)`
std::string describe_node(const graph::Model& model, graph::Origin origin);

}  // namespace troupe::pipeline
