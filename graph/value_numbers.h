#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"

namespace troupe::graph {

/// Value numbering across graphs: values get the same number only if they hold the same elements in the same
/// row-major order, for any inputs and weights. It sees through views, and knows small constants by their
/// bytes.
class ValueNumbers {
 public:
  using Number = std::int32_t;

  static constexpr Number unknown = -1;

  /// Numbers every node of the graph.
  std::vector<Number> add(const Graph& graph);

  /// The same, but a value that no added graph has is `unknown`.
  std::vector<Number> find(const Graph& graph) const;

 private:
  std::unordered_map<std::string, Number> numbers_;
};

}  // namespace troupe::graph
