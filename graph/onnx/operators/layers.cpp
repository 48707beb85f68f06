// Normalisations, dropout and losses.

#include <cmath>

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

double epsilon_of(const Call& call) { return call.real("epsilon", 1e-5F); }

Value per_channel(Value list, Value image) { return along(cast(list, image.element()), 1, image.rank()); }

Value variance(Value deviations, const Axes& axes) { return mean(deviations * deviations, axes); }

/// Normalises the axes from `axis` on as one. The kernel applies a scale and bias that vary along those
/// alone.
Value normalize_trailing(const Call& call, bool centered) {
  const Value x = call[0];
  const std::int64_t axis = normalize_axis(call.integer("axis", -1), x.rank());
  const Shape trailing = sizes(x, axis, x.rank());
  const Value rows = reshape(x, joined(sizes(x, 0, axis), {element_count(trailing)}));
  const kernels::Normalize kind{centered, epsilon_of(call)};
  const auto suits_kernel = [&](Value factor) {
    return factor.rank() <= std::ssize(trailing) && factor.element() == x.element();
  };
  const auto as_row = [&](Value factor) { return reshape(broadcast_to(factor, trailing), {rows.size(-1)}); };
  const std::optional<Value> bias = call.optional(2);
  if (suits_kernel(call[1]) && (!bias || suits_kernel(*bias))) {
    const std::optional<Value> bias_row = bias ? std::optional{as_row(*bias)} : std::nullopt;
    return reshape(normalize(kind, rows, as_row(call[1]), bias_row), x.shape());
  }
  const Value wide = widen(rows);
  const Value normalized = reshape(normalize(kind, wide, scalar_like(wide, 1), std::nullopt), x.shape());
  const Value scale = widen(call[1]);
  const Value scaled = cast(normalized, scale.element()) * scale;
  return cast(bias ? scaled + widen(*bias) : scaled, call[1].element());
}

Axes trailing_axes(const Call& call) {
  Axes axes = all_axes(call[0]);
  axes.erase(axes.begin(), axes.begin() + normalize_axis(call.integer("axis", -1), call[0].rank()));
  return axes;
}

Results layer_normalization(const Call& call) {
  const Value y = normalize_trailing(call, true);
  if (call.output_count == 1) return y;
  const ElementType stashed = call.element("stash_type", ElementType::float32);
  const Value x = cast(call[0], widened(stashed));
  const Axes axes = trailing_axes(call);
  const Value centre = mean(x, axes);
  return {y, cast(centre, stashed), cast(1 / sqrt(variance(x - centre, axes) + epsilon_of(call)), stashed)};
}

Results rms_normalization(const Call& call) { return normalize_trailing(call, false); }

/// ONNX Runtime's name for it, from before ONNX had one.
Results simplified_layer_normalization(const Call& call) {
  const Value x = widen(call[0]);
  const Axes axes = trailing_axes(call);
  return {normalize_trailing(call, false), 1 / sqrt(variance(x, axes) + epsilon_of(call))};
}

/// Gives [batch, groups, rest].
Value normalize_groups(const Call& call, std::int64_t groups) {
  const Value x = call[0];
  if (groups < 1 || x.size(1) % groups != 0) refuse("{} channels do not make {} groups", x.size(1), groups);
  const Value grouped = reshape(x, {x.size(0), groups, element_count(sizes(x, 1, x.rank())) / groups});
  return normalize({true, epsilon_of(call)}, grouped, scalar_like(x, 1), std::nullopt);
}

Value scale_and_shift(const Call& call, Value x) {
  return x * per_channel(call[1], x) + per_channel(call[2], x);
}

Results instance_normalization(const Call& call) {
  return reshape(scale_and_shift(call, normalize_groups(call, call[0].size(1))), call[0].shape());
}

Results group_normalization(const Call& call) {
  // Opset 18 has a scale for each group, and later ones for each channel.
  const Value grouped = normalize_groups(call, call.integer("num_groups"));
  const bool by_group = call[1].count() == grouped.size(1);
  return reshape(scale_and_shift(call, by_group ? grouped : reshape(grouped, call[0].shape())),
                 call[0].shape());
}

Value update_statistic(const Call& call, std::size_t input, Value of_batch) {
  const double momentum = call.real("momentum", 0.9F);
  const Value old = call[input];
  const Value current = cast(reshape(of_batch, old.shape()), widen(old).element());
  const Value updated = cast(widen(old) * momentum + current * (1 - momentum), old.element());
  if (const auto* parameter = old.node().as<Parameter>()) {
    call.builder.graph().statistics.push_back({parameter->index, updated.index(), call.builder.origin()});
  }
  return updated;
}

Results batch_normalization_in_training(const Call& call, Value x) {
  Axes axes = all_axes(x);
  std::erase(axes, 1);
  const Value centre = mean(x, axes);
  const Value deviations = x - centre;
  const Value spread = variance(deviations, axes);
  const Value y =
      deviations * (per_channel(call[1], x) / sqrt(spread + epsilon_of(call))) + per_channel(call[2], x);
  // PyTorch keeps the unbiased variance, which ONNX cannot say.
  const auto count =
      static_cast<double>(x.count()) / static_cast<double>(std::max<std::int64_t>(x.size(1), 1));
  const Value kept = call.is_from_pytorch && count > 1 ? spread * (count / (count - 1)) : spread;
  return {reshape(cast(y, call[0].element()), call[0].shape()), update_statistic(call, 3, centre),
          update_statistic(call, 4, kept)};
}

