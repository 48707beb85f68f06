#include "pipeline/compile/flow/chains.h"

#include <algorithm>
#include <set>
#include <utility>

#include "graph/layout.h"
#include "kernels/contracts.h"
#include "pipeline/compile/flow/joining.h"

namespace troupe::pipeline {
namespace {

class ChainJoiner {
 public:
  explicit ChainJoiner(Dataflow flow)
      : flow_(std::move(flow)), readers_(count_readings(flow_)), is_absorbed_(flow_.operations.size()) {}

  Dataflow join() && {
    for (int index = 0; index < std::ssize(flow_.operations); ++index) {
      Operation& reader = flow_.operations[index];
      if (reader.cost.matrix_operations > 0) last_product_ = index;
      if (flow_.state(reader.output) != nullptr) continue;
      for (std::size_t position = reader.inputs.size(); position > 0 && !absorb(reader, position - 1);)
        --position;
    }
    return without_operations(std::move(flow_), is_absorbed_);
  }

 private:
  using Operation = Dataflow::Operation;

  bool absorb(Operation& reader, std::size_t position) {
    const Dataflow::BufferIndex buffer = reader.inputs[position].buffer;
    const Operation* writer = flow_.producer(buffer);
    const std::optional<kernels::Chain::Link> link = kernels::as_link(reader.call, position);
    if (!link || writer == nullptr || readers_[buffer] != 1 || !reads_whole(flow_, reader, position) ||
        writer->inputs.size() + reader.inputs.size() - 1 > kernels::Chain::inputs_max ||
        !may_wait(*writer, reader)) {
      return false;
    }
    std::optional<kernels::Call> call = as_chain(writer->call, reader.call.output);
    if (!call) return false;
    std::get<kernels::Chain>(call->primitive).links.push_back(*link);
    std::vector<Dataflow::Access> inputs = writer->inputs;
    for (std::size_t other = 0; other < reader.inputs.size(); ++other) {
      if (other == position) continue;
      call->inputs.push_back(reader.call.inputs[other]);
      inputs.push_back(reader.inputs[other]);
    }
    reader.call = *std::move(call);
    reader.inputs = std::move(inputs);
    reader.cost = cost_of(reader.call);
    is_absorbed_[flow_.index_of(*writer)] = true;
    return true;
  }

  /// The start of a chain that gives `output`, with room for another link.
  static std::optional<kernels::Call> as_chain(const kernels::Call& call, const TensorType& output) {
    kernels::Chain chain;
    if (const auto* begun = std::get_if<kernels::Chain>(&call.primitive)) chain = *begun;
    if (const auto first = kernels::as_link(call, 0)) chain.links = {*first};
    if (chain.links.empty() || chain.links.size() == kernels::Chain::links_max) return std::nullopt;
    kernels::Call started{std::move(chain), {}, output};
    for (const kernels::Operand& input : call.inputs) {
      const auto reshaped =
          graph::view_layout({graph::Reshape{}, {}, {input.element, output.shape}}, {input});
      if (!reshaped) return std::nullopt;
      started.inputs.push_back(reshaped->operand);
    }
    return started;
  }

  /// Work that joins another model node's may change stages. It must not take a weight or a saved activation
  /// along, or make a place where a cut is likely dearer.
  bool may_wait(const Operation& writer, const Operation& reader) const {
    if (writer.backward != reader.backward) return false;
    if (writer.origin == reader.origin) return true;
    if (writer.backward) return false;
    std::set<Dataflow::BufferIndex> held;
    for (const Dataflow::Access& input : writer.inputs) {
      if (flow_.state(input.buffer) != nullptr) return false;
      if (!std::holds_alternative<graph::Literal>(flow_.buffers[input.buffer].source))
        held.insert(input.buffer);
    }
    Bytes bytes;
    for (const Dataflow::BufferIndex buffer : held) bytes += flow_.buffers[buffer].size;
    return flow_.index_of(writer) > last_product_ || bytes <= writer.call.output.bytes();
  }

  Dataflow flow_;
  std::vector<int> readers_;
  std::vector<bool> is_absorbed_;
  int last_product_ = -1;
};

}  // namespace

Dataflow join_chains(Dataflow flow) { return ChainJoiner{std::move(flow)}.join(); }

}  // namespace troupe::pipeline
