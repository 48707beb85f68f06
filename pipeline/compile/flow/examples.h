#pragma once

#include "graph/loss.h"
#include "pipeline/compile/flow/batch.h"

namespace troupe::pipeline {

/// Data to train or evaluate on, suited to a model and a loss.
struct Examples {
  /// The model's inputs and, under graph::labels_input, any labels.
  io::StoredTensors tensors;
  Batch batch;  ///< It has the labels too.

  /// Throws Refusal for missing labels, and for data whose tensors disagree on their rows.
  static Examples of(const graph::Model& model, const io::StoredTensors& offered,
                     const std::string& labels_name, const graph::Loss& loss,
                     std::span<const std::string> whole);

  const io::StoredTensor* labels() const;
};

/// The largest of labels that are floats, and all 0 or 1. It gives nothing for any others.
std::optional<int> largest_binary_label(const Examples& examples);

/// Throws Refusal if class labels merely repeat an input, as language-model data often does before a shift.
void check_labels_differ_from_inputs(const Examples& examples);

}  // namespace troupe::pipeline
