#pragma once

#include "pipeline/compile/flow/objective.h"

namespace troupe::pipeline {

/// Finds the ids and labels that would be out of range in a graph, without running it. It computes on the
/// host those indices that follow from the data and from tables of integers, which is little work.
class IndexCheck {
 public:
  struct Finding {
    std::optional<std::int64_t> row;  ///< Absent if no single row is the cause.
    std::vector<std::string> inputs;  ///< Those that the index follows from.
    std::string problem;
  };

  /// `graph` is a loss graph of the objective, for `examples` of any number of rows.
  IndexCheck(const graph::Graph& graph, const Objective& objective, const Examples& examples);

  /// The names of the inputs that `find` reads.
  const std::vector<std::string>& inputs() const { return inputs_; }

  /// `inputs` have the graph's types.
  std::optional<Finding> find(const Tensors& inputs) const;

 private:
  struct Lookup {
    graph::NodeIndex indices = 0;  ///< In `nodes_`.
    std::int64_t least = 0;
    std::int64_t size = 0;
    std::string reader;
  };

  /// Of each lookup in turn, until `visit` returns true.
  void visit_indices(const Tensors& inputs,
                     const std::function<bool(const Lookup&, std::span<const std::int64_t>)>& visit) const;

  std::vector<std::string> inputs_of(const Lookup& lookup) const;
  std::optional<std::int64_t> row_of(const Tensors& inputs, const Lookup& lookup, std::size_t position,
                                     std::int64_t index) const;

  std::vector<graph::Node> nodes_;  ///< Those that lead to indices.
  std::vector<Lookup> lookups_;     ///< In the graph's order, so one within another's indices comes first.
  std::vector<std::string> inputs_;
  Batch batch_;
};

}  // namespace troupe::pipeline
