#include "pipeline/plan/profile.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace troupe::pipeline {

std::vector<NodeSizes> node_sizes(const Dataflow& flow, const Device& device, std::size_t node_count) {
  std::vector<bool> leaves_its_node(flow.buffers.size());
  for (const Dataflow::Output& output : flow.outputs) leaves_its_node[output.buffer] = true;
  std::vector<NodeSizes> sizes(node_count);
  std::set<std::pair<graph::Origin, int>> counted;
  for (const Dataflow::Operation& operation : flow.operations) {
    for (const auto [buffer, offset] : operation.inputs) {
      const Dataflow::Operation* producer = flow.producer(buffer);
      if (operation.backward || (producer != nullptr && producer->origin == operation.origin)) continue;
      leaves_its_node[buffer] = true;
      if (!counted.emplace(operation.origin, buffer).second) continue;
      const bool flows =
          producer != nullptr || std::holds_alternative<graph::Input>(flow.buffers[buffer].source);
      NodeSizes& node = sizes[operation.origin];
      (flows ? node.inputs : node.initializers) += flow.buffers[buffer].size;
    }
  }
  for (const Dataflow::Operation& operation : flow.operations) {
    if (operation.backward || flow.state(operation.output) != nullptr) continue;
    NodeSizes& node = sizes[operation.origin];
    (leaves_its_node[operation.output] ? node.outputs : node.temporaries) +=
        flow.buffers[operation.output].size;
    node.temporaries += operation.workspace_bytes(device);
  }
  return sizes;
}

double Profile::Node::seconds() const {
  double sum = 0;
  for (const Timing& timing : timings) sum += timing.seconds;
  return sum;
}

Profile::Timing Profile::Sample::total(Phase phase) const {
  Timing sum;
  for (const Node& node : nodes) sum += node.timings[static_cast<int>(phase)];
  return sum;
}

std::optional<double> Profile::factor_of(const Timing& timing) const {
  const double nominal = Speed::of(device).seconds(timing.cost);
  return nominal > 0 ? std::optional{timing.seconds / nominal} : std::nullopt;
}

void Profile::calibrate(Dataflow& flow, std::int64_t rows) const {
  const auto above = std::min(std::ranges::lower_bound(samples, rows, {}, &Sample::rows), samples.end() - 1);
  const auto below = above->rows > rows && above != samples.begin() ? above - 1 : above;
  const auto distance = [&](std::int64_t to) {
    return std::log(static_cast<double>(to) / static_cast<double>(below->rows));
  };
  const double weight = above == below ? 1 : distance(rows) / distance(above->rows);

  // What was not measured, such as the backward pass in a profile of inference, goes by the forward pass.
  const double usual = factor_of(above->total(Phase::forward)).value_or(1);
  for (Dataflow::Operation& operation : flow.operations) {
    const auto factor_in = [&](const Sample& sample) {
      return factor_of(sample.nodes[operation.origin].timings[static_cast<int>(flow.phase_of(operation))])
          .value_or(usual);
    };
    operation.cost = operation.cost.in_float32() * std::lerp(factor_in(*below), factor_in(*above), weight);
  }
}

bool is_same_hardware(const Device& one, const Device& other) {
  return one.kind == other.kind && one.ordinal == other.ordinal && one.threads == other.threads;
}

}  // namespace troupe::pipeline
