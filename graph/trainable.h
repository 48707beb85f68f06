#pragma once

#include <string>
#include <vector>

#include "graph/model.h"

namespace troupe::graph {

/// What PyTorch would train, by ParameterIndex: the parameters that reach an output of `graph`, other than
/// what the file calls buffers, and what has a buffer's role. `graph` is the model's, fused or not.
std::vector<bool> default_trainable(const Model& model, const Graph& graph);

/// Globs over parameters' names, their tied copies' names, and their readers' module paths and operator
/// types.
struct TrainablePatterns {
  /// If there are any, only what they match is trained, beside any adapters. One that matches something
  /// trained by default chooses among those alone, so that a layer's path does not bring in its masks.
  std::vector<std::string> train;

  /// Overrides `train`.
  std::vector<std::string> freeze;

  /// For the optimizer.
  std::vector<std::vector<std::string>> groups;
  std::vector<std::string> no_decay;
};

/// Throws Refusal for a pattern that matches nothing, if nothing is left to train, and for a chosen parameter
/// that has a Provenance::obstacle.
std::vector<bool> choose_trainable(const Model& model, const Graph& graph, const TrainablePatterns& patterns);

/// Group 0 has what no group matches, and a parameter has a place in the optimizer's list of groups that is
/// twice the number of its own, and one more if it does not decay. Throws Refusal likewise.
std::vector<int> find_groups(const Model& model, const Graph& graph, const TrainablePatterns& patterns);

}  // namespace troupe::graph
