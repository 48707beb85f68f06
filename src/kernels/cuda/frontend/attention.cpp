// cuDNN's fused attention, through its front end. That header is very long, so nothing else includes it.
#include "kernels/cuda/recipes/attention.h"

#include <cudnn_frontend.h>

#include "base/errors.h"
#include "base/log.h"
#include "kernels/cuda/vendor.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Role = FusedAttention::Role;
using TensorHandle = std::shared_ptr<frontend::graph::Tensor_attributes>;

frontend::DataType_t frontend_type(ElementType element) {
  if (element == ElementType::float32) return frontend::DataType_t::FLOAT;
  return element == ElementType::float16 ? frontend::DataType_t::HALF : frontend::DataType_t::BFLOAT16;
}

class CudnnAttention final : public Kernel {
 public:
  CudnnAttention(cudnnHandle_t handle, const Call& core) : handle_(handle), attention_(core) {
    graph_.set_io_data_type(frontend_type(core.output.element))
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
    attention_.is_gradient() ? describe_gradient() : describe_forward();
  }

  /// Takes the heuristics' first plan that needs no more workspace, and compiles it.
  frontend::error_t choose_plan(Bytes workspace) {
    constexpr auto unsupported = frontend::error_code_t::GRAPH_NOT_SUPPORTED;
    if (!replays_safely()) return {unsupported, "a CUDA graph of it needs a cuDNN newer than 9.15.0"};
    const auto allowed = static_cast<std::int64_t>(workspace.count());
    std::int64_t needed = 0;
    frontend::error_t status = graph_.validate();
    if (status.is_good()) status = graph_.build_operation_graph(handle_);
    if (status.is_good()) status = graph_.create_execution_plans({frontend::HeurMode_t::A});
    if (status.is_good()) status = graph_.deselect_workspace_greater_than(allowed).check_support();
    if (status.is_good()) status = graph_.build_plans();
    if (status.is_good()) status = graph_.get_workspace_size(needed);
    if (needed > allowed)
      return {unsupported, fmt::format("it needs {} bytes of workspace, and has {}", needed, allowed)};
    return status;
  }

  void launch(const Arguments& arguments) const override {
    std::unordered_map<std::int64_t, void*> addresses;
    for (const auto& [role, tensor] : attention_.tensors)
      addresses[static_cast<std::int64_t>(role)] = tensor.place.in(arguments);
    frontend::error_t status = graph_.execute(handle_, addresses, arguments.workspace);
    if (status.is_bad()) fail("cuDNN could not attend: {}", status.get_message());
  }

 private:
  /// Up to that version, the front end pads a gradient's keys by lengths that it copies from a temporary on
  /// the host, which is gone when a graph replays the copy. And replays over many keys can fault unless they
  /// are causal.
  bool replays_safely() const {
    if (cudnnGetVersion() > 91500) return true;
    const std::int64_t keys = attention_.tensors.at(Role::keys).operand.shape[2];
    return (!attention_.is_gradient() || keys % 128 == 0) &&
           (keys <= 1024 || attention_.causal == FusedAttention::Corner::top_left);
  }

  void describe_forward() {
    const bool keeps_statistics = attention_.tensors.contains(Role::statistics);
    auto settings = settings_of<frontend::graph::SDPA_attributes>().set_generate_stats(keeps_statistics);
    const auto [result, statistics] =
        graph_.sdpa(input(Role::queries), input(Role::keys), input(Role::values), settings);
    describe(*result, Role::result).set_output(true);
    if (keeps_statistics) describe(*statistics, Role::statistics).set_output(true);
  }

  void describe_gradient() {
    auto settings =
        settings_of<frontend::graph::SDPA_backward_attributes>().set_deterministic_algorithm(true);
    const auto [queries, keys, values] = graph_.sdpa_backward(
        input(Role::queries), input(Role::keys), input(Role::values), input(Role::result),
        input(Role::result_gradient), input(Role::statistics), settings);
    describe(*queries, Role::queries_gradient).set_output(true);
    describe(*keys, Role::keys_gradient).set_output(true);
    describe(*values, Role::values_gradient).set_output(true);
  }

  template <class Settings>
  Settings settings_of() {
    Settings settings;
    settings.set_attn_scale(static_cast<float>(attention_.scale));
    if (attention_.tensors.contains(Role::bias)) settings.set_bias(input(Role::bias));
    if (attention_.causal) {
      settings.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          attention_.causal == FusedAttention::Corner::top_left
              ? frontend::DiagonalAlignment_t::TOP_LEFT
              : frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    return settings;
  }

  TensorHandle input(Role role) {
    frontend::graph::Tensor_attributes attributes;
    return graph_.tensor(describe(attributes, role));
  }

  frontend::graph::Tensor_attributes& describe(frontend::graph::Tensor_attributes& attributes,
                                               Role role) const {
    const Operand& operand = attention_.tensors.at(role).operand;
    return attributes.set_uid(static_cast<std::int64_t>(role))
        .set_data_type(frontend_type(operand.element))
        .set_dim(operand.shape)
        .set_stride(operand.strides);
  }

  cudnnHandle_t handle_;
  FusedAttention attention_;
  frontend::graph::Graph graph_;
};

class CudnnFrontend final : public Vendor {
 public:
  explicit CudnnFrontend(cudaStream_t stream) {
    cudnnHandle_t handle = nullptr;
    cudnnStatus_t status = cudnnCreate(&handle);
    handle_.reset(handle);
    if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(handle, stream);
    if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN could not start: {}", cudnnGetErrorString(status));
  }

  std::unique_ptr<Kernel> prepare(const Recipe& recipe) override {
    auto attention = std::make_unique<CudnnAttention>(handle_.get(), recipe.core.call);
    frontend::error_t status = attention->choose_plan(recipe.library_workspace);
    if (status.is_good()) return attention;
    if (!std::exchange(has_declined_, true))
      log::warning("attention takes a slower path, since cuDNN declines it: {}", status.get_message());
    return nullptr;
  }

 private:
  memory::cuda::Owned<cudnnHandle_t, cudnnDestroy> handle_;
  bool has_declined_ = false;
};

}  // namespace

std::unique_ptr<Vendor> open_fused_attention(cudaStream_t stream) {
  return std::make_unique<CudnnFrontend>(stream);
}

}  // namespace troupe::kernels::cuda
