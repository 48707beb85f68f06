#include "kernels/cuda/vendor.h"

namespace troupe::kernels::cuda {

std::unique_ptr<Vendor> open_cudnn(cudaStream_t /*stream*/) { return nullptr; }

}  // namespace troupe::kernels::cuda
