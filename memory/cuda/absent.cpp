#include "base/errors.h"
#include "memory/cuda/gpus.h"
#include "memory/cuda/replay.h"

namespace troupe::memory::cuda {

GpuCount count_gpus() { return {.reason = "this troupe was built without the CUDA Toolkit"}; }

GpuDescription describe_gpu(int /*ordinal*/) { refuse("{}", count_gpus().reason); }

std::unique_ptr<Backend> open_gpu(const Device& /*device*/) { refuse("{}", count_gpus().reason); }

void* native_handle(Stream& /*stream*/) { refuse("{}", count_gpus().reason); }

Stream::Task capture(Stream& /*stream*/, const std::function<void()>& /*enqueue*/) {
  refuse("{}", count_gpus().reason);
}

void copy_from_peer(int /*destination*/, void* /*to*/, int /*source*/, const void* /*from*/,
                    std::size_t /*bytes*/) {
  refuse("{}", count_gpus().reason);
}

void copy_after(int /*ordinal*/, void* /*stream*/, void* /*destination*/, const void* /*source*/,
                std::size_t /*bytes*/) {
  refuse("{}", count_gpus().reason);
}

}  // namespace troupe::memory::cuda
