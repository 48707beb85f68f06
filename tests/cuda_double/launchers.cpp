// Stands in for kernels/cuda/launchers.cu: the same functors, in plain loops, when their stream gets to them.
#include "kernels/cuda/launchers.h"

#include "base/elements.h"
#include "cuda_double/machine.h"
#include "kernels/contracts.h"
#include "kernels/host/loops.h"
#include "kernels/portable/plan.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

using cuda_double::Machine;
using cuda_double::require;

/// A graph may outlast the kernel that was captured into it, so launches share this.
class LateCall : public std::enable_shared_from_this<LateCall> {
 public:
  LateCall(const Call& call, cudaStream_t stream, portable::Width width)
      : call_(call),
        stream_(stream),
        workspace_(portable::workspace_bytes(call)),
        kernel_count_(portable::plan(call, 1, width).size()),
        loops_(host::prepare_loops(call, host::Threads{1}, width)) {}

  void launch(const Arguments& given) const {
    const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.require_current(stream_);
      const auto inputs = std::make_shared<std::vector<std::byte*>>(given.inputs.begin(), given.inputs.end());
      Arguments arguments = given;
      arguments.inputs = *inputs;
      const auto launch = [&machine, self = shared_from_this(), inputs, arguments](cudaStream_t target) {
        self->check_arguments(machine, arguments);
        const bool crashes = machine.fails(cuda_double::Call::kernel);
        machine.compute(target, [&gpu = machine.gpu(target->gpu), crashes, self, inputs, arguments] {
          gpu.lost = crashes;
          self->loops_->launch(arguments);
        });
      };
      machine.submit(stream_, operand_bytes(), launch, kernel_count_);
    });
    memory::cuda::check(status, "launch a kernel");
  }

 private:
  std::size_t operand_bytes() const {
    std::size_t bytes = call_.output.bytes().count();
    for (const auto& [element, shape, strides, is_aligned] : call_.inputs) {
      std::size_t distinct = byte_width(element);
      for (std::size_t axis = 0; axis < shape.size(); ++axis)
        distinct *= strides[axis] != 0 ? shape[axis] : 1;
      bytes += distinct;
    }
    return bytes;
  }

  void check_arguments(Machine& machine, const Arguments& arguments) const {
    require(arguments.inputs.size() == call_.inputs.size(), "a kernel is given the wrong number of inputs");
    for (std::size_t input = 0; input < call_.inputs.size(); ++input) {
      check_operand(machine, call_.inputs[input], arguments.inputs[input],
                    byte_width(call_.inputs[input].element));
    }
    check_operand(machine, Operand::dense(call_.output), arguments.output,
                  is_any_of<Cast>(call_) ? byte_width(call_.output.element) : memory::alignment);
    if (workspace_ > Bytes{}) machine.require_device_memory(stream_, arguments.workspace, workspace_.count());
    const bool indexes = is_any_of<Gather, Scatter, LogLikelihood, LogLikelihoodGradient>(call_);
    require(!indexes || machine.is_pinned(arguments.fault, sizeof(Fault)),
            "a Fault is not in staging memory");
  }

  void check_operand(Machine& machine, const Operand& operand, std::byte* first,
                     std::size_t alignment) const {
    if (element_count(operand.shape) == 0) return;
    const auto width = static_cast<std::int64_t>(byte_width(operand.element));
    std::int64_t lowest = 0;
    std::int64_t highest = 0;
    for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
      (operand.strides[axis] < 0 ? lowest : highest) +=
          (operand.shape[axis] - 1) * operand.strides[axis] * width;
    }
    machine.require_reachable(stream_, first + lowest, highest - lowest + width);
    cuda_double::require_aligned(first, operand.is_aligned ? vector_alignment : alignment);
  }

  Call call_;
  cudaStream_t stream_;
  Bytes workspace_;
  std::size_t kernel_count_;
  std::unique_ptr<Kernel> loops_;
};

class LateKernel final : public Kernel {
 public:
  explicit LateKernel(std::shared_ptr<const LateCall> call) : call_(std::move(call)) {}

  void launch(const Arguments& arguments) const override { call_->launch(arguments); }

 private:
  std::shared_ptr<const LateCall> call_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_portable(const Call& call, cudaStream_t stream, portable::Width width) {
  const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
    machine.require_current(stream);
    machine.may_synchronize("loading a kernel");
  });
  memory::cuda::check(status, "load a kernel");
  return std::make_unique<LateKernel>(std::make_shared<LateCall>(call, stream, width));
}

}  // namespace troupe::kernels::cuda
