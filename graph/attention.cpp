#include "graph/attention.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "graph/derivatives.h"
#include "graph/inspect.h"
#include "graph/rewrite.h"
#include "kernels/attention.h"

namespace troupe::graph {
namespace {

/// Between the models' [batch, heads, positions, size] and the kernels' order.
Value swap_heads(Value x) { return swap_axes(x, 1, 2); }

kernels::AttentionSizes sizes_of(Value call) {
  return {call.element(), call.input(0).shape(), call.input(2).shape()};
}

Value part_of(Value flat, std::size_t offset, const TensorType& type) {
  const auto first = static_cast<std::int64_t>(offset / byte_width(type.element));
  return reshape(slice(flat, 0, first, element_count(type.shape)), type.shape);
}

void require_attention(Value queries, Value keys, Value values) {
  const auto is_alike = [&](Value x) {
    return x.rank() == 4 && x.element() == queries.element() && x.size(0) == queries.size(0);
  };
  const bool suits = is_floating(queries.element()) && is_alike(queries) && is_alike(keys) &&
                     is_alike(values) && keys.size(1) == values.size(1) && keys.size(1) > 0 &&
                     queries.size(1) % keys.size(1) == 0 && keys.size(2) == values.size(2) &&
                     keys.size(3) == queries.size(3) && keys.size(3) > 0;
  if (!suits) {
    refuse("the queries {} cannot attend to the keys {} and the values {}", to_string(queries.type()),
           to_string(keys.type()), to_string(values.type()));
  }
}

/// A learned mask, such as a relative position bias, gets the gradient of the scores.
Value mask_derivative(Value y, Value dy) {
  const kernels::AttentionSizes sizes = sizes_of(y);
  const auto against = [&](Value rows, Value columns) {
    const Value stacked = reshape(swap_heads(widen(rows)), {sizes.batch, sizes.key_heads, -1, rows.size(3)});
    return reshape(matmul(stacked, transpose(widen(columns), {0, 2, 3, 1})),
                   {sizes.batch, sizes.heads, sizes.queries, sizes.keys});
  };
  const Value scores = against(y.input(0), y.input(1));
  const kernels::Attention& attention = *y.node().as<kernels::Attention>();
  const Value weights =
      y.builder().add(kernels::AttentionWeights{attention}, {scores, swap_heads(y.input(3))}, scores.type());
  Value gradient = against(dy, y.input(2));
  if (attention.dropout) {
    gradient = y.builder().add(kernels::AttentionDropout{*attention.dropout, dense_strides(scores.shape())},
                               {gradient, y.input(4)}, scores.type());
  }
  gradient = softmax_derivative(weights, gradient);
  return swap_heads(cast(gradient, y.input(3).element()));
}

}  // namespace

Value attention(Value queries, Value keys, Value values, AttentionOptions options) {
  require_attention(queries, keys, values);
  const std::int64_t key_count = keys.size(2);
  const TensorType type{queries.element(),
                        {queries.size(0), queries.size(2), queries.size(1), values.size(3)}};
  if (key_count == 0) return swap_heads(full(queries.builder(), type, 0));
  if (!(options.scale > 0)) queries = queries * std::exchange(options.scale, 1);
  if (options.diagonal) options.diagonal = std::max(*options.diagonal, -queries.size(2));
  if (options.diagonal >= key_count - 1) options.diagonal.reset();

  std::vector inputs{swap_heads(queries), swap_heads(keys), swap_heads(values)};
  if (options.mask) {
    const Value mask = additive_mask(*options.mask, type.element);
    inputs.push_back(
        swap_heads(broadcast_to(mask, {type.shape[0], type.shape[2], type.shape[1], key_count})));
  }
  if (options.dropout) inputs.push_back(random_key(queries.builder()));
  const kernels::Attention kind{.scale = options.scale,
                                .diagonal = options.diagonal,
                                .soft_cap = options.soft_cap,
                                .dropout = options.dropout};
  return swap_heads(queries.builder().add(kind, inputs, type));
}

Value additive_mask(Value mask, ElementType element) {
  if (mask.element() != ElementType::boolean) return cast(mask, element);
  return except_where(mask, scalar(mask.builder(), element, -INFINITY));
}

Value attention_derivative(Value y, std::size_t position, Value dy) {
  if (position == 3) return mask_derivative(y, dy);
  std::vector inputs = inputs_of(y);
  inputs.insert(inputs.begin() + 3, {y, dy});
  const kernels::AttentionSizes sizes = sizes_of(y);
  kernels::AttentionGradient gradient{*y.node().as<kernels::Attention>()};
  gradient.attention.keeps_statistics = true;
  // The three calls that this makes for one Attention are merged afterwards.
  return part_of(y.builder().add(gradient, inputs, sizes.gradients()), sizes.gradient_offset(position),
                 sizes.operand(position));
}

Graph keep_attention_statistics(Graph graph) {
  std::map<NodeIndex, std::optional<Value>> records;
  for (const Node& node : graph.nodes) {
    if (node.as<kernels::AttentionGradient>()) records.try_emplace(node.inputs[3]);
  }
  if (records.empty()) return graph;
  return Rewriter::apply(std::move(graph), [&](Rewriter& rewriter, Value old) -> std::optional<Value> {
    const auto record = records.find(old.index());
    if (record == records.end() && !old.node().as<kernels::AttentionGradient>()) return std::nullopt;
    std::vector<Value> inputs = rewriter.renewed_inputs(old);
    Builder& builder = inputs[0].builder();
    if (record == records.end()) {
      inputs[3] = records.at(old.node().inputs[3]).value();
      return builder.add(old.node().operation, inputs, old.type());
    }
    kernels::Attention keeping = *old.node().as<kernels::Attention>();
    keeping.keeps_statistics = true;
    return part_of(record->second.emplace(builder.add(keeping, inputs, sizes_of(old).record())), 0,
                   old.type());
  });
}

}  // namespace troupe::graph
