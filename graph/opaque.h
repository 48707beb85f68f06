#pragma once

#include <optional>

#include "graph/builder.h"
#include "kernels/routine.h"

namespace troupe::graph {

/// The results of a user's routine.
std::vector<Value> invoke(Builder& builder, const std::shared_ptr<const kernels::Routine>& routine,
                          const std::vector<Value>& inputs);

/// A value for each input of the Opaque node `call`, which is its gradient if the input can have one.
/// `gradients` are by result, and one that is absent is zero.
std::vector<Value> invoke_backward(Value call, const std::vector<std::optional<Value>>& gradients);

}  // namespace troupe::graph
