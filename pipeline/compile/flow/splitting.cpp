#include "pipeline/compile/flow/splitting.h"

#include "base/log.h"
#include "base/text.h"

namespace troupe::pipeline {

std::optional<graph::Obstacle> drop_batch_statistics(graph::Graph& lowered, const graph::Model& model) {
  std::optional<graph::Obstacle> first;
  for (graph::Node& node : lowered.nodes) {
    if (!node.as<kernels::Reduce>()) continue;
    const std::string& type = model.nodes[node.origin].operator_type;
    if (type != "BatchNormalization" && type != "DynamicQuantizeLinear") continue;
    if (!first)
      first = {node.origin,
               "takes statistics over the batch, of which --micro-batches would give each part its own"};
    const Tensor zeros{node.type};
    std::ranges::fill(zeros.bytes(), std::byte{});
    node = {graph::Literal{zeros}, {}, node.type};
  }
  return first;
}

std::string describe(const graph::Obstacle& obstacle, const graph::Model& model) {
  return fmt::format("node {} {}", quote(model.nodes[obstacle.origin].name), obstacle.reason);
}

graph::Graph lower_micro_batch(const graph::Model& model, const graph::Binding& binding) {
  try {
    return model.lower(binding);
  } catch (const Refusal& refusal) {
    throw UnprovedSplit{
        fmt::format("the model does not take {} ({})", counted(binding.rows, "row"), refusal.what())};
  }
}

void note_unsplit(const std::string& cause) {
  log::info("the batch stays whole, so its stages take turns: {}", cause);
}

std::string unsplit_suggestion(const std::string& cause) {
  return fmt::format("or use fewer rows. The batch stays whole, because {}", cause);
}

}  // namespace troupe::pipeline
