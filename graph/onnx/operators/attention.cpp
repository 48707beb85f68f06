// Attention and rotary position embeddings.

#include "graph/attention.h"

#include <cmath>

#include "graph/onnx/operators.h"
#include "graph/onnx/operators/heads.h"

namespace troupe::graph::importer {
namespace {

/// Gives [batch, heads, sequence, size], also for [batch, sequence, heads * size].
Value with_heads(const Call& call, Value x, std::string_view heads_attribute) {
  return x.rank() == 4 ? x : split_heads(x, call.integer(heads_attribute));
}

Value with_rank_of(Value given, Value x) { return given.rank() == 4 ? x : merge_heads(x); }

/// Which keys each query may see, going by positions alone.
std::optional<Value> visible_keys(const Call& call, Value scores) {
  const Value keys = iota(call.builder, scores.size(3));
  Value queries = unsqueeze(iota(call.builder, scores.size(2)), 1);
  std::optional<Value> visible;
  const auto narrow = [&](Value condition) { visible = visible ? *visible & condition : condition; };
  if (call.optional(6)) narrow(less(keys, along(call[6], 0, 4)));
  if (call.optional(4)) {
    queries = queries + call[4].size(2);
  } else if (call.optional(6)) {
    queries = queries + (along(call[6], 0, 4) - scores.size(2));
  }
  if (call.flag("is_causal")) narrow(less_equal(keys, queries));
  if (const auto left = call.integer("left_window_size", -1); left >= 0)
    narrow(less_equal(queries - keys, left));
  if (const auto right = call.integer("right_window_size", -1); right >= 0)
    narrow(less_equal(keys - queries, right));
  return visible;
}

/// The node's own mask, as numbers for all the keys.
std::optional<Value> given_bias(const Call& call, Value scores) {
  if (!call.optional(3)) return std::nullopt;
  const Value bias = additive_mask(call[3], scores.element());
  if (bias.rank() == 0 || bias.size(-1) == 1) return bias;
  const Shape shape = with_size(bias.shape(), bias.rank() - 1, scores.size(3));
  return pad(bias, scalar_like(scores, -INFINITY), shape, Shape(bias.rank()));
}

std::optional<Value> attention_bias(const Call& call, Value scores) {
  const std::optional<Value> bias = given_bias(call, scores);
  const std::optional<Value> visible = visible_keys(call, scores);
  return visible ? select(*visible, bias.value_or(scalar_like(scores, 0)), scalar_like(scores, -INFINITY))
                 : bias;
}

/// A causal mask need not be built, unless lengths or a window come with it.
AttentionOptions fused_options(const Call& call, Value scores, double scale) {
  const bool has_window =
      call.integer("left_window_size", -1) >= 0 || call.integer("right_window_size", -1) >= 0;
  const double cap = std::abs(call.real("softcap", 0));
  if (!call.flag("is_causal") || call.optional(6) || has_window)
    return {scale, attention_bias(call, scores), std::nullopt, cap};
  return {scale, given_bias(call, scores), call.optional(4) ? call[4].size(2) : 0, cap};
}

Value attention_weights(const Call& call, Value scores, std::optional<Value> bias) {
  const auto weigh = [&](Value x) {
    return cast(softmax(cast(x, call.element("softmax_precision", x.element())), -1), x.element());
  };
  if (!bias) return weigh(scores);
  if (!call.optional(3) && !call.optional(6) && !call.has("left_window_size")) return weigh(scores + *bias);
  // A query that may see no key gives zeros, and no NaN in either direction.
  const Value is_fully_masked =
      equal(reduce(Reduction::maximum, bias->rank() == 0 ? unsqueeze(*bias, 0) : *bias, {-1}), -INFINITY);
  return except_where(is_fully_masked, weigh(scores + except_where(is_fully_masked, *bias)));
}

Results attention(const Call& call) {
  const auto cached = [&](std::size_t input, std::size_t past) {
    const Value fresh = with_heads(call, call[input], "kv_num_heads");
    return call.optional(past) ? concat({call[past], fresh}, 2) : fresh;
  };
  const Value queries = with_heads(call, call[0], "q_num_heads");
  const Value keys = cached(1, 4);
  const Value values = cached(2, 5);
  const double scale = call.real("scale", 1 / std::sqrt(static_cast<double>(queries.size(3))));
  const double cap = call.real("softcap", 0);
  const bool wants_double = call.element("softmax_precision", ElementType::float32) == ElementType::float64;
  const bool is_fused = call.output_count < 4 && !wants_double;
  const auto operand = [&](Value x) { return is_fused ? x : widen(x); };
  const Value scores = grouped_product(operand(queries) * scale, swap_axes(operand(keys), 2, 3));
  if (is_fused)
    return {
        with_rank_of(call[0], graph::attention(queries, keys, values, fused_options(call, scores, scale))),
        keys, values};
  const Value capped = cap == 0 ? scores : tanh(scores / cap) * cap;
  const std::optional<Value> bias = attention_bias(call, scores);
  const Value weights = attention_weights(call, capped, bias);
  const std::vector stages{scores, capped, bias ? capped + *bias : capped, weights};
  const Value shown = stages[normalize_axis(call.integer("qk_matmul_output_mode", 0), std::ssize(stages))];
  return {with_rank_of(call[0], cast(grouped_product(weights, widen(values)), queries.element())), keys,
          values, cast(shown, queries.element())};
}

Results rotary_embedding(const Call& call) {
  const Value x = with_heads(call, call[0], "num_heads");
  const std::int64_t given = call.integer("rotary_embedding_dim", 0);
  const std::int64_t half = (given == 0 ? x.size(3) : given) / 2;
  const auto table = [&](std::size_t input) {
    return call.optional(3) ? gather(call[input], call[3], 0) : call[input];
  };
  return with_rank_of(call[0], rotate_pairs(x, table(1), table(2), half, call.flag("interleaved")));
}

constexpr Operator attention_table[] = {
    {"Attention", attention,
     "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision=element "
     "left_window_size right_window_size"},
    {"RotaryEmbedding", rotary_embedding, "interleaved num_heads rotary_embedding_dim", 1},
};

}  // namespace

std::span<const Operator> attention_operators() { return attention_table; }

}  // namespace troupe::graph::importer
