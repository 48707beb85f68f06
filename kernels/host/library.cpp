#include "kernels/host/library.h"

#include <utility>
#include <vector>

#include "kernels/contracts.h"
#include "kernels/epilogue.h"
#include "kernels/host/loops.h"
#include "kernels/host/packing.h"
#include "kernels/host/tuned.h"
#include "kernels/portable/plan.h"

namespace troupe::kernels::host {
namespace {

/// A kernel that knows no epilogue, and the passes over its output that make up for that.
class FinishedKernel final : public TunedKernel {
 public:
  FinishedKernel(std::unique_ptr<TunedKernel> core, std::vector<Call> epilogue, Threads threads)
      : TunedKernel(threads), core_(std::move(core)), epilogue_(std::move(epilogue)) {}

  Bytes workspace() const override { return core_->workspace(); }

  void compile() override {
    core_->compile();
    for (const Call& finish : epilogue_) passes_.push_back(HostLibrary{threads_}.prepare(finish));
  }

  void launch(const Arguments& arguments) const override {
    const bool has_addend = arguments.inputs.size() > convolution_addend;
    Arguments core = arguments;
    if (has_addend) core.inputs = core.inputs.first(convolution_addend);
    core_->launch(core);
    std::byte* const inputs[] = {arguments.output, has_addend ? arguments.inputs.back() : nullptr};
    for (std::size_t i = 0; i < passes_.size(); ++i)
      passes_[i]->launch({{inputs, epilogue_[i].inputs.size()}, arguments.output});
  }

 private:
  std::unique_ptr<TunedKernel> core_;
  std::vector<Call> epilogue_;
  std::vector<std::unique_ptr<Kernel>> passes_;
};

std::unique_ptr<TunedKernel> tune(const Call& call, Threads threads, bool is_packed = false) {
  if (element_count(call.output.shape) == 0) return nullptr;
  if (auto kernel = is_any_of<Convolution>(call) ? tune_plain_convolution(call, threads) : nullptr)
    return kernel;
  if (std::vector<Call> epilogue = epilogue_of(call); !epilogue.empty()) {
    std::unique_ptr<TunedKernel> core = tune(without_epilogue(call), threads, is_packed);
    return core ? std::make_unique<FinishedKernel>(std::move(core), std::move(epilogue), threads) : nullptr;
  }
  const bool is_copy = is_any_of<Cast>(call) && call.inputs[0].element == call.output.element;
  if (is_copy || is_any_of<Pad, Concat, Gather, Scatter>(call)) return tune_move(call, threads);
  if (is_any_of<Unary, Binary, Select, Cast, Chain>(call)) return tune_elementwise(call, threads);
  if (is_any_of<SampleToken>(call)) return tune_sampling(call, threads);
  if (const auto* product = std::get_if<IntegerMatMul>(&call.primitive))
    return product->step == IntegerMatMul::Step::whole ? tune_product(call, threads, false) : nullptr;
  if (!is_single(call.output.element)) return nullptr;
  if (is_any_of<StorePages, PagedAttention>(call)) return tune_pages(call, threads);
  if (is_any_of<QuantizedMatMul>(call)) return tune_quantized_product(call, threads);
  if (is_any_of<Softmax, Normalize, LogLikelihood>(call) ||
      is_any_of<SoftmaxGradient, NormalizeGradient, LogLikelihoodGradient>(call))
    return tune_rows(call, threads);
  if (is_any_of<Attention, AttentionGradient>(call)) return tune_attention(call, threads);
  if (is_any_of<Reduce>(call)) return tune_reduce(call, threads);
  if (is_any_of<MatMul>(call)) return tune_product(call, threads, is_packed);
  if (is_any_of<GroupedMatMul>(call)) return tune_grouped_product(call, threads);
  if (is_any_of<Convolution>(call)) return tune_convolution(call, threads);
  if (is_any_of<Pool>(call)) return tune_pool(call, threads);
  if (is_any_of<Dequantize>(call)) return tune_dequantize(call, threads);
  if (is_any_of<Update>(call)) return tune_update(call, threads);
  return nullptr;
}

}  // namespace

std::unique_ptr<Kernel> HostLibrary::prepare(const Call& call) {
  std::unique_ptr<TunedKernel> kernel = tune(call, threads_);
  if (!kernel) return prepare_loops(call, threads_);
  kernel->compile();
  return kernel;
}

std::unique_ptr<Kernel> prepare_packed(const Call& call, const Device& device) {
  std::unique_ptr<TunedKernel> kernel = tune(call, Threads{device.threads}, true);
  kernel->compile();
  return kernel;
}

Bytes workspace_bytes(const Call& call, Threads threads) {
  const std::unique_ptr<TunedKernel> kernel = tune(call, threads);
  return kernel ? kernel->workspace() : portable::workspace_bytes(call);
}

}  // namespace troupe::kernels::host
