#include "kernels/cuda/library.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "base/elements.h"
#include "base/log.h"
#include "kernels/attention.h"
#include "kernels/contracts.h"
#include "kernels/cuda/launchers.h"
#include "kernels/cuda/library_calls/attention.h"
#include "kernels/cuda/library_calls/convolution.h"
#include "kernels/cuda/library_calls/query_blocks.h"
#include "kernels/cuda/library_calls/signed_product.h"
#include "kernels/cuda/library_calls/weight_panels.h"
#include "kernels/cuda/vendor.h"
#include "kernels/cuda/warm_up.h"
#include "kernels/plain_attention.h"
#include "memory/cuda/fast_paths.h"
#include "memory/cuda/gpu_stream.h"

namespace troupe::kernels::cuda {
namespace {

/// Copies a library call's constants from pinned memory, which a graph can do again.
struct Constants final : Kernel {
  void launch(const Arguments& arguments) const override {
    std::byte* const inputs[] = {numbers.get()};
    copy->launch({inputs, arguments.output});
  }

  memory::Allocation numbers;
  std::unique_ptr<Kernel> copy;
};

/// A kernel that knows whose it is.
class Dispatched final : public Kernel {
 public:
  Dispatched(std::unique_ptr<Kernel> kernel, Dispatch dispatch)
      : kernel_(std::move(kernel)), dispatch_(dispatch) {}

  void launch(const Arguments& arguments) const override { kernel_->launch(arguments); }
  Dispatch dispatch() const override { return dispatch_; }

 private:
  std::unique_ptr<Kernel> kernel_;
  Dispatch dispatch_;
};

/// Everything that decides a core's kernel.
std::vector<Shape> key_of(const LibraryCall& library_call) {
  const Call& call = library_call.core.call;
  std::vector<Shape> key{
      {static_cast<std::int64_t>(call.output.element), library_call.accumulates, call.allows_tf32,
       static_cast<std::int64_t>(library_call.library_workspace.count())},
      call.output.shape};
  for (const Operand& input : call.inputs)
    key.insert(key.end(),
               {input.shape, input.strides, {input.is_aligned, static_cast<std::int64_t>(input.element)}});
  if (const auto* product = std::get_if<MatMul>(&call.primitive); product && product->activation)
    key.push_back({static_cast<std::int64_t>(*product->activation)});
  if (const Attention* attention = attention_of(call)) {
    key.push_back({std::bit_cast<std::int64_t>(attention->scale), attention->diagonal.value_or(-1),
                   attention->keeps_statistics});
  }
  if (const auto* convolution = std::get_if<Convolution>(&call.primitive)) {
    const Window& window = convolution->window;
    key.insert(key.end(), {{static_cast<std::int64_t>(convolution->pass), convolution->groups},
                           window.strides,
                           window.dilations,
                           window.padding_before});
  }
  return key;
}

/// A vendor's kernels, each made once for all the layers that share it.
class Cores {
 public:
  Cores(std::unique_ptr<Vendor> (*open)(cudaStream_t), cudaStream_t stream) : open_(open), stream_(stream) {}

  std::shared_ptr<const Kernel> prepare(const LibraryCall& library_call) {
    std::vector<Shape> key = key_of(library_call);
    if (auto known = kernels_[key].lock()) return known;
    std::erase_if(kernels_, [](const auto& entry) { return entry.second.expired(); });

    // A library takes time and memory to start, and many models have no convolution.
    if (!vendor_) vendor_ = open_(stream_);
    std::shared_ptr<const Kernel> kernel = vendor_ ? vendor_->prepare(library_call) : nullptr;
    if (kernel) warm_up(*kernel, library_call, stream_);
    kernels_.emplace(std::move(key), kernel);
    return kernel;
  }

 private:
  std::unique_ptr<Vendor> (*open_)(cudaStream_t);
  cudaStream_t stream_;
  std::unique_ptr<Vendor> vendor_;
  std::map<std::vector<Shape>, std::weak_ptr<const Kernel>> kernels_;
};

class GpuLibrary final : public Library {
 public:
  GpuLibrary(memory::Backend& backend, cudaStream_t stream) : backend_(backend), stream_(stream) {}

