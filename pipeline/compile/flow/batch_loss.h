#pragma once

#include "graph/loss_terms.h"
#include "graph/split_proof.h"
#include "pipeline/compile/flow/examples.h"

namespace troupe::pipeline {

/// By the rows of a micro-batch, the inputs that weigh its loss.
using LossScales = std::map<std::int64_t, Tensors>;

/// The loss of one batch, and how micro-batches share it so that their losses and gradients add up to it.
class BatchLoss {
 public:
  /// `whole` is the model as it was lowered for `rows`: the batch's, or those that the model fixes. `changed`
  /// says by parameter whether training changes it.
  BatchLoss(std::shared_ptr<const graph::Model> model, graph::Loss loss, const Examples& examples,
            graph::Graph whole, std::int64_t rows, const std::vector<bool>& changed);

  /// A loss for which each micro-batch is a batch of its own, and counts by its rows or its counted labels.
  BatchLoss(std::shared_ptr<const graph::Model> model, graph::Loss loss, const Examples& examples);

  /// Why the batch is not split, or empty. Batch statistics are no obstacle if the user `asks` for a split.
  const std::string& obstacle(bool asks = false) const {
    return asks || !obstacle_.empty() ? obstacle_ : reservation_;
  }

  /// Makes the outputs of a micro-batch's lowered graph those that `complete` takes. Throws UnprovedSplit.
  graph::Graph prepare(graph::Graph lowered, const graph::Binding& binding) const;

  /// Leaves the micro-batch's share of the loss as the only output, but for an evaluation's accuracy.
  graph::Graph complete(graph::Graph prepared, std::int64_t rows, bool evaluating = false) const;

  /// For the micro-batches of `examples`, which have these `rows`.
  LossScales scales(const Examples& examples, std::span<const std::int64_t> rows) const;

 private:
  bool is_own() const { return loss_.kind == graph::Loss::Kind::model_output; }
  std::optional<TensorType> labels_for(std::int64_t rows) const;
  graph::Origin last_node() const { return static_cast<graph::Origin>(model_->nodes.size()) - 1; }

  void study(graph::Graph whole, const std::vector<bool>& changed);
  void study_fixed_rows(const graph::Graph& whole);
  graph::Graph with_terms(graph::Graph lowered, const graph::Binding& binding) const;
  std::vector<double> weights_of(const Examples& examples, std::int64_t first_row) const;
  std::vector<double> pooled_weights(const Examples& examples, std::int64_t count) const;

  std::shared_ptr<const graph::Model> model_;
  graph::Loss loss_;
  Batch batch_;
  std::optional<TensorType> labels_;
  std::int64_t rows_ = 0;
  std::optional<graph::LossTerms> terms_;  ///< Of a model's own loss, if it can be split.
  std::optional<graph::SplitProof> proof_;
  std::string obstacle_;
  std::string reservation_;
};

}  // namespace troupe::pipeline
