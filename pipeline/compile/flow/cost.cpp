#include "pipeline/compile/flow/cost.h"

#include "base/elements.h"
#include "graph/inspect.h"
#include "kernels/attention.h"
#include "kernels/contracts.h"
#include "kernels/pages.h"
#include "kernels/routine.h"
#include "pipeline/compile/flow/gpu_models.h"

namespace troupe::pipeline {
namespace {

/// A broadcast axis is read once, and then comes from the cache.
double distinct_bytes(const kernels::Operand& operand) {
  auto bytes = static_cast<double>(byte_width(operand.element));
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    if (operand.strides[axis] != 0) bytes *= static_cast<double>(operand.shape[axis]);
  }
  return bytes;
}

double elements_in(const Shape& shape) { return static_cast<double>(element_count(shape)); }

/// The gradient finds the scores again, and so makes five products of the forward pass's two.
double attention_multiply_adds(const kernels::Call& call, const kernels::Attention& attention) {
  const kernels::AttentionSizes sizes{call};
  const std::int64_t seen_by_middle_query = std::clamp<std::int64_t>(
      attention.diagonal.value_or(sizes.keys) + sizes.queries / 2 + 1, 1, sizes.keys);
  const bool is_forward = std::holds_alternative<kernels::Attention>(call.primitive);
  const std::int64_t depth =
      is_forward ? sizes.key_size + sizes.value_size : 3 * sizes.key_size + 2 * sizes.value_size;
  return elements_in({sizes.batch, sizes.heads, sizes.queries}) * elements_in({seen_by_middle_query, depth});
}

/// How long the sequences are is not known, so this takes a usual length.
Cost paged_attention_cost(const kernels::Call& call) {
  constexpr std::int64_t usual_length = 256;
  const kernels::PageLayout layout = kernels::PageLayout::of(call);
  const Shape& tables = call.inputs[4].shape;
  const std::int64_t window = std::get<kernels::PagedAttention>(call.primitive).window;
  const std::int64_t keys =
      std::min({usual_length, tables[1] * kernels::page_tokens / 2, window > 0 ? window : usual_length});
  const double for_each_head = elements_in({keys, layout.key_size + layout.value_size});
  return {2 * for_each_head * elements_in({call.output.shape[0], call.output.shape[1]}),
          for_each_head * elements_in({tables[0], layout.key_heads}) *
              static_cast<double>(byte_width(call.output.element)),
          1};
}

double multiply_adds(const kernels::Call& call) {
  if (const auto* product = std::get_if<kernels::QuantizedMatMul>(&call.primitive)) {
    constexpr double int8_speedup = 3;
    return elements_in(call.output.shape) * static_cast<double>(call.inputs[0].shape[1]) /
           (product->may_round_left ? int8_speedup : 1);
  }
  if (kernels::is_any_of<kernels::IntegerMatMul>(call)) {
    constexpr double least_speedup = 2;
    return elements_in(call.output.shape) * static_cast<double>(call.inputs[0].shape.back()) / least_speedup;
  }
  if (const auto* attention = kernels::attention_of(call)) return attention_multiply_adds(call, *attention);
  if (call.routine) return call.routine->operations / 2;
  if (std::holds_alternative<kernels::MatMul>(call.primitive)) {
    return elements_in(call.output.shape) * static_cast<double>(call.inputs[0].shape.back());
  }
  if (std::holds_alternative<kernels::GroupedMatMul>(call.primitive))
    return elements_in(call.inputs[0].shape) * static_cast<double>(call.output.shape.back());
  if (!std::holds_alternative<kernels::Convolution>(call.primitive)) return 0;
  const auto [image, weights, result] = kernels::shapes_of(call);
  return elements_in(result) * elements_in({weights.begin() + 1, weights.end()});
}

/// A grouped product reads at most one matrix for each row.
double share_read(const kernels::Call& call, const kernels::Operand& input) {
  if (!std::holds_alternative<kernels::GroupedMatMul>(call.primitive) || input.shape.size() != 3 ||
      input.shape[0] == 0)
    return 1;
  return std::min(static_cast<double>(call.inputs[0].shape[0]) / static_cast<double>(input.shape[0]), 1.0);
}

}  // namespace

Cost cost_of(const kernels::Call& call) {
  if (kernels::is_any_of<kernels::PagedAttention>(call)) return paged_attention_cost(call);
  const auto written = static_cast<double>(call.output.bytes().count());
  Cost cost{.matrix_operations = 2 * multiply_adds(call), .bytes_moved = written, .launches = 1};
  if (graph::is_half(call.inputs.empty() ? call.output.element : call.inputs[0].element) && !call.routine)
    cost.half_operations = cost.matrix_operations;
  // Gathers and scatters touch only the rows that they are told to, however large the table.
  if (std::holds_alternative<kernels::Gather>(call.primitive)) {
    cost.bytes_moved += written;
  } else if (std::holds_alternative<kernels::Scatter>(call.primitive)) {
    cost.bytes_moved = 3 * distinct_bytes(call.inputs[2]);
  } else if (std::holds_alternative<kernels::StorePages>(call.primitive)) {
    cost.bytes_moved = 2 * (distinct_bytes(call.inputs[0]) + distinct_bytes(call.inputs[1]));
  } else {
    for (const kernels::Operand& input : call.inputs)
      cost.bytes_moved += distinct_bytes(input) * share_read(call, input);
  }
  return cost;
}

Speed Speed::of(const Device& device) {
  if (device.kind == DeviceKind::cuda) return default_gpu().speed(true);
  const double threads = std::max(device.threads, 1);
  return {100e9 * threads, 20e9 * threads, 1e-6, {10e9, 20e-6}};
}

}  // namespace troupe::pipeline
