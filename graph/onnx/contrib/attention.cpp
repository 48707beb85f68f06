// ONNX Runtime's attention operators. Queries, keys and values become [batch, heads, sequence, size].

#include "graph/attention.h"

#include <algorithm>
#include <cmath>

#include "graph/onnx/contrib/contrib.h"
#include "graph/onnx/operators/heads.h"

namespace troupe::graph::importer {
namespace {

struct Heads {
  Value queries;
  Value keys;
  Value values;
};

/// What changes the scores besides their scale. Each query sees one key at least.
struct Scoring {
  std::optional<Value> bias;
  std::optional<std::int64_t> diagonal;  ///< Query i sees the keys up to i + diagonal.
  double cap = 0;
  std::optional<Value> sink;  ///< A score for each head, whose weight goes to no value.
};

/// Positions are compared as floats, which have the faster kernels and are exact up to 2^24.
Value places(Builder& builder, std::int64_t count, std::int64_t axis) {
  return along(iota(builder, count, ElementType::float32), axis, 4);
}

/// The fused operation has no sinks.
Value attend_in_steps(const Heads& heads, double scale, const Scoring& scoring) {
  Value scores = grouped_product(widen(heads.queries) * scale, swap_axes(widen(heads.keys), 2, 3));
  if (scoring.cap > 0) scores = tanh(scores / scoring.cap) * scoring.cap;
  scores = plus_optional(scores, widen_optional(scoring.bias));
  const std::int64_t keys = scores.size(3);
  if (scoring.diagonal) {
    const Value newest = places(scores.builder(), scores.size(2), 2) + *scoring.diagonal;
    scores =
        select(less_equal(places(scores.builder(), keys, 3), newest), scores, scalar_like(scores, -INFINITY));
  }
  scores =
      concat({scores, broadcast_to(along(widen(*scoring.sink), 1, 4), joined(sizes(scores, 0, 3), {1}))}, 3);
  return cast(grouped_product(slice(softmax(scores, 3), 3, 0, keys), widen(heads.values)),
              heads.queries.element());
}

Value attend(const Call& call, const Heads& heads, const Scoring& scoring) {
  const double given = call.real("scale", 0);
  const double scale = given != 0 ? given : 1 / std::sqrt(static_cast<double>(heads.queries.size(3)));
  if (scoring.sink) return merge_heads(attend_in_steps(heads, scale, scoring));
  return merge_heads(graph::attention(heads.queries, heads.keys, heads.values,
                                      {scale, scoring.bias, scoring.diagonal, std::max(scoring.cap, 0.0)}));
}

Value for_each_row(Value list) { return along(cast(list, ElementType::float32), 0, 4); }

/// The keys that are not padding, from a mask or from where each row ends and perhaps starts.
Value unpadded_keys(Value mask, std::int64_t rows, std::int64_t keys) {
  if (mask.rank() == 2) return less(0, unsqueeze(unsqueeze(mask, 1), 1));
  if (mask.rank() == 3) return less(0, unsqueeze(mask, 1));
  if (mask.rank() != 1 || (mask.count() != rows && mask.count() != 2 * rows))
    refuse("troupe does not support a mask of the shape {} for {} rows", to_string(mask.shape()), rows);
  const Value key = places(mask.builder(), keys, 3);
  const Value before_end = less(key, for_each_row(slice(mask, 0, 0, rows)));
  return mask.count() == rows ? before_end
                              : before_end & less_equal(for_each_row(slice(mask, 0, rows, rows)), key);
}

/// For Attention and MultiHeadAttention. The first `past` keys come from the cache.
Value attend_with_mask(const Call& call, const Heads& heads, std::int64_t past, std::optional<Value> mask,
                       std::optional<Value> bias) {
  const std::int64_t keys = heads.keys.size(2);
  Scoring scoring{bias};
  if (mask) {
    const Value filter = scalar_like(heads.queries, call.real("mask_filter_value", -10000));
    const Value unpadded = unpadded_keys(*mask, heads.queries.size(0), keys);
    scoring.bias = plus_optional(select(unpadded, scalar_like(filter, 0), filter), bias);
  }
  if (call.flag("unidirectional") && heads.queries.size(2) > 1) scoring.diagonal = past;
  return attend(call, heads, scoring);
}

Heads after_past(const Heads& fresh, Value keys, Value values) {
  return {fresh.queries, concat({keys, fresh.keys}, 2), concat({values, fresh.values}, 2)};
}

Results projected_attention(const Call& call) {
  refuse_inputs(call, {{6, "past_sequence_length"}});
  const Value all = matmul(call[0], call[1], call.optional(2));
  const Shape widths =
      call.has("qkv_hidden_sizes") ? call.integers("qkv_hidden_sizes") : Shape(3, all.size(-1) / 3);
  require_count("qkv_hidden_sizes", widths.size(), 3);
  std::int64_t taken = 0;
  const auto take = [&](std::int64_t width) {
    const Value part = slice(all, -1, taken, width);
    taken += width;
    return split_heads(part, call.integer("num_heads"));
  };
  Heads heads{take(widths[0]), take(widths[1]), take(widths[2])};
  if (taken != all.size(-1))
    refuse("the weights {} do not divide into queries, keys and values", to_string(call[1].shape()));
  if (const std::optional<Value> past = call.optional(4)) {
    const std::vector<Value> sides = chunks(*past, 0, 2);
    heads = after_past(heads, squeeze(sides[0], 0), squeeze(sides[1], 0));
  }
  const std::int64_t past = heads.keys.size(2) - heads.queries.size(2);
  const Value output = attend_with_mask(call, heads, past, call.optional(3), call.optional(5));
  if (call.output_count == 1) return output;
  return {output, concat({unsqueeze(heads.keys, 0), unsqueeze(heads.values, 0)}, 0)};
}

/// The three may come apart, all packed in the first input, or the last two packed in the second.
Heads multi_head_inputs(const Call& call) {
  const std::int64_t count = call.integer("num_heads");
  std::vector<Value> parts;
  while (parts.size() < 3) {
    const Value x = call[parts.size()];
    if (x.rank() != 5) {
      parts.push_back(x.rank() == 4 ? x : split_heads(x, count));
      continue;
    }
    for (const Value part : chunks(x, 3, 3 - std::ssize(parts)))
      parts.push_back(swap_axes(squeeze(part, 3), 1, 2));
  }
  // Keys and values that come with heads were cached, so they have their bias already.
  const bool is_cached = call.optional(1) && call[1].rank() == 4;
  std::int64_t taken = 0;
  for (std::size_t part = 0; call.optional(3) && part < (is_cached ? 1 : 3); ++part) {
    const std::int64_t size = parts[part].size(3);
    const std::int64_t width = parts[part].size(1) * size;
    parts[part] = parts[part] + reshape(slice(call[3], 0, taken, width), {parts[part].size(1), 1, size});
    taken += width;
  }
  return {parts[0], parts[1], parts[2]};
}

Results multi_head_attention(const Call& call) {
  refuse_inputs(call, {{8, "past_sequence_length"}, {9, "cache_indirection"}});
  Heads heads = multi_head_inputs(call);
  const std::int64_t past = call.optional(6) ? call[6].size(2) : 0;
  if (call.optional(6)) heads = after_past(heads, call[6], call[7]);
  return {attend_with_mask(call, heads, past, call.optional(4), call.optional(5)), heads.keys, heads.values};
}

Value rotate_at(Value x, Value positions, Value cosines, Value sines, bool interleaved) {
  require_rank(cosines, 2, 2);
  return rotate_pairs(x, gather(cosines, positions, 0), gather(sines, positions, 0), cosines.size(1),
                      interleaved);
}

/// [1, count], from the one number in `first`.
Value positions_from(Value first, std::int64_t count) {
  return iota(first.builder(), count) + reshape(cast(first, ElementType::int64), {1, 1});
}

Results cached_rotary_embedding(const Call& call) {
  require_rank(call[0], 3, 4);
  const std::int64_t turned = 2 * checked_extent("the width of the tables", call[2].size(-1), 1);
  const std::int64_t given = call.integer("rotary_embedding_dim", 0);
  if (given != 0 && given != turned)
    refuse("the tables {} do not turn {} elements", to_string(call[2].shape()), given);
  const Value x = call[0].rank() == 4 ? call[0]
                                      : split_heads(call[0], given != 0 ? call.integer("num_heads")
                                                                        : call[0].size(2) / turned);
  const Value positions = call[1].rank() < 2 ? positions_from(call[1], x.size(2)) : call[1];
  const Value y = rotate_at(x, positions, call[2], call[3], call.flag("interleaved"));
  return call[0].rank() == 4 ? y : merge_heads(y);
}

/// Each row has its own number of tokens in the cache, at the start of an axis that may be longer.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(const Call& call)
      : call_(call),
        count_(call[0].size(1)),
        total_(checked_extent("total_sequence_length", integer_of(call[6]), count_)),
        room_(call.optional(3) ? call[3].size(2) : 0),
        lasts_(reshape(cast(call[5], ElementType::int64), {call[0].size(0), 1})),
        starts_(is_prompt() ? full(call.builder, {ElementType::int64, {1, 1}}, 0) : checked_starts()) {}

