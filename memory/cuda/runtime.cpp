#include "memory/cuda/runtime.h"

#include "base/errors.h"

namespace troupe::memory::cuda {

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  // The runtime also keeps the error for the thread, where a library would take it for its own.
  cudaGetLastError();
  const std::string message = fmt::format("CUDA could not {}: {}", action, cudaGetErrorString(status));
  // A GPU that is out of memory goes on working.
  if (status == cudaErrorMemoryAllocation) throw Error{message};
  throw DeviceLost{message};
}

}  // namespace troupe::memory::cuda
