#include "graph/model.h"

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

}  // namespace troupe::graph
