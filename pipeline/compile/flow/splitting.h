#pragma once

#include <optional>
#include <string>

#include "graph/model.h"
#include "graph/rows.h"
#include "troupe/error.h"

// What splitting a batch has in common, for inference and for training.
namespace troupe::pipeline {

/// Batch normalisation in training mode and dynamic quantisation take statistics over the rows that they are
/// given. Each micro-batch may have its own, but only if the user asks. This puts zeros in their place, so
/// that all else can be proved, and renumbers nothing. It gives the first such node as an obstacle.
std::optional<graph::Obstacle> drop_batch_statistics(graph::Graph& lowered, const graph::Model& model);

/// Such as `node "mean" sums or compares across rows`.
std::string describe(const graph::Obstacle& obstacle, const graph::Model& model);

/// A split that is not proved to change nothing.
class UnprovedSplit : public Refusal {
 public:
  explicit UnprovedSplit(std::string cause)
      : Refusal{"the batch cannot be split, because " + cause + "; use --micro-batches 1"},
        cause_(std::move(cause)) {}

  const std::string& cause() const { return cause_; }

 private:
  std::string cause_;
};

/// Throws UnprovedSplit if a model that takes the whole batch does not take this part of it.
graph::Graph lower_micro_batch(const graph::Model& model, const graph::Binding& binding);

/// Tells the user why the planner leaves a batch whole.
void note_unsplit(const std::string& cause);

/// What is left to try when a batch that stays whole does not fit.
std::string unsplit_suggestion(const std::string& cause);

}  // namespace troupe::pipeline
