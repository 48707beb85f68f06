#include "pipeline/plan/flow/objective.h"

#include "base/errors.h"
#include "base/text.h"
#include "graph/differentiate.h"
#include "graph/fuse.h"
#include "graph/precision.h"
#include "graph/rows.h"
#include "pipeline/plan/flow/precision.h"
#include "pipeline/plan/flow/recomputation.h"

namespace troupe::pipeline {

Objective::Objective(std::shared_ptr<const graph::Model> model, graph::Loss loss,
                     const graph::TrainablePatterns& patterns, const Examples& examples, std::int64_t rows,
                     const std::vector<graph::PaddingChoice>& padding, const Observation& observation,
                     Precision precision)
    : model_(std::move(model)),
      loss_(std::move(loss)),
      padding_rows_(graph::find_padding_rows(*model_, padding)),
      scrutiny_(*model_, observation),
      trained_(model_->parameters.size()) {
  if (model_->nodes.empty() || model_->outputs.empty())
    refuse("the model computes nothing that could be trained");
  rows = examples.batch.fixed_rows.value_or(rows);
  graph::Graph graph = graph::fuse(model_->lower(bind(examples, rows, false)));
  precision_ = graph::training_precision(graph, precision);
  study_rows(graph, examples, rows);
  const std::vector<bool> chosen = graph::choose_trainable(*model_, graph, patterns);
  graph = graph::differentiate(with_loss(std::move(graph), examples, rows), chosen);
  if (graph.gradients.empty()) refuse("the loss depends on none of the weights that are to be trained");
  for (const graph::Assignment& gradient : graph.gradients) trained_[gradient.parameter] = true;
  changed_ = trained_;
  for (const graph::Assignment& statistic : graph.statistics) changed_[statistic.parameter] = true;
}

void Objective::study_rows(const graph::Graph& graph, const Examples& examples, std::int64_t rows) {
  // Batch statistics are each micro-batch's by definition, and a model's own loss is a mean over its rows.
  splits_exactly_ = rows == 1 || !graph.statistics.empty() || loss_.kind == graph::Loss::Kind::model_output;
  if (splits_exactly_) return;
  const graph::RowAnalysis analysis = graph::analyse_rows(graph, examples.batch.inputs, rows);
  splits_exactly_ = analysis.verdict == graph::RowAnalysis::Verdict::independent;
  if (analysis.verdict == graph::RowAnalysis::Verdict::mixed) {
    obstacle_ = fmt::format("node {} {}", quote(model_->nodes[analysis.origin].name), analysis.reason);
  }
}

Dataflow Objective::training_flow(const Examples& examples, std::int64_t rows) const {
  return with_cheap_operations_marked(flow(examples, rows, false));
}

Dataflow Objective::evaluation_flow(const Examples& examples, std::int64_t rows) const {
  return flow(examples, rows, true);
}

graph::Graph Objective::loss_graph(const Examples& examples, std::int64_t rows, bool evaluating) const {
  return with_loss(graph::fuse(model_->lower(bind(examples, rows, evaluating))), examples, rows);
}

Dataflow Objective::flow(const Examples& examples, std::int64_t rows, bool evaluating) const {
  const auto complete = [&](graph::Graph graph) {
    graph = with_loss(graph::autocast(std::move(graph), precision_, trained_), examples, rows);
    if (!evaluating)
      graph = graph::spare_padding_rows(graph::differentiate(std::move(graph), trained_), padding_rows_);
    return graph::absorb_rounding(std::move(graph), precision_);
  };
  return with_precision(scrutiny_.flow(*model_, bind(examples, rows, evaluating), complete), precision_);
}

graph::Binding Objective::bind(const Examples& examples, std::int64_t rows, bool evaluating) const {
  graph::Binding binding = bind_rows(examples.tensors, examples.batch, rows);
  binding.shapes.erase(std::string{graph::labels_input});
  binding.outputs = {loss_.output.empty() ? model_->outputs.front() : loss_.output};
  binding.evaluating = evaluating;
  return binding;
}

graph::Graph Objective::with_loss(graph::Graph graph, const Examples& examples, std::int64_t rows) const {
  for (const auto& [name, value] : graph.bound_inputs) {
    if (examples.batch.has(name))
      refuse("the value of {} decides a shape, so it cannot change from batch to batch", quote(name));
  }
  std::optional<TensorType> labels;
  if (examples.labels() != nullptr) labels.emplace(examples.labels()->type).shape[0] = rows;
  return graph::add_loss(std::move(graph), loss_, labels,
                         static_cast<graph::Origin>(model_->nodes.size()) - 1);
}

}  // namespace troupe::pipeline
