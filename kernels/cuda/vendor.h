#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "kernels/cuda/library_calls/library_call.h"

namespace troupe::kernels::cuda {

/// One of NVIDIA's libraries, on one stream of the current GPU. It outlives its kernels.
class Vendor : Immovable {
 public:
  virtual ~Vendor() = default;

  /// The kernel of a library call's core, or null if the library has no algorithm that suits it.
  virtual std::unique_ptr<Kernel> prepare(const LibraryCall& library_call) = 0;
};

std::unique_ptr<Vendor> open_cublas(cudaStream_t stream);

/// For attention and convolutions. Null in a build without cuDNN's front end.
std::unique_ptr<Vendor> open_cudnn(cudaStream_t stream);

}  // namespace troupe::kernels::cuda
