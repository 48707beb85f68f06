#include "graph/loss.h"

#include <algorithm>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "graph/class_axis.h"
#include "graph/inspect.h"

namespace troupe::graph {
namespace {

Value scored_output(Builder& builder, const Output& output) {
  const Value value{builder, output.node};
  if (!is_floating(value.element()))
    refuse("the output {} is {}, so it has no gradient", quote(output.name), to_string(value.type()));
  return value;
}

/// Forgives axes of size 1, but does not broadcast: [n] against [n, 1] would silently score every pair.
Value labels_shaped(Value labels, const Shape& shape) {
  if (without_unit_axes(labels.shape()) != without_unit_axes(shape)) {
    refuse("the loss needs labels of shape {}, got {}", to_string(shape), to_string(labels.shape()));
  }
  return reshape(labels, shape);
}

/// Moves the labels rather than cutting the logits, whose gradient would have to be padded.
Value shifted_labels(Value labels) {
  const Shape last = with_size(labels.shape(), labels.rank() - 1, 1);
  const Value nothing = full(labels.builder(), {labels.element(), last}, ignored_label);
  return concat({slice(labels, -1, 1, labels.size(-1) - 1), nothing}, -1);
}

/// For each position.
struct PositionScores {
  Value losses;               ///< Cross-entropy's are negated.
  std::optional<Value> hits;  ///< Whether the label is what the model predicts.
};

/// The log-likelihood of each label, or 0 where it is ignored.
PositionScores log_likelihoods(Value logits, Value labels, const Loss& loss) {
  const bool shift = loss.shift_labels;
  if (is_floating(labels.element())) {
    refuse("cross-entropy needs class numbers as labels, got {}; mse takes real targets",
           to_string(labels.type()));
  }
  const TensorType type = logits.type();
  if (logits.rank() > 0)
    logits =
        move_axis(logits, loss.class_axis ? *loss.class_axis : find_class_axis(logits, labels.shape()), -1);
  if (logits.rank() == 0 || logits.size(-1) < 2)
    refuse("cross-entropy needs two or more classes in the output, which is {}", to_string(type));
  const Shape positions(logits.shape().begin(), logits.shape().end() - 1);
  if (shift && (positions.size() < 2 || labels.shape() != positions || positions.back() < 2)) {
    refuse("to be shifted, labels need rows of two or more positions, one for each of the output {}; got {}",
           to_string(type.shape), to_string(labels.shape()));
  }
  labels = cast(labels_shaped(labels, positions), ElementType::int64);
  labels = unsqueeze(shift ? shifted_labels(labels) : labels, -1);
  const Value ignored = equal(labels, ignored_label);
  const Value classes = except_where(ignored, labels);
  Value picked = logits.builder().add(kernels::LogLikelihood{}, {logits, classes},
                                      {widened(logits.element()), classes.shape()});
  if (loss.label_smoothing > 0)
    picked = picked +
             (mean(widen(logits), {-1}) - widen(gather_elements(logits, classes, -1))) * loss.label_smoothing;
  return {except_where(ignored, picked), equal(arg_reduce(Reduction::maximum, logits, -1), labels)};
}

/// Half of x + |x| has the right slope at 0, where max(x, 0) would have none.
PositionScores binary_cross_entropies(Value logits, Value targets) {
  const Value size = abs(logits);
  return {(logits + size) * 0.5 - logits * targets + unary(UnaryFunction::log1p, exp(-size)),
          equal(less(0, logits), less(0.5, targets))};
}

PositionScores position_scores(Builder& builder, const Loss& loss,
                               const std::optional<TensorType>& labels_type) {
  if (builder.graph().outputs.empty()) refuse("the model has no output to take a loss of");
  const Value scored = scored_output(builder, builder.graph().outputs.front());
  if (!labels_type) refuse("the loss needs labels, and the data has none");
  const Value labels = builder.input(labels_input, *labels_type);
  if (loss.kind == Loss::Kind::cross_entropy) return log_likelihoods(scored, labels, loss);
  if (loss.shift_labels) refuse("only the labels of cross-entropy can be shifted");
  const Value output = widen(scored);
  const Value targets = cast(labels_shaped(labels, output.shape()), output.element());
  if (loss.kind == Loss::Kind::binary_cross_entropy) return binary_cross_entropies(output, targets);
  return {power(output - targets, 2)};
}

Graph with_outputs(Builder&& builder, Value loss, std::optional<Value> accuracy = {}) {
  builder.graph().outputs = {{"loss", loss.index()}};
  if (accuracy) builder.graph().outputs.push_back({std::string{accuracy_output}, accuracy->index()});
  return prune(std::move(builder).finish());
}

std::int64_t counted_labels(const Tensor& labels, bool shift) {
  const Tensor wide = cast_tensor(labels, ElementType::int64);
  std::int64_t position = 0;
  return std::ranges::count_if(wide.values<std::int64_t>(), [&](std::int64_t label) {
    const bool shifted_out = shift && position++ % labels.shape().back() == 0;
    return !shifted_out && label != ignored_label;
  });
}

}  // namespace

std::string loss_scale_name(std::size_t term) {
  return term == 0 ? std::string{loss_scale_input} : fmt::format("{}.{}", loss_scale_input, term);
}

Graph add_position_losses(Graph graph, const Loss& loss, const std::optional<TensorType>& labels,
                          Origin origin) {
  Builder builder{std::move(graph)};
  builder.set_origin(origin);
  const Value losses = position_scores(builder, loss, labels).losses;
  return with_outputs(std::move(builder), losses);
}

Graph add_loss(Graph graph, const Loss& loss, const std::optional<TensorType>& labels, Origin origin,
               bool evaluating) {
  Builder builder{std::move(graph)};
  builder.set_origin(origin);
  std::vector<Value> terms;
  std::optional<Value> accuracy;
  if (loss.kind != Loss::Kind::model_output) {
    const auto [losses, hits] = position_scores(builder, loss, labels);
    terms.push_back(losses);
    if (evaluating && loss.has_accuracy()) {
      const Value count = cast(sum(cast(*hits, ElementType::int64), all_axes(*hits)), ElementType::float64);
      accuracy = reshape(count * builder.input(loss_scale_input, {ElementType::float64, {}}), {});
    }
  } else {
    for (const Output& output : builder.graph().outputs)
      terms.push_back(widen(scored_output(builder, output)));
  }
  std::optional<Value> total;
  for (std::size_t term = 0; term < terms.size(); ++term) {
    Value part = cast(sum(terms[term], all_axes(terms[term])), terms.front().element());
    if (loss.kind == Loss::Kind::cross_entropy) part = 0 - part;
    const Value scale = builder.input(loss_scale_name(term), {ElementType::float64, {}});
    accumulate(total, reshape(part * cast(scale, part.element()), {}));
  }
  return with_outputs(std::move(builder), total.value(), accuracy);
}

double mean_scale(const Loss& loss, const Tensor& labels) {
  const std::int64_t count = loss.kind == Loss::Kind::cross_entropy
                                 ? counted_labels(labels, loss.shift_labels)
                                 : element_count(labels.shape());
  return count == 0 ? 0 : 1 / static_cast<double>(count);
}

}  // namespace troupe::graph
