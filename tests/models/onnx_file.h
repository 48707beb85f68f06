#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "troupe/tensor.h"

// Writes small ONNX files for tests. It checks nothing, so it can write bad ones too.
//
//   OnnxFile file;
//   const auto x = file.input("x", ElementType::float32, {"batch", 4});
//   const auto w = file.initializer("w", random_floats({3, 4}, /*seed=*/1));
//   file.output("y", file.node("Relu", {file.node("Gemm", {x, w}, {{"transB", 1}})}));
//   file.save(folder / "model.onnx");
namespace troupe::test {

struct OnnxGraph;

/// Stands, in a function, for an attribute of the node that calls it.
struct AttributeReference {
  std::string name;
};

using OnnxAttribute =
    std::variant<std::int64_t, double, std::string, Shape, std::vector<double>, std::vector<std::string>,
                 Tensor, std::shared_ptr<OnnxGraph>, AttributeReference>;
using OnnxAttributes = std::map<std::string, OnnxAttribute>;

struct OnnxNode {
  std::string type;
  std::vector<std::string> inputs;  ///< "" leaves one out, here and among the outputs.
  std::vector<std::string> outputs;
  OnnxAttributes attributes;
  std::string name;
  std::string domain;
  std::map<std::string, std::string> metadata;
};

/// A size, or the label of a free one.
using OnnxDimension = std::variant<std::int64_t, std::string>;

struct OnnxInput {
  std::string name;
  ElementType element = ElementType::float32;
  std::vector<OnnxDimension> dimensions;
};

struct OnnxInitializer {
  std::string name;
  Tensor tensor;

  /// If there are any, these are written as its external data's entries, and its elements are not.
  std::map<std::string, std::string> external_entries;
};

/// The methods return the name of the value that they make.
struct OnnxGraph {
  std::string input(std::string name, ElementType element, std::vector<OnnxDimension> dimensions);
  std::string initializer(std::string name, Tensor tensor);

  /// A Constant node's.
  std::string constant(Tensor tensor);
  std::string integers(const Shape& list);
  std::string number(float scalar);

  /// A node with one output. It is named like "Relu_3" by default, and its output "Relu_3.out".
  std::string node(const std::string& type, std::vector<std::string> operands, OnnxAttributes attributes = {},
                   std::string name = {});

  /// Renames a node's output, and makes it the graph's.
  void output(const std::string& name, const std::string& value);

  std::vector<OnnxInput> inputs;
  std::vector<OnnxInitializer> initializers;
  std::vector<OnnxNode> nodes;
  std::vector<std::string> outputs;
  std::vector<OnnxInput> typed_outputs;  ///< They follow the others.
};

struct OnnxFunction {
  std::string domain;
  std::string name;
  OnnxGraph body;
  OnnxAttributes defaults;
};

struct OnnxFile : OnnxGraph {
  /// Returns `path`.
  std::filesystem::path save(const std::filesystem::path& path) const;

  std::int64_t opset = 20;
  std::string producer;
  std::vector<OnnxFunction> functions;

  /// If it is set, the main graph's floating-point initializers go into this file, beside the model.
  std::string data_file;
};

/// Uniform in [-scale, scale), and the same on every machine.
Tensor random_floats(const Shape& shape, std::uint64_t seed, float scale = 1);

/// int64, uniform in [0, bound).
Tensor random_integers(const Shape& shape, std::uint64_t seed, std::int64_t bound);

}  // namespace troupe::test
