#pragma once

#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// Of the bias that one call to cuDNN gets, unless its queries are too few to divide.
inline constexpr Bytes bias_bytes_max = 256_MiB;

/// An attention or its gradient as several, each over a block of the queries, and the copies around them.
/// cuDNN wants a bias for every score, even if the mask repeats, and this keeps that of one block alone.
struct QueryBlocks : PartList {
  /// None for a call that needs no bias, or only a small one.
  static std::optional<QueryBlocks> of(const Call& call, Bytes bias_max = bias_bytes_max);

  /// With the parts' own.
  Bytes workspace() const;
};

}  // namespace troupe::kernels::cuda
