#pragma once

#include <optional>

#include "kernels/sequence.h"

namespace troupe::kernels::cuda {

/// An IntegerMatMul around the one product of integers that has the tensor cores: of int8, with both sides
/// lying along the depth, in whole accesses.
struct SignedProduct : PartList {
  /// None for another call, or for an empty one.
  static std::optional<SignedProduct> of(const Call& call);
};

}  // namespace troupe::kernels::cuda
