#pragma once

#include <cstdint>

#include "graph/graph.h"
#include "memory/footprint.h"

namespace troupe::pipeline {

/// Names a tensor that outlasts a micro-batch. The name holds under any plan.
struct StateKey {
  enum class Kind : std::uint8_t { weight, gradient, moment, pages };

  Kind kind = Kind::weight;
  graph::ParameterIndex parameter = 0;

  /// Of a gradient, the model node whose use it sums; of a moment or of pages, which one; of a weight, see
  /// `of_weight`.
  std::int32_t number = 0;

  /// What tells replicas' apart: of a shard of a moment, its first element; of pages, the replica.
  std::int64_t part = 0;

  /// A weight may be held in 16 bits as well as in full. Training changes, and saves, the one in full.
  static StateKey of_weight(graph::ParameterIndex parameter, ElementType element) {
    return {Kind::weight, parameter, element == ElementType::float16 || element == ElementType::bfloat16};
  }

  memory::Use use() const {
    if (kind == Kind::weight) return memory::Use::weights;
    if (kind == Kind::pages) return memory::Use::pages;
    return kind == Kind::gradient ? memory::Use::gradients : memory::Use::optimizer_state;
  }

  friend auto operator<=>(const StateKey&, const StateKey&) = default;
};

/// One stage's copy of it.
struct StateTensor {
  int stage = 0;
  StateKey key;
  TensorType type;

  friend auto operator<=>(const StateTensor&, const StateTensor&) = default;
};

}  // namespace troupe::pipeline
