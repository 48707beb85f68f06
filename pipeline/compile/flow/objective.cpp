#include "pipeline/compile/flow/objective.h"

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "graph/class_axis.h"
#include "graph/differentiate.h"
#include "graph/fuse.h"
#include "graph/integer_products.h"
#include "graph/logits.h"
#include "graph/precision.h"
#include "graph/quantized.h"
#include "pipeline/compile/flow/precision.h"
#include "pipeline/compile/flow/recomputation.h"
#include "pipeline/compile/flow/splitting.h"

namespace troupe::pipeline {
namespace {

/// It is counted from the end, where it stays if a micro-batch of one row loses its first axis.
std::optional<std::int64_t> class_axis_of(graph::Graph graph, const graph::Loss& loss, const Shape& labels) {
  graph::Builder builder{std::move(graph)};
  const graph::Value logits{builder, builder.graph().outputs.front().node};
  if (logits.rank() == 0) return std::nullopt;
  const std::int64_t axis = loss.class_axis ? *loss.class_axis : graph::find_class_axis(logits, labels);
  if (axis < -logits.rank() || axis >= logits.rank())
    refuse("the output is {}, so its classes cannot be on axis {}", to_string(logits.type()), axis);
  return normalize_axis(axis, logits.rank()) - logits.rank();
}

}  // namespace

Objective::Objective(std::shared_ptr<const graph::Model> model, graph::Loss loss,
                     const graph::TrainablePatterns& patterns, const Examples& examples, std::int64_t rows,
                     const std::vector<PaddingRow>& padding, const Observation& observation,
                     Precision precision)
    : model_(std::move(model)),
      loss_(std::move(loss)),
      padding_rows_(graph::find_padding_rows(*model_, padding)),
      instrumentation_(*model_, observation),
      trained_(model_->parameters.size(), true) {
  if (model_->nodes.empty() || model_->outputs.empty())
    refuse("the model computes nothing that could be trained");
  rows = examples.batch.fixed_rows.value_or(rows);
  if (loss_.output.empty()) loss_.output = model_->outputs.front();
  graph::Graph lowered = lower(examples, rows, false);
  const io::StoredTensor* labels = examples.labels();
  if (loss_.kind == graph::Loss::Kind::cross_entropy && labels != nullptr &&
      !is_floating(labels->type.element)) {
    Shape shape = labels->type.shape;
    shape[0] = rows;
    loss_.class_axis = class_axis_of(lowered, loss_, shape);
  }
  graph::Graph graph = graph::fuse(lowered);
  precision_ = graph::training_precision(graph, precision);
  const std::vector<bool> chosen = graph::choose_trainable(*model_, graph, patterns);
  groups_ = graph::find_groups(*model_, graph, patterns);
  graph = graph::differentiate(average_loss(examples)->complete(std::move(graph), rows), chosen);
  if (graph.gradients.empty()) refuse("the loss depends on none of the weights that are to be trained");
  trained_.assign(trained_.size(), false);
  for (const graph::Assignment& gradient : graph.gradients) trained_[gradient.parameter] = true;
  changed_ = trained_;
  for (const graph::Assignment& statistic : graph.statistics) changed_[statistic.parameter] = true;
  if (std::ranges::any_of(model_->parameters, &graph::ModelParameter::is_packed)) {
    lowered = lower(examples, rows, false);  // Only now is it known which weights are frozen.
    if (std::ranges::none_of(
            lowered.nodes, [](const graph::Node& node) { return node.as<kernels::Dequantize>() != nullptr; }))
      refuse(
          "--quantize packs frozen matrices, and all are trained; give --lora-rank, --trainable or --freeze");
  }
  step_loss_ = std::make_shared<const BatchLoss>(model_, loss_, examples, std::move(lowered), rows, changed_);
}

std::shared_ptr<const BatchLoss> Objective::evaluation_loss(const Examples& examples) const {
  const std::int64_t rows = examples.batch.fixed_rows.value_or(examples.batch.rows);
  auto loss = std::make_shared<const BatchLoss>(
      model_, loss_, examples, lower_micro_batch(*model_, bind(examples, rows, true)), rows, changed_);
  if (!loss->obstacle(true).empty()) throw UnprovedSplit{loss->obstacle(true)};
  return loss;
}

Dataflow Objective::training_flow(const Examples& examples, std::int64_t rows) const {
  return with_cheap_operations_marked(flow(*step_loss_, examples, rows, false));
}

Dataflow Objective::evaluation_flow(const BatchLoss& loss, const Examples& examples,
                                    std::int64_t rows) const {
  return flow(loss, examples, rows, true);
}

graph::Graph Objective::loss_graph(const Examples& examples, std::int64_t rows, bool evaluating) const {
  return average_loss(examples)->complete(graph::fuse(lower(examples, rows, evaluating)), rows);
}

Dataflow Objective::flow(const BatchLoss& loss, const Examples& examples, std::int64_t rows,
                         bool evaluating) const {
  const auto prepare = [&](const graph::Binding& binding) {
    return loss.prepare(lower_micro_batch(*model_, binding), binding);
  };
  const auto complete = [&](graph::Graph graph) {
    graph = loss.complete(graph::autocast(std::move(graph), precision_, trained_), rows, evaluating);
    graph = evaluating
                ? graph::chunk_logits(std::move(graph))
                : graph::spare_padding_rows(graph::differentiate(std::move(graph), trained_), padding_rows_);
    graph = graph::multiply_integers(graph::absorb_rounding(std::move(graph), precision_));
    return graph::dequantize_at_readers(graph::multiply_packed(std::move(graph), false));
  };
  return with_precision(instrumentation_.flow(prepare, bind(examples, rows, evaluating), complete),
                        precision_);
}

graph::Binding Objective::bind(const Examples& examples, std::int64_t rows, bool evaluating) const {
  graph::Binding binding = bind_rows(examples.tensors, examples.batch, rows);
  binding.shapes.erase(std::string{graph::labels_input});
  binding.outputs = {loss_.output};
  binding.evaluating = evaluating;
  binding.trained = trained_;
  return binding;
}

graph::Graph Objective::lower(const Examples& examples, std::int64_t rows, bool evaluating) const {
  graph::Graph graph = model_->lower(bind(examples, rows, evaluating));
  if (graph.outputs.empty() || graph.outputs.front().name != loss_.output)
    refuse("the output {} is a sequence, which has no loss", quote(loss_.output));
  for (const auto& [name, value] : graph.bound_inputs) {
    if (examples.batch.has(name))
      refuse("the value of {} decides a shape, so it cannot change from batch to batch", quote(name));
  }
  return graph;
}

}  // namespace troupe::pipeline
