#include "graph/onnx/module_paths.h"

#include "base/text.h"
#include "graph/onnx/wire.h"

namespace troupe::graph::importer {

std::string path_in_namespace(std::string_view scopes) {
  const std::vector<std::string_view> parts = split(scopes, '/');
  if (parts.size() < 2) return "";
  const std::string_view innermost = parts[parts.size() - 2];
  if (innermost.starts_with("_empty_nn_module_stack")) return "";  // What the exporter writes for no module.
  return std::string{innermost.substr(0, innermost.find(": "))};
}

std::string path_in_node_name(std::string_view name) {
  if (!name.starts_with('/')) return "";
  const std::vector<std::string_view> parts = split(name.substr(1), '/');
  std::string path;
  std::string parent;
  for (std::string_view part : std::span{parts}.first(parts.size() - 1)) {
    // A member of a Sequential repeats its container's name.
    const std::size_t repeated = !parent.empty() && part.starts_with(parent + '.') ? parent.size() + 1 : 0;
    if (!path.empty()) path += '.';
    path += part.substr(repeated);
    parent = part;
  }
  return path;
}

std::string module_path_of(const onnx::NodeProto& node) {
  const std::optional<std::string> scopes = metadata_of(node, node_metadata_field, "namespace");
  return scopes ? path_in_namespace(*scopes) : path_in_node_name(node.name());
}

std::string_view owner_of(std::string_view parameter) {
  const std::size_t dot = parameter.rfind('.');
  return parameter.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool is_within(std::string_view path, std::string_view module) {
  return module.empty() || path == module || (path.starts_with(module) && path[module.size()] == '.');
}

}  // namespace troupe::graph::importer
