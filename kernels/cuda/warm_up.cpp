#include "kernels/cuda/warm_up.h"

#include <atomic>

#include "base/errors.h"
#include "base/log.h"
#include "kernels/contracts.h"
#include "memory/cuda/capture.h"

namespace troupe::kernels::cuda {
namespace {

using memory::cuda::check;

/// While it lasts, a stream's work goes into a graph that is then thrown away.
class DryRun : Immovable {
 public:
  // The other modes forbid the allocations that a library makes on first use.
  explicit DryRun(cudaStream_t stream) : stream_(stream), capture_(stream, cudaStreamCaptureModeRelaxed) {}

  ~DryRun() {
    for (void* address : addresses_) cudaFreeAsync(address, stream_);
  }

  /// A valid address, which would get its memory only if the graph were launched.
  std::byte* reserve(Bytes bytes) {
    void* address = nullptr;
    check(cudaMallocAsync(&address, bytes.count(), stream_), "reserve addresses in a graph");
    addresses_.push_back(address);
    return static_cast<std::byte*>(address);
  }

 private:
  cudaStream_t stream_;
  memory::cuda::Capture capture_;
  std::vector<void*> addresses_;
};

}  // namespace

void warm_up(const Kernel& core, const LibraryCall& library_call, cudaStream_t stream) {
  try {
    DryRun run{stream};
    std::vector<std::byte*> inputs;
    inputs.reserve(library_call.core.inputs.size());
    // A core's strides are never negative on an axis longer than 1.
    for (const Operand& input : library_call.core.call.inputs)
      inputs.push_back(run.reserve(Bytes(reach_of(input).end)));
    core.launch({inputs, run.reserve(library_call.core.call.output.bytes()),
                 run.reserve(library_call.library_workspace)});
  } catch (const Error& error) {
    // Some GPUs, such as virtual ones, cannot reserve addresses. Any other fault returns at the real launch.
    static std::atomic_flag warned;
    if (warned.test_and_set()) return;
    log::warning("a kernel was not loaded ahead ({}); set CUDA_MODULE_LOADING=EAGER to use several GPUs",
                 error.what());
  }
}

}  // namespace troupe::kernels::cuda
