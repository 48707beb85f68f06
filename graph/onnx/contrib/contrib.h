#pragma once

#include <initializer_list>

#include "graph/onnx/operators.h"

// The operators of ONNX Runtime's domain, com.microsoft. They mean what its CPU provider computes.
namespace troupe::graph::importer {

// A file for each.
std::span<const Operator> contrib_attention_operators();
std::span<const Operator> contrib_expert_operators();
std::span<const Operator> contrib_layer_operators();
std::span<const Operator> contrib_quantization_operators();

/// Refuses a call that has one of these inputs, given by position and name.
inline void refuse_inputs(const Call& call,
                          std::initializer_list<std::pair<std::size_t, std::string_view>> unsupported) {
  for (const auto& [position, name] : unsupported) {
    if (call.optional(position)) refuse("troupe does not support its input {}", name);
  }
}

inline Value plus_optional(Value x, std::optional<Value> term) { return term ? x + *term : x; }

}  // namespace troupe::graph::importer
