#pragma once

#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// The core has two dense, aligned inputs, and the same padding at both ends of each axis.
std::optional<LibraryCall> convolution_library_call(const Call& call);

/// The core of that library call, as cuDNN sees it: over two or three spatial axes, and in as many groups as
/// the channels imply.
struct DirectConvolution {
  explicit DirectConvolution(const Call& core);

  Convolution::Pass pass;
  Piece image;
  Piece weights;
  Piece result;
  Window window;
};

}  // namespace troupe::kernels::cuda
