#pragma once

#include "cuda_double/machine.h"
#include "kernels/cuda/vendor.h"

// Stands in for kernels/cuda/frontend. Each function rejects what cuDNN would refuse or get wrong.
namespace troupe::cuda_double {

/// `code` tells one compiled kernel from another.
std::unique_ptr<kernels::Kernel> plan_attention(const kernels::cuda::LibraryCall& library_call,
                                                cudaStream_t stream, std::size_t code);
std::unique_ptr<kernels::Kernel> plan_convolution(const kernels::cuda::LibraryCall& library_call,
                                                  cudaStream_t stream, std::size_t code);

}  // namespace troupe::cuda_double
