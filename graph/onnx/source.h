#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "graph/model.h"
#include "graph/onnx/attributes.h"
#include "graph/onnx/onnx.h"
#include "graph/onnx/unsupported.h"
#include "io/file.h"
#include "io/stored_tensor.h"

namespace onnx {
class ModelProto;
class NodeProto;
}  // namespace onnx

// An ONNX file as plain values, so that only the files that read and write it need protobuf.
namespace troupe::graph::importer {

/// An integer type narrower than a byte, such as int4.
struct PackedType {
  std::string name;
  int packing = 2;  ///< Elements in a byte.
  Shape shape;
};

/// An initializer or a tensor attribute.
struct SourceTensor {
  std::string name;
  io::StoredTensor contents;

  /// Throws Refusal if the contents are not to be had.
  std::function<void()> check = [] {};

  /// If it is set, the contents are the bytes: in rows if each row fills whole ones, and otherwise in one
  /// list.
  std::optional<PackedType> packed;

  /// Tensors of one number are copies of one weight, and transposes of each other if their flags differ.
  struct Weight {
    std::size_t number = 0;
    bool transposed = false;
  };
  std::optional<Weight> weight;
  Provenance provenance;
};

struct SourceNode {
  std::string name;
  std::string domain;  ///< Empty for ONNX's own.
  std::string operator_type;
  std::string overload;
  std::string module_path;
  std::vector<std::string> inputs;  ///< An empty name leaves one out, here and among the outputs.
  std::vector<std::string> outputs;
  Attributes attributes;
  const onnx::NodeProto* message = nullptr;
};

struct SourceGraph {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::optional<TensorType>> output_types;  ///< Those that are declared, with 0 for a free size.
  std::vector<TensorIndex> initializers;
  std::vector<SourceNode> nodes;
};

struct SourceFunction {
  SourceGraph body;
  Attributes defaults;
  std::int64_t opset = 0;
};

struct Source {
  std::int64_t opset = 0;
  std::vector<ModelInput> inputs;  ///< Those that no initializer supplies.
  std::vector<ModelInput> optional_inputs;
  bool ties_are_settled = false;
  SourceGraph graph;

  /// By domain, name and overload.
  std::map<std::tuple<std::string, std::string, std::string>, SourceFunction> functions;

  /// The file's message, less the elements of its tensors, and those in the order of `tensors_of`.
  std::shared_ptr<const onnx::ModelProto> message;
  std::vector<SourceTensor> tensors;
};

Source read_source(std::shared_ptr<const io::InputFile> file, Unsupported& unsupported,
                   const LoadOptions& options = {});

/// Puts each node of the graph and its branches after those that it reads from, moving as few as it can.
/// Returns the names that the graph takes from around it. Throws Refusal for a cycle.
std::vector<std::string> sort_nodes(SourceGraph& graph, const std::vector<SourceTensor>& tensors);

}  // namespace troupe::graph::importer
