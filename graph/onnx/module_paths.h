#pragma once

#include <string>
#include <string_view>

namespace onnx {
class NodeProto;
}

// Where PyTorch's two exporters say which module a node came from. Both give "" if they do not.
namespace troupe::graph::importer {

/// From the metadata ": Net/body: Block/body.fc: Linear/linear: aten.linear.default", gives "body.fc".
std::string path_in_namespace(std::string_view scopes);

/// From "/body/layers/layers.0/fc/Gemm", gives "body.layers.0.fc".
std::string path_in_node_name(std::string_view name);

/// By whichever of those the node has.
std::string module_path_of(const onnx::NodeProto& node);

/// From "body.fc.weight", gives "body.fc".
std::string_view owner_of(std::string_view parameter);

/// Whether `path` is `module` or lies in it. Everything lies in "".
bool is_within(std::string_view path, std::string_view module);

}  // namespace troupe::graph::importer
