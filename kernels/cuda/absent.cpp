#include "base/errors.h"
#include "kernels/cuda/library.h"
#include "memory/cuda/gpus.h"

namespace troupe::kernels::cuda {

std::unique_ptr<Library> open_library(memory::Backend& /*backend*/, memory::Stream& /*stream*/) {
  refuse("{}", memory::cuda::count_gpus().reason);
}

}  // namespace troupe::kernels::cuda
