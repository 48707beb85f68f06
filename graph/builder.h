#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "base/immovable.h"
#include "graph/graph.h"

namespace troupe::graph {

class Builder;

/// A handle on a node of a graph under construction. graph/operations.h has the formulas over it.
class Value {
 public:
  Value(Builder& builder, NodeIndex index) : builder_(&builder), index_(index) {}

  Builder& builder() const { return *builder_; }
  NodeIndex index() const { return index_; }

  /// These references last as long as the builder.
  const Node& node() const;
  const TensorType& type() const { return node().type; }
  const Shape& shape() const { return type().shape; }

  ElementType element() const { return type().element; }
  std::int64_t rank() const { return std::ssize(shape()); }
  std::int64_t count() const { return element_count(shape()); }

  /// A negative axis counts from the end.
  std::int64_t size(std::int64_t axis) const { return shape()[normalize_axis(axis, rank())]; }

  Value input(std::size_t position) const { return {*builder_, node().inputs.at(position)}; }

 private:
  Builder* builder_;
  NodeIndex index_;
};

/// Appends nodes to a graph, folding small constants as it goes.
class Builder : Immovable {
 public:
  /// Gives the contents of an Input or Parameter node, or throws Refusal.
  using Contents = std::function<Tensor(const Node& source)>;

  /// Answers for `decide`.
  using Decider = std::function<Tensor(Value value, std::optional<double> guess)>;

  explicit Builder(Contents contents = {}, Decider decider = {})
      : contents_(std::move(contents)), decider_(std::move(decider)) {}

  /// Carries on from `graph`, whose nodes keep their indices.
  explicit Builder(Graph graph, Contents contents = {});

  /// Tags the nodes added from now on.
  void set_origin(Origin origin, bool backward = false);
  Origin origin() const { return origin_; }

  /// The same name gives the same value.
  Value input(std::string_view name, const TensorType& type);
  Value parameter(ParameterIndex index, TensorType type);
  Value literal(Tensor tensor);

  /// Trusts the caller with the type. graph/operations.h checks and infers it.
  Value add(Operation operation, const std::vector<Value>& inputs, TensorType type);

  const Node& node(NodeIndex index) const { return *places_[index]; }
  NodeIndex node_count() const { return static_cast<NodeIndex>(places_.size()); }

  /// Whether a value follows from literals alone.
  bool is_constant(Value value) const { return constant_[value.index()]; }

  /// Computes a value now. Inputs that it depends on become bound.
  Tensor evaluate(Value value);

  /// The same for a value that decides a shape or a branch, which may be left to the devices. `guess` is what
  /// to plan with meanwhile.
  Tensor decide(Value value, std::optional<double> guess = {}) {
    return decider_ && !is_constant(value) ? decider_(value, guess) : evaluate(value);
  }

  /// Everything of the graph but its nodes.
  Graph& graph() { return graph_; }

  Graph finish() &&;

 private:
  Value append(Node node);
  Value enlist(const Node& node);
  Tensor compute(const Node& node);

  Contents contents_;
  Decider decider_;
  Graph graph_;
  std::vector<std::vector<Node>> blocks_;  ///< None grows beyond its capacity, so no node moves.
  std::vector<const Node*> places_;
  std::vector<bool> constant_;
  std::map<std::string, NodeIndex, std::less<>> inputs_;
  std::unordered_map<NodeIndex, Tensor> evaluated_;
  Origin origin_ = 0;
  bool backward_ = false;
};

inline const Node& Value::node() const { return builder_->node(index_); }

}  // namespace troupe::graph
