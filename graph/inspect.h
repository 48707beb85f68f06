#pragma once

#include <algorithm>
#include <optional>

#include "base/elements.h"
#include "base/lists.h"
#include "graph/layout.h"
#include "graph/operations.h"

// What the passes over a graph share.
namespace troupe::graph {

inline bool is_integer(ElementType element) {
  return is_signed_integer(element) || is_unsigned_integer(element);
}

inline bool is_half(ElementType element) {
  return element == ElementType::float16 || element == ElementType::bfloat16;
}

/// A half type as float32; anything else as it is.
inline ElementType widened(ElementType element) { return is_half(element) ? ElementType::float32 : element; }
inline Value widen(Value x) { return cast(x, widened(x.element())); }

/// Shapes that agree in this hold their elements in the same order.
inline Shape without_unit_axes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

inline Shape with_size(Shape shape, std::int64_t axis, std::int64_t size) {
  shape[axis] = size;
  return shape;
}

inline Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// The permutation that undoes a transpose.
Axes inverse_order(const Axes& permutation);

/// Whether an input of the node is among those `marked`, which are by node.
inline bool reads_any(const Node& node, const std::vector<bool>& marked) {
  return std::ranges::any_of(node.inputs, [&](NodeIndex input) { return marked[input]; });
}

/// Of matrices, or a convolution.
inline bool is_product(const Node& node) {
  return node.as<kernels::MatMul>() || node.as<kernels::GroupedMatMul>() ||
         node.as<kernels::QuantizedMatMul>() || node.as<kernels::IntegerMatMul>() ||
         node.as<kernels::Convolution>();
}

inline bool only_rearranges(const Node& node) { return node.is_view() || node.as<kernels::Cast>(); }

/// Leaves just these nodes in the graph, in this order. Returns each node's new index, or Lineage::lost.
std::vector<NodeIndex> keep_nodes(Graph& graph, const std::vector<NodeIndex>& order);

bool is(Value x, UnaryFunction function);
bool is(Value x, BinaryFunction function);

/// What `x` stretches, or `x` if it is no Broadcast.
Value unbroadcast(Value x);

/// What `x` is a view of, or `x`.
Value viewed_by(Value x);

/// The same, through casts too.
Value rearranged_by(Value x);

inline std::vector<Value> inputs_of(Value x) {
  return transformed(x.node().inputs, [&](NodeIndex input) { return Value{x.builder(), input}; });
}

/// Where `x` lies in the buffer of the last value that was computed or copied.
Layout layout_of(Value x);

/// The Softmax behind `x`, if `x` is one with zeros for its NaNs. Attention treats a wholly masked row so.
std::optional<Value> guarded_softmax(Value x);

}  // namespace troupe::graph
