#pragma once

#include <optional>

#include "graph/graph.h"
#include "kernels/kernel.h"

namespace troupe::graph {

/// Where a value's elements lie in the buffer that holds them.
struct Layout {
  kernels::Operand operand;
  std::int64_t offset = 0;  ///< In elements.

  static Layout dense(const TensorType& type) {
    return {{type.element, type.shape, dense_strides(type.shape), /*is_aligned=*/true}};
  }

  std::size_t offset_bytes() const;
};

/// The layout of a view node whose input lies as `input`. A Reshape has none if it needs a dense copy.
std::optional<Layout> view_layout(const Node& view, const Layout& input);

}  // namespace troupe::graph
