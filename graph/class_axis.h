#pragma once

#include <optional>

#include "graph/builder.h"

namespace troupe::graph {

/// Which of the `candidates` holds the features that a layer's weights gave `x`: a product's columns, a
/// convolution's channels or an embedding's width. The latest such layer decides.
std::optional<std::int64_t> feature_axis(Value x, const Axes& candidates);

/// Where `logits` have their classes, if labels of this shape name one for each position. The shapes decide
/// if they leave only the last axis, and otherwise the graph does. Throws Refusal if that leaves it open.
std::int64_t find_class_axis(Value logits, const Shape& labels);

}  // namespace troupe::graph
