#include "kernels/cuda/frontend/planner.h"

#include "base/errors.h"
#include "kernels/cuda/frontend/graphs.h"
#include "kernels/cuda/library_calls/attention.h"

namespace troupe::kernels::cuda {
namespace {

/// Up to that version, the front end pads a gradient's keys by lengths that it copies from a temporary on the
/// host, which is gone when a graph replays the copy. And replays over many keys can fault unless they are
/// causal.
bool replays_safely(const Call& core) {
  if (attention_of(core) == nullptr || cudnnGetVersion() > 91500) return true;
  const FusedAttention attention{core};
  const std::int64_t keys = AttentionSizes{core}.keys;
  return (!attention.is_gradient() || keys % attention_tile == 0) &&
         (keys <= 1024 || attention.causal == FusedAttention::Corner::top_left);
}

/// Leaves convolutions that repeat bit for bit, and are as accurate as a matrix product.
std::vector<frontend::NumericalNote_t> unwanted_convolutions(const Call& core) {
  using enum frontend::NumericalNote_t;
  std::vector notes{NONDETERMINISTIC, WINOGRAD, FFT, DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION};
  if (core.output.element == ElementType::float32 && !core.allows_tf32) notes.push_back(TENSOR_CORE);
  return notes;
}

/// All of a forward attention but its lengths and its batch size.
Shape form_of(const Call& core) {
  const AttentionSizes sizes{core};
  const FusedAttention attention{core};
  Shape key{static_cast<std::int64_t>(sizes.element),
            sizes.heads,
            sizes.key_heads,
            sizes.key_size,
            sizes.value_size,
            attention.causal ? static_cast<std::int64_t>(*attention.causal) : -1,
            sizes.queries == 1};
  for (const auto& [role, tensor] : attention.tensors) {
    const Shape& shape = tensor.operand.shape;
    key.insert(key.end(), {static_cast<std::int64_t>(role), shape[0] == 1, shape[1] == 1});
  }
  return key;
}

}  // namespace

CudnnPlanner::CudnnPlanner(std::string_view properties, int architecture)
    : properties_(std::make_shared<frontend::DeviceProperties>()), architecture_(architecture) {
  frontend::error_t status = properties_->deserialize({properties.begin(), properties.end()});
  if (status.is_bad()) fail("cuDNN could not read a GPU's properties: {}", status.get_message());
}

// Without a kernel cache, each new length is compiled anew. But a cache tells kernels apart by less than is
// compiled into them: it would give heads of 128 the kernel for heads of 64. So each form has its own, for
// each way that the lengths fill tiles, and for each number of splits of a single query's keys.
CudnnPlan CudnnPlanner::plan(const LibraryCall& library_call) {
  const Call& core = library_call.core.call;
  if (!replays_safely(core)) return {.objection = "a CUDA graph of it needs a cuDNN newer than 9.15.0"};
  // cuDNN's gradient declines dynamic shapes, which a cache needs.
  if (!std::holds_alternative<Attention>(core.primitive) || cudnnGetVersion() < 90500)
    return build(library_call, nullptr);

  const AttentionSizes sizes{core};
  Shape key = form_of(core);
  if (sizes.queries == 1) {
    // Only the workspace shows the splits. This plan never runs, so any cached kernel will do.
    const Bytes workspace = build(library_call, cache_for(key)).workspace;
    key.insert(key.end(), {sizes.batch, static_cast<std::int64_t>(workspace.count())});
  }
  for (const std::int64_t tile : {32, 64, 128, 256})
    key.insert(key.end(), {sizes.queries % tile == 0, sizes.keys % tile == 0});
  return build(library_call, cache_for(key));
}

std::shared_ptr<frontend::KernelCache> CudnnPlanner::cache_for(const Shape& key) {
  std::shared_ptr<frontend::KernelCache>& cache = caches_[key];
  if (!cache) cache = std::make_shared<frontend::KernelCache>();
  return cache;
}

CudnnPlan CudnnPlanner::build(const LibraryCall& library_call,
                              const std::shared_ptr<frontend::KernelCache>& cache) const {
  const Call& core = library_call.core.call;
  auto graph = std::make_shared<frontend::graph::Graph>();
  if (properties_) graph->set_device_properties(properties_).set_sm_version(architecture_);
  if (cache) graph->set_dynamic_shape_enabled(true).set_kernel_cache(cache);
  std::vector<Place> places = describe_core(core, *graph);

  const bool is_convolution = std::holds_alternative<Convolution>(core.primitive);
  std::vector modes{frontend::HeurMode_t::A};
  if (is_convolution) modes.push_back(frontend::HeurMode_t::FALLBACK);
  const auto allowed = static_cast<std::int64_t>(library_call.library_workspace.count());
  std::int64_t needed = 0;
  frontend::error_t status = graph->validate();
  if (status.is_good()) status = graph->build_operation_graph(handle_);
  if (status.is_good()) status = graph->create_execution_plans(modes);
  if (status.is_good() && is_convolution) graph->deselect_numeric_notes(unwanted_convolutions(core));
  if (status.is_good()) status = graph->deselect_workspace_greater_than(allowed).check_support();
  if (status.is_good()) status = graph->build_plans();
  if (status.is_good()) status = graph->get_workspace_size(needed);
  if (status.is_bad()) return {.objection = status.get_message()};
  if (needed > allowed)
    return {.objection = fmt::format("it needs {} bytes of workspace, and has {}", needed, allowed)};
  return {std::move(graph), {}, std::move(places), Bytes(needed)};
}

}  // namespace troupe::kernels::cuda
