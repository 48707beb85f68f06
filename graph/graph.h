#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/primitives.h"
#include "troupe/tensor.h"

namespace troupe::kernels {
class Routine;
}

namespace troupe::graph {

/// A node's place in Graph::nodes. A node has one output, so this names a value too.
using NodeIndex = std::int32_t;

/// A place in Model::nodes. The loss counts as part of the last.
using Origin = std::int32_t;

/// A place in Model::parameters.
using ParameterIndex = std::int32_t;

// Sources.

struct Input {
  std::string name;
};

struct Parameter {
  ParameterIndex index = 0;
};

struct Literal {
  Tensor tensor;
};

// Views of their one input, which become strides. The node's type gives the new shape.

struct Reshape {};

struct Transpose {
  Axes permutation;
};

/// Stretches axes of size 1. The rank stays.
struct Broadcast {};

struct Slice {
  Shape start;
  Shape step;  ///< May be negative.
};

// A user's own code. graph/opaque.h makes these.

/// Gives all of the routine's results, as bytes.
struct Opaque {
  std::shared_ptr<const kernels::Routine> routine;
};

/// One result of its Opaque input, where it lies.
struct Unpack {
  std::size_t result = 0;
  std::size_t offset = 0;  ///< In bytes.
};

using Operation = std::variant<Input, Parameter, Literal, Reshape, Transpose, Broadcast, Slice,
                               kernels::Primitive, Opaque, Unpack>;

struct Node {
  Operation operation;
  std::vector<NodeIndex> inputs;
  TensorType type;
  Origin origin = 0;  ///< Decides the stage. A gradient node has the origin of its forward node.
  bool backward = false;

  /// The operation or primitive, if it is a T.
  template <class T>
  const T* as() const {
    if constexpr (std::is_constructible_v<kernels::Primitive, T> && !std::is_same_v<T, kernels::Primitive>) {
      return std::get_if<T>(std::get_if<kernels::Primitive>(&operation));
    } else {
      return std::get_if<T>(&operation);
    }
  }

  bool is_view() const { return as<Reshape>() || as<Transpose>() || as<Broadcast>() || as<Slice>(); }
};

struct Output {
  std::string name;
  NodeIndex node = 0;
};

/// A value that goes into state: a parameter's new contents, or a gradient for it.
struct Assignment {
  ParameterIndex parameter = 0;
  NodeIndex node = 0;
  Origin origin = 0;
};

/// The model nodes from `first` to `last` became one operation, so no cut may fall among them.
struct FusedSpan {
  Origin first = 0;
  Origin last = 0;
};

/// Where a value has gone in the passes, and what differentiation made its gradient. See graph/probes.h.
struct Lineage {
  static constexpr NodeIndex lost = -1;

  NodeIndex value = lost;
  NodeIndex gradient = lost;
};

/// The name of the input that keys random numbers. The runtime feeds it; see kernels::Random.
inline constexpr std::string_view random_key_input = "troupe.random_key";

/// Starts the names of what a partial graph gives, and the later ones take as inputs. See graph/deferral.h.
inline constexpr std::string_view carried_prefix = "troupe.carried/";

/// Whether any of these inputs, by name, is such a value.
bool is_later_round(const auto& inputs) {
  return std::ranges::any_of(inputs,
                             [](const auto& entry) { return entry.first.starts_with(carried_prefix); });
}

/// A model for given input shapes: primitives and views, each after its inputs. Origins never fall from a
/// forward node to its reader, and never rise from a backward node to its reader.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Output> outputs;

  /// Running statistics, which training stores after each micro-batch's forward pass.
  std::vector<Assignment> statistics;

  /// The terms for each trained parameter and model node that uses it, by parameter and then by origin.
  std::vector<Assignment> gradients;

  std::vector<FusedSpan> fused;

  /// The model node whose backward pass computes the loss, from chunks of logits that it must not keep.
  std::optional<Origin> chunked_loss;

  /// The inputs whose values decided a shape or a branch. The graph holds for these values alone.
  Tensors bound_inputs;

  /// The first model node with a size or a branch that the devices decide, if there is one.
  std::optional<Origin> computed_size;

  /// It ends short of the model's outputs, and gives what is needed to lower the rest.
  bool is_partial = false;

  std::vector<Lineage> lineages;

  /// Whether the lineages count as results. If not, no pass does anything differently for them.
  bool keeps_lineages = false;
};

/// Where the graph names its outputs, statistics and gradients.
std::vector<NodeIndex*> results(Graph& graph);

/// The results, and the ends of all lineages that are not lost, for passes that renumber nodes.
std::vector<NodeIndex*> references(Graph& graph);

/// Drops the nodes that no output, statistic or gradient needs.
Graph prune(Graph graph);

}  // namespace troupe::graph
