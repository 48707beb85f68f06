#pragma once

#include <optional>

#include "graph/builder.h"

namespace troupe::graph {

/// The value that the gradient for an input of `y` goes to. Element by element it is the input before it was
/// stretched, so that a rule can sum first and do the rest of its work on few elements.
Value operand_of(Value y, std::size_t position);

/// The gradient for `operand_of(y, position)`, which is floating point, given that for `y`. There is none
/// where it is zero throughout. Slices have no rule, since GradientSum joins them.
std::optional<Value> derivative(Value y, std::size_t position, Value dy);

/// The gradient for the input of a softmax whose output is `y`.
Value softmax_derivative(Value y, Value dy);

}  // namespace troupe::graph
