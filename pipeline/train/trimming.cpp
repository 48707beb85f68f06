#include "pipeline/train/trimming.h"

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/text.h"
#include "io/conversion.h"

namespace troupe::pipeline {
namespace {

/// Axis 1 of an input, if the model leaves its size free.
const graph::ModelInput::Dimension* free_positions(const graph::Model& model, const std::string& name) {
  static const graph::ModelInput::Dimension unknown;
  const graph::ModelInput* input = model.find_input(name);
  if (input == nullptr) return nullptr;
  if (!input->dimensions) return &unknown;
  return input->dimensions->size() > 1 && !(*input->dimensions)[1].size ? &(*input->dimensions)[1] : nullptr;
}

/// Of the tensor that the loss reads, with one position less in each of `shortened`.
Shape scored_shape(const Objective& objective, const Examples& examples,
                   const std::vector<std::string>& shortened) {
  graph::Binding binding = bind_rows(examples.tensors, examples.batch, examples.batch.fixed_rows.value_or(2));
  binding.shapes.erase(std::string{graph::labels_input});
  for (const std::string& name : shortened) --binding.shapes.at(name)[1];
  binding.outputs = {objective.loss().output};
  const graph::Graph graph = objective.model().lower(binding);
  return graph.nodes[graph.outputs.front().node].type.shape;
}

Tensor first_positions(const Tensor& tensor, std::int64_t count) {
  TensorType type = tensor.type();
  type.shape[1] = count;
  const Tensor result{type};
  for (std::int64_t row = 0; row < type.shape[0]; ++row) {
    const std::span<std::byte> kept = result.rows(row, 1).bytes();
    copy_bytes(tensor.rows(row, 1).bytes().first(kept.size()), kept);
  }
  return result;
}

}  // namespace

Trimmer::Trimmer(const Objective& objective, const Examples& examples, std::string mask)
    : mask_(std::move(mask)) {
  if (mask_ == graph::labels_input || !examples.batch.has(mask_) ||
      examples.tensors.at(mask_).type.shape.size() != 2)
    refuse("--trim takes an input of the shape [rows, positions], and {} is none", quote(mask_));
  const auto* positions = free_positions(objective.model(), mask_);
  if (positions == nullptr) refuse("the model fixes the length of {}, so it cannot be trimmed", quote(mask_));
  const std::int64_t length = examples.tensors.at(mask_).type.shape[1];
  const auto is_as_long = [&](const std::string& name) {
    const Shape& shape = examples.tensors.at(name).type.shape;
    return shape.size() > 1 && shape[1] == length;
  };
  if (length < 3) return;

  // Another sequence, such as a decoder's, may be as long by chance, so the axes' names come first.
  std::vector<std::string> as_long;
  for (const std::string& name : examples.batch.inputs) {
    const auto* own = free_positions(objective.model(), name);
    if (own == nullptr || !is_as_long(name)) continue;
    as_long.push_back(name);
    if (own->label == positions->label) names_.push_back(name);
  }
  Shape shape;
  try {
    shape = scored_shape(objective, examples, names_);
  } catch (const Refusal& refusal) {
    if (names_ == as_long) refuse("the model cannot be trimmed by {}: {}", quote(mask_), refusal.what());
    shape = scored_shape(objective, examples, names_ = as_long);
  }
  const std::string labels{graph::labels_input};
  if (examples.labels() == nullptr || shape == scored_shape(objective, examples, {})) return;
  if (!is_as_long(labels))
    refuse("the labels cannot be trimmed, since their axis 1 is not that of {}", quote(mask_));
  names_.push_back(labels);
}

void Trimmer::trim(Tensors& batch) const {
  if (names_.empty()) return;
  const Tensor mask = io::load(io::converted(io::stored(batch.at(mask_)), ElementType::float64));
  const std::int64_t length = mask.shape()[1];
  std::int64_t longest = 2;  // One position would lose its axis to a squeeze, and has no next one to predict.
  for (std::int64_t place = 0; const double value : mask.values<double>()) {
    if (value != 0 && value != 1)
      refuse("{} holds {}, but a padding mask has only 0 and 1", quote(mask_), value);
    if (value != 0) longest = std::max(longest, place % length + 1);
    ++place;
  }
  for (const std::string& name : names_) batch.at(name) = first_positions(batch.at(name), longest);
}

}  // namespace troupe::pipeline
