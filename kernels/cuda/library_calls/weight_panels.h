#pragma once

#include <optional>

#include "kernels/sequence.h"

namespace troupe::kernels::cuda {

/// A QuantizedMatMul of many rows as ordinary products, which have the tensor cores. Each takes a panel of
/// weights that was expanded just before it, and is small enough to stay in the GPU's second cache.
struct WeightPanels : PartList {
  /// None for another call, or for so few rows that the product on the codes is faster.
  static std::optional<WeightPanels> of(const Call& call);
};

}  // namespace troupe::kernels::cuda