  Results lower() const {
    Heads fresh = inputs();
    if (call_.flag("do_rotary")) fresh = {rotated(fresh.queries), rotated(fresh.keys), fresh.values};
    const Value keys = stored_after(3, fresh.keys);
    const Value values = stored_after(4, fresh.values);
    const Heads seen =
        is_prompt() ? fresh : Heads{fresh.queries, slice(keys, 2, 0, total_), slice(values, 2, 0, total_)};
    return {attend(call_, seen, scoring()), keys, values};
  }

 private:
  /// Nothing is cached yet, whatever the cache holds, and rows may be padded at the end.
  bool is_prompt() const { return count_ == total_; }

  /// Looking them up reports a row that claims more tokens than the cache has, or fewer than the new ones.
  Value checked_starts() const {
    const Value possible = unsqueeze(iota(call_.builder, std::min(room_, total_ - count_) + 1), 0);
    return gather_elements(possible, lasts_ + (1 - count_), 1, false);
  }

  Heads inputs() const {
    const std::int64_t heads = checked_extent("num_heads", call_.integer("num_heads"), 1);
    const std::int64_t shared = checked_extent("kv_num_heads", call_.integer("kv_num_heads"), 1);
    if (heads % shared != 0) refuse("{} heads do not divide among {} key heads", heads, shared);
    if (!call_.optional(1)) {
      const Value all = split_heads(call_[0], heads + 2 * shared);
      return {slice(all, 1, 0, heads), slice(all, 1, heads, shared), slice(all, 1, heads + shared, shared)};
    }
    if (call_[1].size(1) != count_) refuse("expected {} new keys, got {}", count_, call_[1].size(1));
    return {split_heads(call_[0], heads), split_heads(call_[1], shared), split_heads(call_[2], shared)};
  }

