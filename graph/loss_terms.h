#pragma once

#include <span>
#include <vector>

#include "graph/rows.h"

namespace troupe::graph {

/// A model's own loss as a sum of terms, each the sum of a tensor's elements times a weight, plus a constant.
/// The data alone decides the weights and the constant, so they are known before a step. If no tensor mixes
/// rows, micro-batches that use the whole batch's weights add up to its loss.
struct LossTerms {
  struct Term {
    NodeIndex values = 0;
    bool has_rows = false;  ///< If not, as in a penalty on weights, every micro-batch has all of it.
    bool is_mean = false;   ///< Its weight divides by something that counts rows.
  };

  std::vector<Term> terms;
  bool has_constant = false;

  /// Whether rows bear on the weights only as plain sums in divisors, which add up over several batches.
  bool has_additive_divisors = true;

  /// Its outputs are float64 scalars: each term's weight, and then any constant. Dividing by 0 gives 0.
  Graph weights;
};

/// Takes apart the mean of the graph's one output, as far as it is linear. `changed` says by parameter
/// whether training changes it.
LossTerms find_loss_terms(Graph graph, const RowAnalysis& analysis, std::span<const std::string> split_inputs,
                          std::int64_t rows, const std::vector<bool>& changed);

/// The outputs of LossTerms::weights, given the contents of its Input and Parameter nodes.
std::vector<double> evaluate_weights(Graph weights, const Builder::Contents& contents);

}  // namespace troupe::graph
