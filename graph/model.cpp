#include "graph/model.h"

#include <algorithm>

#include "base/text.h"

namespace troupe::graph {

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
