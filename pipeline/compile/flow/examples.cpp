#include "pipeline/compile/flow/examples.h"

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "io/conversion.h"

namespace troupe::pipeline {

Examples Examples::of(const graph::Model& model, const io::StoredTensors& offered,
                      const std::string& labels_name, const graph::Loss& loss,
                      std::span<const std::string> whole) {
  Examples examples{suit_to_model(model, offered)};
  Batch& batch = examples.batch = find_batch(model, examples.tensors, whole);
  if (batch.inputs.empty()) refuse("none of the model's inputs has rows on axis 0 to draw batches from");
  if (batch.rows == 0) refuse("the data has no rows");

  const auto found = offered.find(labels_name);
  if (found == offered.end()) {
    if (loss.kind == graph::Loss::Kind::model_output) return examples;
    refuse("the data has no {} to compare the output with; name the labels with --labels",
           quote(labels_name));
  }
  io::StoredTensor labels = found->second;
  if (labels.type.shape.empty() || labels.type.shape[0] != batch.rows) {
    refuse("the inputs have {}, but the labels, {}, have the shape {}", counted(batch.rows, "row"),
           labels.origin, troupe::to_string(labels.type.shape));
  }
  if (loss.kind != graph::Loss::Kind::mean_squared_error && !is_floating(labels.type.element)) {
    labels = io::converted(labels, ElementType::int64);
  }
  examples.tensors.emplace(batch.inputs.emplace_back(graph::labels_input), std::move(labels));
  return examples;
}

const io::StoredTensor* Examples::labels() const {
  const auto found = tensors.find(graph::labels_input);
  return found != tensors.end() ? &found->second : nullptr;
}

std::optional<int> largest_binary_label(const Examples& examples) {
  if (examples.labels() == nullptr || !is_floating(examples.labels()->type.element)) return std::nullopt;
  const io::StoredTensor labels = io::converted(*examples.labels(), ElementType::float64);
  constexpr std::int64_t part_elements = 4096;
  const std::int64_t count = element_count(labels.type.shape);
  int largest = 0;
  std::vector<double> part;
  for (std::int64_t first = 0; first < count; first += part_elements) {
    part.resize(std::min(part_elements, count - first));
    labels.read(first * sizeof(double), std::as_writable_bytes(std::span{part}));
    if (std::ranges::any_of(part, [](double label) { return label != 0 && label != 1; })) return std::nullopt;
    if (std::ranges::max(part) == 1) largest = 1;
  }
  return largest;
}

void check_labels_differ_from_inputs(const Examples& examples) {
  const io::StoredTensor* labels = examples.labels();
  if (labels == nullptr || labels->type.element != ElementType::int64 || labels->type.shape.size() < 2)
    return;
  const std::int64_t rows = std::min<std::int64_t>(examples.batch.rows, 256);
  const Tensor wanted = io::load_rows(*labels, 0, rows);
  const auto is_ignored = [](std::int64_t label) { return label == graph::ignored_label; };
  if (std::ranges::all_of(wanted.values<std::int64_t>(), is_ignored)) return;
  for (const auto& [name, input] : examples.tensors) {
    if (&input == labels || input.type.shape != labels->type.shape || is_floating(input.type.element))
      continue;
    const Tensor given = io::load_rows(io::converted(input, ElementType::int64), 0, rows);
    const auto repeats = [&](std::int64_t label, std::int64_t token) {
      return is_ignored(label) || label == token;
    };
    if (!std::ranges::equal(wanted.values<std::int64_t>(), given.values<std::int64_t>(), repeats)) continue;
    refuse(
        "the labels equal the input {}, so the model would learn to copy it; give --shift-labels to predict "
        "the next token, or --no-shift-labels if that is meant (`shift_labels` or `allow_unshifted_labels` "
        "in TrainingOptions)",
        quote(name));
  }
}

}  // namespace troupe::pipeline
