// ONNX Runtime's mixtures of experts.

#include "graph/experts.h"

#include "graph/onnx/contrib/contrib.h"
#include "graph/quantized.h"

namespace troupe::graph::importer {
namespace {

/// One linear layer of all the experts.
struct Projection {
  Value weights;  ///< [experts, outputs, inputs]
  std::optional<Value> bias;
};

struct Experts {
  Projection up;
  Projection down;
  std::optional<Projection> linear;  ///< Multiplies the activation, if `up` does not hold both halves.
  std::optional<Value> shares;       ///< Stands in for the router's softmax.
};

Value swiglu(const Call& call, Value gate, Value linear) {
  if (call.has("swiglu_limit")) {
    const double limit = call.real("swiglu_limit", 0);
    gate = minimum(gate, limit);
    linear = minimum(maximum(linear, -limit), limit);
  }
  return gate * logistic(gate * call.real("activation_alpha", 1)) *
         (linear + call.real("activation_beta", 0));
}

Value activate_experts(const Call& call, Value x, std::optional<Value> linear) {
  const std::string kind = call.text("activation_type", "relu");
  if (kind != "swiglu") {
    if (kind == "relu") x = relu(x);
    if (kind == "gelu") x = unary(UnaryFunction::gelu_tanh, x);
    if (kind == "silu") x = x * logistic(x);
    return linear ? x * *linear : x;
  }
  if (linear) return swiglu(call, x, *linear);
  // Files from before the attribute have their halves interleaved.
  const bool follows_gate = call.integer("swiglu_fusion", 0) == 2;
  const std::int64_t half = x.size(1) / 2;
  const std::int64_t step = follows_gate ? 1 : 2;
  return swiglu(call, slice(x, 1, 0, half, step), slice(x, 1, follows_gate ? half : 1, half, step));
}

Results mix_experts(const Call& call, const Experts& experts) {
  const Value tokens = flatten(call[0], -1);
  const std::int64_t count = checked_extent("k", call.integer("k", 1), 1);
  const Value scores = reshape(widen(call[1]), {tokens.size(0), experts.up.weights.size(0)});
  const Value chosen = slice(sort_positions(scores, 1, /*descending=*/true), 1, 0, count);
  Value shares = gather_elements(experts.shares ? widen(*experts.shares) : softmax(scores, 1), chosen, 1);
  if (call.flag("normalize_routing_weights")) shares = shares / sum(shares, {1});

  // Each token has a row for each of its experts.
  const Value groups = reshape(chosen, {chosen.count()});
  const auto project = [&](Value rows, const Projection& layer) {
    const Value product =
        widen(grouped_matmul(cast(rows, tokens.element()), groups, swap_axes(layer.weights, 1, 2)));
    return layer.bias ? product + widen(gather(*layer.bias, groups, 0)) : product;
  };
  const Shape copies = joined(chosen.shape(), {tokens.size(1)});
  const Value rows = flatten(broadcast_to(unsqueeze(tokens, 1), copies), 2);
  const std::optional<Value> linear =
      experts.linear ? std::optional{project(rows, *experts.linear)} : std::nullopt;
  const Value results = project(activate_experts(call, project(rows, experts.up), linear), experts.down);
  return cast(reshape(sum(reshape(results, copies) * unsqueeze(shares, 2), {1}), call[0].shape()),
              tokens.element());
}

Results moe(const Call& call) {
  const auto layer = [&](std::size_t input) { return Projection{call[input], call.optional(input + 1)}; };
  return mix_experts(call, {layer(2), layer(4), call.optional(6) ? std::optional{layer(6)} : std::nullopt});
}

/// `number` counts the layers from 0, in the order of the inputs.
Projection quantized_layer(const Call& call, std::size_t number) {
  const Value bytes = call[2 + 3 * number];
  require_rank(bytes, 3, 3);
  const std::int64_t bits =
      call.integer(fmt::format("fc{}_expert_weight_bits", number + 1), call.integer("expert_weight_bits", 4));
  if (bits != 2 && bits != 4 && bits != 8) refuse("a code cannot have {} bits", bits);
  const auto packing = static_cast<int>(8 / bits);
  const std::int64_t depth = bytes.size(2) * packing;
  const Value given = cast(call[3 + 3 * number], call[0].element());
  const Value scales = given.rank() == 2 ? unsqueeze(given, 2) : given;
  const std::int64_t block = given.rank() == 2 ? depth : call.integer("block_size");
  const std::optional<Value> packed = call.optional(11 + number);
  const Value zero_points = packed ? reshape(unpack_codes(*packed, packing, given.size(-1)), scales.shape())
                                   : scalar_like(scales, 1 << (bits - 1));
  return {dequantize(unpack_codes(bytes, packing, depth), scales, zero_points, {2, block}),
          call.optional(4 + 3 * number)};
}

Results quantized_moe(const Call& call) {
  // ONNX Runtime's CUDA provider, which takes only 16 bits, has another default than its CPU provider.
  if (is_half(call[0].element()) && call.integer("weights_prepacked", -1) != 0) {
    refuse(
        "it does not say whether its codes are in the order of a CUDA kernel; export it in float32, or with "
        "weights_prepacked = 0");
  }
  return mix_experts(
      call, {quantized_layer(call, 0), quantized_layer(call, 1),
             call.optional(8) ? std::optional{quantized_layer(call, 2)} : std::nullopt, call.optional(14)});
}

#define TROUPE_EXPERT_ATTRIBUTES                                                       \
  "activation_alpha activation_beta activation_type=relu|gelu|silu|swiglu|identity k " \
  "normalize_routing_weights "                                                         \
  "swiglu_fusion=0|1|2 swiglu_limit swiglu_limit_after_activation=0 use_sparse_mixer=0"

constexpr Operator contrib_expert_table[] = {
    {"MoE", moe, TROUPE_EXPERT_ATTRIBUTES},
    {"QMoE", quantized_moe,
     TROUPE_EXPERT_ATTRIBUTES
     " accuracy_level block_size expert_weight_bits=2|4|8 fc1_expert_weight_bits=2|4|8 "
     "fc2_expert_weight_bits=2|4|8 fc3_expert_weight_bits=2|4|8 quant_type=int weights_prepacked=-1|0",
     2},
};

}  // namespace

std::span<const Operator> contrib_expert_operators() { return contrib_expert_table; }

}  // namespace troupe::graph::importer
