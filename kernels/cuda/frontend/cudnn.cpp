#include <utility>

#include "base/errors.h"
#include "base/log.h"
#include "kernels/cuda/frontend/graphs.h"
#include "kernels/cuda/frontend/planner.h"
#include "kernels/cuda/vendor.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

using CudnnHandle = memory::cuda::Owned<cudnnHandle_t, cudnnDestroy>;

CudnnHandle start_cudnn(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  cudnnStatus_t status = cudnnCreate(&handle);
  CudnnHandle owner{handle};
  if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN could not start: {}", cudnnGetErrorString(status));
  return owner;
}

class CudnnKernel final : public Kernel {
 public:
  CudnnKernel(cudnnHandle_t handle, CudnnPlan plan) : handle_(handle), plan_(std::move(plan)) {}

  void launch(const Arguments& arguments) const override {
    std::unordered_map<std::int64_t, void*> addresses;
    for (std::int64_t id = 1; const Place& place : plan_.places) addresses[id++] = place.in(arguments);
    frontend::error_t status = plan_.graph->execute(handle_, addresses, arguments.workspace);
    if (status.is_bad()) lose_device("cuDNN could not launch a kernel: {}", status.get_message());
  }

 private:
  cudnnHandle_t handle_;
  CudnnPlan plan_;
};

class Cudnn final : public Vendor {
 public:
  explicit Cudnn(cudaStream_t stream) : handle_(start_cudnn(stream)) {}

  std::unique_ptr<Kernel> prepare(const LibraryCall& library_call) override {
    CudnnPlan plan = planner_.plan(library_call);
    if (plan.graph) return std::make_unique<CudnnKernel>(handle_.get(), std::move(plan));
    if (!std::exchange(has_declined_, true)) {
      log::warning("a call that gives {} takes a slower path, since cuDNN declines it: {}",
                   to_string(library_call.core.call.output), plan.objection);
    }
    return nullptr;
  }

 private:
  CudnnHandle handle_;
  CudnnPlanner planner_{handle_.get()};
  bool has_declined_ = false;
};

}  // namespace

std::unique_ptr<Vendor> open_cudnn(cudaStream_t stream) { return std::make_unique<Cudnn>(stream); }

}  // namespace troupe::kernels::cuda
