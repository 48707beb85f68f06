#pragma once

#include <string>
#include <variant>
#include <vector>

#include "graph/rows.h"
#include "graph/value_numbers.h"

namespace troupe::graph {

/// Proves that a model, lowered for a micro-batch, computes for each row what it does in the whole batch.
///
/// Both graphs must keep their rows apart. Each is then restricted to a single row, and the two must be the
/// same formula. That fails for a batch size that is read as a number or was traced into a shape, and for an
/// axis that vanishes with one row. Graphs are compared as they were lowered, since fusion may go by their
/// shapes.
class SplitProof {
 public:
  /// `analysis` is that of `whole`, and has no obstacle.
  SplitProof(const Graph& whole, const RowAnalysis& analysis, std::int64_t rows,
             std::vector<std::string> split_inputs);

  /// Nothing if the outputs of `part`, which has `rows` rows, are those rows of the whole's.
  std::optional<Obstacle> check_outputs(const Graph& part, std::int64_t rows) const;

  /// For each of the whole's outputs, a value anywhere in `part` that holds its elements for those rows.
  std::variant<std::vector<NodeIndex>, Obstacle> find_outputs(const Graph& part, std::int64_t rows) const;

 private:
  using Number = ValueNumbers::Number;

  struct Step {
    Number number = 0;
    Origin origin = 0;
  };

  /// The numbers of the single row of each of the `roots`, and of all else that it takes.
  struct Numbered {
    std::vector<Number> roots;
    std::vector<Number> all;
  };

  Numbered number(const Graph& part, const RowAnalysis& analysis, std::int64_t rows,
                  std::span<const NodeIndex> roots) const;
  Obstacle first_difference(const Numbered& part, const Step& output) const;

  std::vector<std::string> split_inputs_;
  std::vector<OutputRows> output_rows_;
  ValueNumbers numbers_;
  std::vector<Step> outputs_;
  std::vector<Step> steps_;  ///< What the whole computes from inputs or weights, in order.
};

}  // namespace troupe::graph
