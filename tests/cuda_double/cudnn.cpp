#include "cuda_double/cudnn.h"

#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

using cuda_double::Machine;

class CudnnDouble final : public Vendor {
 public:
  explicit CudnnDouble(cudaStream_t stream) : stream_(stream), gpu_(stream->gpu) {
    const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.require_current(stream);
      machine.may_synchronize("starting cuDNN");
      ++machine.alive["cuDNN handle"];
    });
    memory::cuda::check(status, "start cuDNN");
  }

  ~CudnnDouble() override {
    Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.settle(gpu_, "stopping cuDNN");
      --machine.alive["cuDNN handle"];
    });
  }

  std::unique_ptr<Kernel> prepare(const LibraryCall& library_call) override {
    const bool is_convolution = std::holds_alternative<Convolution>(library_call.core.call.primitive);
    const auto plan = is_convolution ? cuda_double::plan_convolution : cuda_double::plan_attention;
    std::unique_ptr<Kernel> kernel;
    const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.require_current(stream_);
      machine.may_synchronize("compiling for cuDNN");
      kernel = plan(library_call, stream_, machine.draw(SIZE_MAX));
      if (machine.options().libraries_decline) kernel.reset();
    });
    memory::cuda::check(status, "plan for cuDNN");
    return kernel;
  }

 private:
  cudaStream_t stream_;
  int gpu_;
};

}  // namespace

std::unique_ptr<Vendor> open_cudnn(cudaStream_t stream) { return std::make_unique<CudnnDouble>(stream); }

}  // namespace troupe::kernels::cuda
