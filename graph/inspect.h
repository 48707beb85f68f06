#pragma once

#include <optional>

#include "graph/layout.h"
#include "graph/operations.h"

// What the passes over a graph share.
namespace troupe::graph {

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

/// The permutation that undoes a transpose.
Axes inverse_order(const Axes& permutation);

bool is(Value x, UnaryFunction function);
bool is(Value x, BinaryFunction function);

/// What `x` stretches, or `x` if it is no Broadcast.
Value unbroadcast(Value x);

/// Where `x` lies in the buffer of the last value that was computed or copied.
Layout layout_of(Value x);

/// The Softmax behind `x`, if `x` is one with zeros for its NaNs. Attention treats a wholly masked row so.
std::optional<Value> guarded_softmax(Value x);

}  // namespace troupe::graph