  Value rotated(Value x) const {
    const std::optional<Value> given = call_.optional(9);
    // Of a prompt's positions only the very first counts.
    const Value positions = !given        ? starts_ + iota(call_.builder, count_)
                            : is_prompt() ? positions_from(slice(slice(*given, 0, 0, 1), 1, 0, 1), count_)
                                          : *given;
    return rotate_at(x, positions, call_[7], call_[8], call_.flag("rotary_interleaved"));
  }

  /// Each row's cached tokens, its new ones, and then zeros.
  Value stored_after(std::size_t input, Value fresh) const {
    const Value zero = scalar_like(fresh, 0);
    const std::int64_t length = std::max(total_, room_);
    const auto of_length = [&](std::int64_t size) { return with_size(fresh.shape(), 2, size); };
    if (is_prompt()) return pad(fresh, zero, of_length(length), Shape(4));
    const Value past = room_ > 0 ? call_[input] : broadcast_to(zero, of_length(0));
    const Value place = iota(call_.builder, length);
    const Value source = select(less(place, starts_), place, minimum(place - starts_, count_) + room_);
    return gather_elements(concat({past, fresh, broadcast_to(zero, of_length(1))}, 2),
                           reshape(source, {fresh.size(0), 1, length, 1}), 2);
  }

  Scoring scoring() const {
    const bool is_causal = call_.flag("causal", true);
    const std::int64_t window = call_.integer("local_window_size", -1);
    Scoring scoring{.cap = call_.real("softcap", 0), .sink = call_.optional(11)};
    if (is_causal) scoring.diagonal = total_ - count_;
    // In a prompt the diagonal is each row's own, so the mask need not differ from query to query.
    Value newest = for_each_row(lasts_);
    if (is_causal && (!is_prompt() || window > 0))
      newest = minimum(for_each_row(starts_) + places(call_.builder, count_, 2), newest);
    const Value key = places(call_.builder, total_, 3);
    Value visible = less_equal(key, newest);
    if (window > 0) visible = visible & less(newest - window, key);
    const Value bias = call_.optional(10) ? slice(call_[10], -1, 0, total_) : scalar_like(call_[0], 0);
    scoring.bias = select(visible, bias, scalar_like(bias, -INFINITY));
    if (!scoring.sink && call_.integer("smooth_softmax", 0) == 1) scoring.sink = scalar_like(call_[0], 0);
    return scoring;
  }

  const Call& call_;
  std::int64_t count_;  ///< Of new tokens in each row.
  std::int64_t total_;  ///< The most tokens that a row has, with the new ones.
  std::int64_t room_;   ///< The length of the given cache.
  Value lasts_;         ///< [batch, 1]: the place of each row's last token,
  Value starts_;        ///< and of its first new one.
};

Results group_query_attention(const Call& call) {
  refuse_inputs(call, {{12, "k_scale"},
                       {13, "v_scale"},
                       {14, "q_norm_weight"},
                       {15, "k_norm_weight"},
                       {16, "query_seqlens"}});
  return GroupQueryAttention{call}.lower();
}

constexpr Operator contrib_attention_table[] = {
    {"Attention", projected_attention,
     "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes "
     "rotary_embedding_dim scale unidirectional"},
    {"GroupQueryAttention", group_query_attention,
     "causal do_rotary k_quant_type=NONE kv_num_heads local_window_size num_heads qk_output=0 "
     "rotary_interleaved scale sliding_window_cache=0 smooth_softmax softcap v_quant_type=NONE",
     5},
    {"MultiHeadAttention", multi_head_attention, "mask_filter_value num_heads scale unidirectional"},
    {"RotaryEmbedding", cached_rotary_embedding,
     "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale", 1},
};

}  // namespace

std::span<const Operator> contrib_attention_operators() { return contrib_attention_table; }

}  // namespace troupe::graph::importer
