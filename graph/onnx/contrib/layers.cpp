// ONNX Runtime's fused normalisations, activations and products.

#include "graph/onnx/contrib/contrib.h"

namespace troupe::graph::importer {
namespace {

double small_epsilon_of(const Call& call) { return call.real("epsilon", 1e-12F); }

Results normalize_sum(const Call& call, bool centered, std::optional<Value> shift,
                      std::optional<Value> bias) {
  const Value total = plus_optional(widen(call[0]) + widen(call[1]), widen_optional(bias));
  const Value centre = mean(total, {-1}) * (centered ? 1 : 0);
  const Value deviations = total - centre;
  const Value y = normalize({centered, small_epsilon_of(call)}, total, widen(call[2]), widen_optional(shift));
  return {cast(y, call[0].element()), centre,
          1 / sqrt(mean(deviations * deviations, {-1}) + small_epsilon_of(call)),
          cast(total, call[0].element())};
}

Results skip_layer_normalization(const Call& call) {
  return normalize_sum(call, true, call.optional(3), call.optional(4));
}

Results skip_simplified_layer_normalization(const Call& call) {
  return normalize_sum(call, false, std::nullopt, call.optional(3));
}

Results embed_layer_normalization(const Call& call) {
  const Value words = call[0];
  require_rank(words, 2, 2);
  Value total = widen(gather(call[2], words, 0)) +
                widen(call.optional(8) ? gather(call[3], call[8], 0) : slice(call[3], 0, 0, words.size(1)));
  if (call.optional(1)) total = total + widen(gather(call[4], call[1], 0));
  // Without a mask they are zeros, which still have a row for each of the words'.
  const Value lengths = call.optional(7) ? squeeze(sum(cast(equal(call[7], 1), ElementType::int32), {1}), 1)
                                         : cast(squeeze(slice(words, 1, 0, 1), 1), ElementType::int32) * 0;
  const Value y = normalize({true, small_epsilon_of(call)}, total, widen(call[5]), widen(call[6]));
  return {cast(y, call[2].element()), lengths, cast(total, call[2].element())};
}

template <UnaryFunction gelu>
Results biased(const Call& call) {
  return unary(gelu, plus_optional(call[0], call.optional(1)));
}

Results quick_gelu(const Call& call) { return call[0] * logistic(call[0] * call.real("alpha", 1.702F)); }

Results fused_matmul(const Call& call) {
  const auto side = [&](std::size_t input, std::string_view moves_batch, std::string_view transposes) {
    const Value x = call.flag(moves_batch) ? move_axis(call[input], 0, -2) : call[input];
    return call.flag(transposes) && x.rank() > 1 ? swap_axes(x, -2, -1) : x;
  };
  const Value left = side(0, "transBatchA", "transA");
  const Value right = side(1, "transBatchB", "transB");
  const double alpha = call.real("alpha", 1);
  return alpha == 1 ? matmul(left, right) : cast(matmul(widen(left), widen(right)) * alpha, left.element());
}

constexpr Operator contrib_layer_table[] = {
    {"BiasGelu", in_float32<biased<UnaryFunction::gelu>>},
    {"EmbedLayerNormalization", embed_layer_normalization, "epsilon mask_index_type"},
    {"FastGelu", in_float32<biased<UnaryFunction::gelu_tanh>>},
    {"FusedMatMul", fused_matmul, "alpha transA transB transBatchA transBatchB"},
    {"Gelu", biased<UnaryFunction::gelu>},
    {"QuickGelu", in_float32<quick_gelu>, "alpha"},
    {"SkipLayerNormalization", skip_layer_normalization, "epsilon"},
    {"SkipSimplifiedLayerNormalization", skip_simplified_layer_normalization, "epsilon"},
};

}  // namespace

std::span<const Operator> contrib_layer_operators() { return contrib_layer_table; }

}  // namespace troupe::graph::importer
