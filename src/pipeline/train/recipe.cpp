#include "pipeline/train/recipe.h"

#include <cmath>
#include <numbers>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"

namespace troupe::pipeline {

double LearningRate::at(std::int64_t step, std::int64_t step_count) const {
  const auto ratio = [](std::int64_t part, std::int64_t all) {
    return static_cast<double>(part) / static_cast<double>(all);
  };
  if (step < warmup_steps) return peak * ratio(step, warmup_steps);
  if (decay == Decay::none) return peak;
  return peak * (1 + std::cos(std::numbers::pi * ratio(step - warmup_steps, step_count - warmup_steps))) / 2;
}

graph::Loss parse_loss(const std::string& name) {
  using Kind = graph::Loss::Kind;
  constexpr std::string_view prefix = "output:";
  if (name == "cross-entropy") return {Kind::cross_entropy};
  if (name == "mse") return {Kind::mean_squared_error};
  if (name.starts_with(prefix)) return {Kind::model_output, name.substr(prefix.size())};
  refuse("--loss is cross-entropy, mse or output:NAME, not {}", quote(name));
}

std::string name_of(const graph::Loss& loss) {
  if (loss.kind == graph::Loss::Kind::model_output) return "output:" + loss.output;
  return loss.kind == graph::Loss::Kind::cross_entropy ? "cross-entropy" : "mse";
}

graph::Loss Recipe::loss_for(const io::StoredTensors& data) const {
  const auto found = data.find(labels);
  const bool has_numbers = found != data.end() && is_floating(found->second.type.element);
  using Kind = graph::Loss::Kind;
  graph::Loss result =
      loss.value_or(graph::Loss{has_numbers ? Kind::mean_squared_error : Kind::cross_entropy});
  if (result.kind != Kind::model_output) result.output = output;
  result.shift_labels = shift_labels.value_or(false);
  if (class_axis && result.kind != Kind::cross_entropy) refuse("only cross-entropy has a class axis");
  result.class_axis = class_axis;
  return result;
}

void Recipe::check_loss_is_clear(const Examples& examples, const graph::Loss& chosen) const {
  if (chosen.kind == graph::Loss::Kind::cross_entropy && !shift_labels)
    check_labels_differ_from_inputs(examples);
  if (!loss && largest_binary_label(examples) == 1) {
    refuse(
        "the labels, {}, are floats that are all 0 or 1, so they may be classes and not targets for the mean "
        "squared error; say which loss is meant with --loss (`loss` in TrainingOptions), or give class "
        "numbers as integers",
        examples.labels()->origin);
  }
}

std::int64_t Recipe::batch_size_for(const Batch& data) const {
  if (choices.batch_size > 0) return choices.batch_size;
  const std::int64_t unit = data.fixed_rows.value_or(1);
  const std::int64_t units = data.fixed_rows && choices.micro_batches > 0
                                 ? choices.micro_batches
                                 : std::min<std::int64_t>(32, data.rows) / unit;
  return unit * std::max<std::int64_t>(units, 1);
}

}  // namespace troupe::pipeline
