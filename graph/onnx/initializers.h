#pragma once

#include <onnx/onnx_pb.h>

#include <set>
#include <unordered_map>

#include "graph/onnx/source.h"

namespace troupe::graph::importer {

using TensorContents = std::unordered_map<const onnx::TensorProto*, SourceTensor>;

/// An input of a node.
struct Reading {
  onnx::NodeProto* node = nullptr;
  int position = 0;
};

/// Calls `visit` for a graph, and then for the branches within it.
void for_each_graph(onnx::GraphProto& graph, const std::function<void(onnx::GraphProto&)>& visit);

/// A message's floating-point initializers, and who reads each value. Branches are included.
class Initializers {
 public:
  Initializers(onnx::ModelProto& model, TensorContents& contents);

  onnx::ModelProto& model() const { return model_; }
  const std::vector<onnx::TensorProto*>& all() const { return all_; }
  const std::vector<onnx::NodeProto*>& nodes() const { return nodes_; }

  /// Null if there is none of that name.
  onnx::TensorProto* find(const std::string& name) const;

  SourceTensor& tensor(const onnx::TensorProto* proto) const { return contents_.at(proto); }
  const io::StoredTensor& contents(const onnx::TensorProto* proto) const { return tensor(proto).contents; }

  std::int64_t count(const onnx::TensorProto* proto) const {
    return element_count(contents(proto).type.shape);
  }
  /// As they were when this was made.
  const std::vector<Reading>& readings(const std::string& value) const;

  /// `wanted`, with a number if a value has that name.
  std::string unused_name(const std::string& wanted);

  /// Adds one to the main graph.
  onnx::TensorProto* add(const std::string& name, const io::StoredTensor& contents);
  onnx::TensorProto* add_copy(const std::string& name, const onnx::TensorProto* original);

 private:
  onnx::ModelProto& model_;
  TensorContents& contents_;
  std::vector<onnx::TensorProto*> all_;
  std::vector<onnx::NodeProto*> nodes_;
  std::unordered_map<std::string, onnx::TensorProto*> by_name_;
  std::unordered_map<std::string, std::vector<Reading>> readings_;
  std::set<std::string> names_;
};

}  // namespace troupe::graph::importer