Results batch_normalization(const Call& call) {
  if (!call.flag("spatial", true)) refuse("statistics for each position (spatial = 0) are not supported");
  const Value x = widen(call[0].rank() == 1 ? unsqueeze(call[0], 1) : call[0]);
  if (!call.evaluating && call.flag("training_mode", call.opset < 14 && call.output_count > 1)) {
    return batch_normalization_in_training(call, x);
  }
  // One multiplication and one addition for each element.
  const auto wide = [&](std::size_t input) { return cast(call[input], widen(call[4]).element()); };
  const Value factor = wide(1) / sqrt(wide(4) + epsilon_of(call));
  const Value shift = wide(2) - wide(3) * factor;
  const Value y = x * per_channel(factor, x) + per_channel(shift, x);
  return {reshape(cast(y, call[0].element()), call[0].shape()), call[3], call[4]};
}

Results mean_variance_normalization(const Call& call) {
  Axes axes = call.has("axes") ? call.integers("axes") : Axes{0, 2, 3};
  if (axes.empty()) axes = all_axes(call[0]);
  const Value deviations = call[0] - mean(call[0], axes);
  return deviations / (sqrt(variance(deviations, axes)) + call.real("epsilon", 1e-9));
}

Results local_response_normalization(const Call& call) {
  const Value x = widen(call[0]);
  const std::int64_t size = checked_extent("size", call.integer("size"), 1);
  const Shape planes{x.size(1), element_count(sizes(x, 2, x.rank()))};
  const kernels::Pool across_channels{kernels::Pool::Kind::sum,
                                      {{size, 1}, {1, 1}, {1, 1}, {(size - 1) / 2, 0}}};
  const Value squares =
      reshape(pool(across_channels, reshape(x * x, joined({x.size(0), 1}, planes)), planes), x.shape());
  const double alpha = call.real("alpha", 1e-4) / static_cast<double>(size);
  return cast(x / power(squares * alpha + call.real("bias", 1), call.real("beta", 0.75)), call[0].element());
}

Results dropout(const Call& call) {
  const Value x = call[0];
  const bool trains = !call.evaluating && call.optional(2) && integer_of(call[2]) != 0;
  const double ratio = !trains ? 0 : call.optional(1) ? real_of(call[1]) : 0.5;
  if (std::isnan(ratio) || ratio < 0 || ratio > 1) refuse("the ratio must be from 0 to 1, got {}", ratio);
  if (ratio == 0)
    return {x, full(call.builder, {call.opset < 10 ? x.element() : ElementType::boolean, x.shape()}, 1)};
  const Value kept = less_equal(ratio, call.uniform(x.shape()));
  const Value scaled = cast(widen(x) * (ratio == 1 ? 0 : 1 / (1 - ratio)), x.element());
  return {only_where(kept, scaled), kept};
}

Value negative_log_likelihood_of(const Call& call, Value log_probabilities) {
  const Value labels = cast(call[1], ElementType::int64);
  const Value ignored = call.has("ignore_index")
                            ? equal(labels, call.integer("ignore_index"))
                            : full(call.builder, {ElementType::boolean, labels.shape()}, 0);
  const Value classes = except_where(ignored, labels);
  const Value picked = widen(squeeze(gather_elements(log_probabilities, unsqueeze(classes, 1), 1, false), 1));
  const Value zero = scalar_like(picked, 0);
  const Value weights =
      select(ignored, zero, call.optional(2) ? widen(gather(call[2], classes, 0)) : zero + 1);
  const Value losses = select(ignored, zero, -picked * weights);
  const auto total = [](Value x) { return reshape(sum(x, all_axes(x)), {}); };
  const std::string reduction = call.text("reduction", "mean");
  const Value loss = reduction == "none"  ? losses
                     : reduction == "sum" ? total(losses)
                                          : total(losses) / total(weights);
  return cast(loss, call[0].element());
}

Results negative_log_likelihood(const Call& call) { return negative_log_likelihood_of(call, call[0]); }

Results softmax_cross_entropy(const Call& call) {
  const Value logarithms = softmax(call[0], 1, true);
  return {negative_log_likelihood_of(call, logarithms), logarithms};
}

constexpr Operator layer_table[] = {
    {"BatchNormalization", batch_normalization, "epsilon momentum spatial training_mode", 3},
    {"Dropout", dropout, "ratio seed", 1},
    {"GroupNormalization", in_float32<group_normalization>, "epsilon num_groups stash_type"},
    {"InstanceNormalization", in_float32<instance_normalization>, "epsilon"},
    {"LRN", local_response_normalization, "alpha beta bias size"},
    {"LayerNormalization", layer_normalization, "axis epsilon stash_type=element"},
    {"MeanVarianceNormalization", in_float32<mean_variance_normalization>, "axes epsilon"},
    {"NegativeLogLikelihoodLoss", negative_log_likelihood, "ignore_index reduction=none|sum|mean", 1},
    {"RMSNormalization", rms_normalization, "axis epsilon stash_type"},
    {"SimplifiedLayerNormalization", simplified_layer_normalization, "axis epsilon stash_type"},
    {"SoftmaxCrossEntropyLoss", in_float32<softmax_cross_entropy>, "ignore_index reduction=none|sum|mean", 1},
};

}  // namespace

std::span<const Operator> layer_operators() { return layer_table; }

}  // namespace troupe::graph::importer
