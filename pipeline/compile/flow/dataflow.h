#pragma once

#include <string>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "kernels/kernel.h"
#include "pipeline/compile/flow/cost.h"
#include "pipeline/compile/flow/state.h"

namespace troupe::pipeline {

struct NodeNotes;

/// A graph as kernel calls over buffers, with every view turned into strides. It is settled before the cuts
/// are, and stages exchange whole buffers, so each kernel gets the same call under any plan.
struct Dataflow {
  using BufferIndex = int;

  struct Computed {
    int operation = 0;
  };

  struct Buffer {
    TensorType type;
    std::variant<Computed, graph::Input, graph::Literal, StateKey> source;
    Bytes size = type.bytes();
  };

  struct Access {
    BufferIndex buffer = 0;
    std::size_t offset = 0;  ///< In bytes.
  };

  struct Operation {
    kernels::Call call;
    std::vector<Access> inputs;
    BufferIndex output = 0;  ///< A new buffer, or state that it changes.
    graph::Origin origin = 0;
    bool backward = false;
    bool floating = false;  ///< It follows from literals alone, so it is computed wherever it is needed.
    Cost cost = cost_of(call);
    bool cheap = false;  ///< A stage that is short of memory repeats it; see recomputation.h.
    Bytes reserve;       ///< Kept free while it runs, since its node was seen to need more than is planned.
    std::optional<graph::NodeIndex> node;  ///< Of the graph.
    std::optional<int> probe;              ///< Its place in the notes, if its output is to be looked at.

    /// What its kernel needs on one kind of device, noted since the planner asks for each plan that it tries.
    std::optional<std::pair<Device, Bytes>> known_workspace;

    Bytes workspace_bytes(const Device& device) const {
      const bool is_known = known_workspace && known_workspace->first.kind == device.kind &&
                            known_workspace->first.threads == device.threads;
      return (is_known ? known_workspace->second : kernels::workspace_bytes(device, call)) + reserve;
    }
  };

  struct Output {
    std::string name;
    TensorType type;
    BufferIndex buffer = 0;
  };

  std::vector<Buffer> buffers;
  std::vector<Operation> operations;  ///< Each after those that it reads.
  std::vector<Output> outputs;
  std::vector<graph::FusedSpan> fused;
  std::optional<graph::Origin> chunked_loss;
  Tensors bound_inputs;
  bool trains = false;
  std::shared_ptr<const NodeNotes> notes;  ///< Null unless nodes are traced or inspected.

  /// The operation that computes a buffer, if one does.
  const Operation* producer(BufferIndex buffer) const {
    const auto* computed = std::get_if<Computed>(&buffers[buffer].source);
    return computed != nullptr ? &operations[computed->operation] : nullptr;
  }

  /// Once the calls are final.
  void note_workspaces(const Device& device) {
    for (Operation& operation : operations)
      operation.known_workspace = {device, kernels::workspace_bytes(device, operation.call)};
  }

  int index_of(const Operation& operation) const { return static_cast<int>(&operation - operations.data()); }

  const StateKey* state(BufferIndex buffer) const { return std::get_if<StateKey>(&buffers[buffer].source); }

  Phase phase_of(const Operation& operation) const {
    if (std::holds_alternative<kernels::Update>(operation.call.primitive)) return Phase::update;
    if (!operation.backward) return Phase::forward;
    return state(operation.output) != nullptr ? Phase::weight_gradient : Phase::input_gradient;
  }
};

Dataflow make_dataflow(const graph::Graph& graph);

}  // namespace troupe::pipeline
