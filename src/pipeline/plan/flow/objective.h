#pragma once

#include "graph/padding.h"
#include "graph/trainable.h"
#include "pipeline/plan/flow/examples.h"
#include "pipeline/plan/flow/scrutiny.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// A model, a loss, and the parameters that are trained to lower it.
class Objective {
 public:
  /// `rows` is a whole batch's. Throws Refusal where the model, the loss and the examples do not suit.
  Objective(std::shared_ptr<const graph::Model> model, graph::Loss loss,
            const graph::TrainablePatterns& patterns, const Examples& examples, std::int64_t rows,
            const std::vector<graph::PaddingChoice>& padding = {}, const Observation& observation = {},
            Precision precision = Precision::model);

  const graph::Model& model() const { return *model_; }
  const graph::Loss& loss() const { return loss_; }

  /// What was asked for, or bf16 for a model in 16 bits.
  Precision precision() const { return precision_; }

  /// By parameter.
  const std::vector<bool>& trained() const { return trained_; }

  /// By parameter: whether training changes it, by gradient or as a running statistic.
  const std::vector<bool>& changed() const { return changed_; }

  const graph::PaddingRows& padding_rows() const { return padding_rows_; }

  /// Why splitting a batch would change its loss, or empty.
  const std::string& obstacle() const { return obstacle_; }

  /// Whether that is known not to happen.
  bool splits_exactly() const { return splits_exactly_; }

  /// A micro-batch's loss and gradients.
  Dataflow training_flow(const Examples& examples, std::int64_t rows) const;

  /// Its loss alone, with no dropout and the running statistics.
  Dataflow evaluation_flow(const Examples& examples, std::int64_t rows) const;

  /// A micro-batch's fused forward pass and loss, in the model's own types.
  graph::Graph loss_graph(const Examples& examples, std::int64_t rows, bool evaluating) const;

 private:
  graph::Binding bind(const Examples& examples, std::int64_t rows, bool evaluating) const;
  graph::Graph with_loss(graph::Graph graph, const Examples& examples, std::int64_t rows) const;
  Dataflow flow(const Examples& examples, std::int64_t rows, bool evaluating) const;
  void study_rows(const graph::Graph& graph, const Examples& examples, std::int64_t rows);

  std::shared_ptr<const graph::Model> model_;
  graph::Loss loss_;
  graph::PaddingRows padding_rows_;
  Scrutiny scrutiny_;
  Precision precision_ = Precision::model;
  std::vector<bool> trained_;
  std::vector<bool> changed_;
  std::string obstacle_;
  bool splits_exactly_ = false;
};

}  // namespace troupe::pipeline
