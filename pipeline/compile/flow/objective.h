#pragma once

#include "graph/padding.h"
#include "graph/trainable.h"
#include "pipeline/compile/flow/batch_loss.h"
#include "pipeline/compile/flow/instrumentation.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// A model, a loss, and the parameters that are trained to lower it.
class Objective {
 public:
  /// `rows` is a whole batch's. Throws Refusal where the model, the loss and the examples do not suit.
  Objective(std::shared_ptr<const graph::Model> model, graph::Loss loss,
            const graph::TrainablePatterns& patterns, const Examples& examples, std::int64_t rows,
            const std::vector<PaddingRow>& padding = {}, const Observation& observation = {},
            Precision precision = Precision::model);

  const graph::Model& model() const { return *model_; }

  /// With its output and any class axis filled in.
  const graph::Loss& loss() const { return loss_; }

  /// What was asked for, or bf16 for a model in 16 bits.
  Precision precision() const { return precision_; }

  /// By parameter.
  const std::vector<bool>& trained() const { return trained_; }

  /// By parameter: whether training changes it, by gradient or as a running statistic.
  const std::vector<bool>& changed() const { return changed_; }

  /// By parameter; see graph::find_groups.
  const std::vector<int>& groups() const { return groups_; }

  const graph::PaddingRows& padding_rows() const { return padding_rows_; }

  /// The loss of a step.
  const std::shared_ptr<const BatchLoss>& step_loss() const { return step_loss_; }

  /// The loss over all of an evaluation set, as if it were one batch. Throws UnprovedSplit if it has no
  /// parts.
  std::shared_ptr<const BatchLoss> evaluation_loss(const Examples& examples) const;

  /// The average of batches' own losses.
  std::shared_ptr<const BatchLoss> average_loss(const Examples& examples) const {
    return std::make_shared<const BatchLoss>(model_, loss_, examples);
  }

  /// A micro-batch's loss and gradients. Throws UnprovedSplit unless they are its share of the step's.
  Dataflow training_flow(const Examples& examples, std::int64_t rows) const;

  /// Its share of `loss` alone, with no dropout and the running statistics. It throws likewise.
  Dataflow evaluation_flow(const BatchLoss& loss, const Examples& examples, std::int64_t rows) const;

  /// A micro-batch's fused forward pass and loss, in the model's own types.
  graph::Graph loss_graph(const Examples& examples, std::int64_t rows, bool evaluating) const;

 private:
  graph::Binding bind(const Examples& examples, std::int64_t rows, bool evaluating) const;
  graph::Graph lower(const Examples& examples, std::int64_t rows, bool evaluating) const;
  Dataflow flow(const BatchLoss& loss, const Examples& examples, std::int64_t rows, bool evaluating) const;

  std::shared_ptr<const graph::Model> model_;
  graph::Loss loss_;
  graph::PaddingRows padding_rows_;
  Instrumentation instrumentation_;
  Precision precision_ = Precision::model;
  std::vector<bool> trained_;
  std::vector<bool> changed_;
  std::vector<int> groups_;
  std::shared_ptr<const BatchLoss> step_loss_;
};

}  // namespace troupe::pipeline
