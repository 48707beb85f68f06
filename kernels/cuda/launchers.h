#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "kernels/kernel.h"
#include "kernels/portable/width.h"

namespace troupe::kernels::cuda {

/// The portable kernel on the current GPU, with its code loaded. This is all that nvcc compiles.
std::unique_ptr<Kernel> prepare_portable(const Call& call, cudaStream_t stream, portable::Width width);

}  // namespace troupe::kernels::cuda
