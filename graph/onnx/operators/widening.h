#pragma once

#include "graph/onnx/call.h"

// A kernel computes float16 and bfloat16 in float32 and rounds once. A formula of several kernels, or with a
// constant that 16 bits do not hold, would round or overflow in between, so it goes through these.
namespace troupe::graph::importer {

using Formula = Results (*)(const Call&);

/// If the first input has 16 bits, applies `formula` in float32 and rounds its floating-point results.
Results apply_widened(Formula formula, const Call& call);

/// The same, for a table of operators.
template <Formula formula>
Results in_float32(const Call& call) {
  return apply_widened(formula, call);
}

inline std::optional<Value> widen_optional(std::optional<Value> x) {
  return x ? std::optional{widen(*x)} : std::nullopt;
}

}  // namespace troupe::graph::importer
