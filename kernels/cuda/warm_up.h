#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// Makes a library load the GPU code of a library call's core. CUDA loads a kernel at its first launch, which
/// can wait for a parked transfer while it locks out the thread that would match it. So the launch is first
/// made into a graph that never runs, which takes neither memory nor time on the GPU.
void warm_up(const Kernel& core, const LibraryCall& library_call, cudaStream_t stream);

}  // namespace troupe::kernels::cuda
