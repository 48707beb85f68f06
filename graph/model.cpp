#include "graph/model.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace troupe::graph {

std::optional<Shape> ModelInput::empty_shape(std::int64_t rows) const {
  if (!dimensions) return std::nullopt;
  const auto is_free = [](const Dimension& dimension) { return !dimension.size; };
  const bool has_free_rows = std::ranges::count_if(*dimensions, is_free) > 1;
  Shape shape;
  std::int64_t next_free = has_free_rows ? rows : 0;
  for (const auto& [size, label] : *dimensions) shape.push_back(size ? *size : std::exchange(next_free, 0));
  return element_count(shape) == 0 ? std::optional{shape} : std::nullopt;
}

std::string describe_dimensions(const std::vector<ModelInput::Dimension>& dimensions) {
  std::string text;
  for (const auto& [size, label] : dimensions) {
    if (!text.empty()) text += ", ";
    text += size ? std::to_string(*size) : label.empty() ? "?" : printable(label);
  }
  return '[' + text + ']';
}

void Provenance::absorb(const Provenance& other) {
  kind = std::max(kind, other.kind);
  if (name.empty()) name = other.name;
  if (!padding_row) padding_row = other.padding_row;
  if (obstacle.empty()) obstacle = other.obstacle;
}

const ModelInput* Model::find_input(std::string_view name) const {
  for (const auto* list : {&inputs, &optional_inputs}) {
    const auto found = std::ranges::find(*list, name, &ModelInput::name);
    if (found != list->end()) return &*found;
  }
  return nullptr;
}

}  // namespace troupe::graph