  std::unique_ptr<Kernel> prepare(const Call& call) override {
    if (attention_of(call) != nullptr) return prepare_attention(call);
    if (const std::optional<WeightPanels> panels = WeightPanels::of(call)) return prepare_parts(*panels);
    if (const std::optional<SignedProduct> product = SignedProduct::of(call)) return prepare_parts(*product);
    if (!is_any_of<MatMul, Convolution>(call) || call.output.bytes() == Bytes{}) return prepare_own(call);
    auto kernel =
        is_any_of<MatMul>(call) ? prepare_product(call) : follow(convolution_library_call(call), cudnn_);
    return kernel ? std::move(kernel) : std::make_unique<Dispatched>(prepare_own(call), Dispatch::plain);
  }

 private:
  /// Null if cuBLASLt does not take it.
  std::unique_ptr<Kernel> prepare_product(const Call& call) {
    if (auto fast = is_fast_ ? follow(product_library_call(call, /*is_fast=*/true), cublas_) : nullptr)
      return fast;
    const std::optional<LibraryCall> library_call = product_library_call(call, /*is_fast=*/false);
    std::unique_ptr<Kernel> kernel = follow(library_call, cublas_);
    if (library_call && !kernel && !std::exchange(has_warned_, true)) {
      log::warning(
          "a product that gives {} takes a far slower kernel, since cuBLASLt has no algorithm for it",
          to_string(call.output));
    }
    return kernel;
  }

  std::unique_ptr<Kernel> prepare_parts(const PartList& list) {
    auto sequence = std::make_unique<Sequence>(list.room);
    Dispatch dispatch = Dispatch::vendor;
    for (const Part& part : list.parts) {
      std::unique_ptr<Kernel> kernel = prepare(part.call);
      if (kernel->dispatch() == Dispatch::plain) dispatch = Dispatch::plain;
      sequence->append(std::move(kernel), part);
    }
    return std::make_unique<Dispatched>(std::move(sequence), dispatch);
  }

  std::unique_ptr<Kernel> prepare_attention(const Call& call) {
    if (is_fast_) {
      if (const std::optional<QueryBlocks> blocks = QueryBlocks::of(call)) return prepare_parts(*blocks);
      if (auto fused = follow(attention_library_call(call), cudnn_)) return fused;
    }
    // The plain form widens its operands. TF32 holds 16-bit ones exactly, and gets them tensor cores.
    const bool allows_tf32 = call.allows_tf32 || (is_fast_ && byte_width(call.output.element) == 2);
    const auto prepare_part = [&](Call part) {
      part.allows_tf32 = allows_tf32;
      return prepare(part);
    };
    return std::make_unique<Dispatched>(prepare_plain_attention(call, prepare_part, plain_scores_max),
                                        Dispatch::plain);
  }

  std::unique_ptr<Kernel> prepare_constants(const std::vector<float>& numbers) const {
    const TensorType type{ElementType::float32, {std::ssize(numbers)}};
    auto constants = std::make_unique<Constants>();
    constants->numbers = backend_.allocate_staging(type.bytes());
    std::ranges::copy(std::as_bytes(std::span{numbers}), constants->numbers.get());
    constants->copy = prepare_own({Cast{}, {Operand::dense(type)}, type});
    return constants;
  }

  std::unique_ptr<Kernel> prepare_own(const Call& call) const {
    return prepare_portable(call, stream_, is_fast_ ? portable::Width::wide : portable::Width::narrow);
  }

  std::unique_ptr<Kernel> follow(const std::optional<LibraryCall>& library_call, Cores& cores) const {
    std::shared_ptr<const Kernel> core = library_call ? cores.prepare(*library_call) : nullptr;
    if (!core) return nullptr;
    auto sequence = std::make_unique<Sequence>();
    if (!library_call->constants.empty())
      sequence->append(prepare_constants(library_call->constants), {.output = library_call->constants_place});
    for (const Part& part : library_call->before) sequence->append(prepare_own(part.call), part);
    sequence->append(std::move(core), library_call->core);
    for (const Part& part : library_call->after) sequence->append(prepare_own(part.call), part);
    return std::make_unique<Dispatched>(std::move(sequence), Dispatch::vendor);
  }

  memory::Backend& backend_;
  cudaStream_t stream_;
  bool is_fast_ = memory::cuda::uses_fast_paths();
  bool has_warned_ = false;
  Cores cublas_{open_cublas, stream_};
  Cores cudnn_{open_cudnn, stream_};
};

}  // namespace

std::unique_ptr<Library> open_library(memory::Backend& backend, memory::Stream& stream) {
  return std::make_unique<GpuLibrary>(backend, memory::cuda::handle_of(stream));
}

}  // namespace troupe::kernels::cuda
