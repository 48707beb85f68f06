// Every operator, given 16 bits, must give its float32 answer rounded once. The conformance tests hold that
// answer to ONNX's and ONNX Runtime's.

#include <onnx/onnx_pb.h>

#include <fstream>
#include <limits>
#include <set>

#include "graph/fuse.h"
#include "graph/precision.h"
#include "onnx/running.h"
#include "support/files.h"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

struct HalfType {
  onnx::TensorProto::DataType type;
  double rounding;  ///< The most, relative to the value.
  double overflow;  ///< The least that rounds to infinity.
};

bool has_separate_nodes(const onnx::GraphProto& graph) {
  std::set<std::string> computed;
  for (const onnx::NodeProto& node : graph.node()) {
    if (std::ranges::any_of(node.input(), [&](const std::string& name) { return computed.contains(name); }))
      return false;
    if (std::ranges::count(node.attribute(), "body", &onnx::AttributeProto::name) > 0) return false;
    for (const std::string& name : node.output()) {
      if (!name.empty()) computed.insert(name);
    }
  }
  return true;
}

/// Casts each float32 input and weight to each of the `types` in turn.
onnx::ModelProto with_casts(onnx::ModelProto model, const std::vector<onnx::TensorProto::DataType>& types) {
  onnx::GraphProto& graph = *model.mutable_graph();
  std::set<std::string> sources;
  for (const auto& input : graph.input()) {
    if (input.type().tensor_type().elem_type() == onnx::TensorProto::FLOAT) sources.insert(input.name());
  }
  for (const auto& weight : graph.initializer()) {
    if (weight.data_type() == onnx::TensorProto::FLOAT) sources.insert(weight.name());
  }
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (std::string& name : *node.mutable_input())
      name.append(sources.contains(name) ? types.size() : 0, '\'');
  }
  for (std::string name : sources) {
    for (const auto type : types) {
      onnx::NodeProto& cast = *graph.add_node();
      cast.set_op_type("Cast");
      cast.add_input(name);
      cast.add_output(name += '\'');
      onnx::AttributeProto& to = *cast.add_attribute();
      to.set_name("to");
      to.set_type(onnx::AttributeProto::INT);
      to.set_i(type);
    }
  }
  return model;
}

class Rounding : public testing::TestWithParam<HalfType> {
 protected:
  /// Gives the number of outputs that were compared.
  int compare(const fs::path& file) const {
    onnx::ModelProto proto;
    std::ifstream stream{file, std::ios::binary};
    if (!proto.ParseFromIstream(&stream) || !has_separate_nodes(proto.graph())) return 0;
    // Both get as many nodes, since a Dropout draws by its place among them.
    const auto narrow = load(with_casts(proto, {GetParam().type, GetParam().type}), "narrow.onnx");
    const auto wide = load(with_casts(proto, {GetParam().type, onnx::TensorProto::FLOAT}), "wide.onnx");
    wide->check_support({});
    Tensors inputs;
    for (const auto& input : wide->inputs)
      inputs.emplace(input.name, read_case_tensor(file.parent_path(), "input", inputs.size()));
    int compared = 0;
    for (const onnx::NodeProto& node : proto.graph().node()) {
      if (has_narrow_factors(node)) continue;
      for (const std::string& name : node.output()) {
        if (std::ranges::count(wide->outputs, name) == 0) continue;
        const Tensors actual = run(*narrow, inputs, name);
        for (const auto& [part, exact] : run(*wide, inputs, name)) {
          EXPECT_TRUE(is_close(as_float64(actual.at(part)), with_overflow(exact), GetParam().rounding, 4e-6))
              << part << " of " << file;
          ++compared;
        }
      }
    }
    return compared;
  }

 private:
  /// These compute the factors of their products, which are then held in 16 bits.
  static bool has_narrow_factors(const onnx::NodeProto& node) {
    const std::string& type = node.op_type();
    const auto rotates = [](const onnx::AttributeProto& one) {
      return one.name() == "do_rotary" && one.i() != 0;
    };
    const bool has_bias = type == "MultiHeadAttention" && node.input_size() > 3 && !node.input(3).empty();
    return !node.domain().empty() && (type == "Attention" || type == "MatMulNBits" || has_bias ||
                                      std::ranges::any_of(node.attribute(), rotates));
  }

  std::shared_ptr<const graph::Model> load(const onnx::ModelProto& proto, const std::string& name) const {
    std::ofstream{folder_ / name, std::ios::binary} << proto.SerializeAsString();
    return graph::load_onnx(folder_ / name);
  }

  /// The output, or its parts if it is a sequence.
  static Tensors run(const graph::Model& model, Tensors inputs, const std::string& output) {
    graph::Binding binding = binding_for(inputs);
    binding.outputs = {output};
    const graph::Graph graph = graph::absorb_rounding(graph::fuse(model.lower(binding)), Precision::model);
    inputs.emplace(graph::random_key_input, Tensor::of<std::int64_t>({3}, {1, 0, 0}));
    return graph::Interpreter{graph, inputs, weights_of(model)}.outputs();
  }

  static Tensor as_float64(const Tensor& tensor) { return Tensor::of(tensor.shape(), numbers_in(tensor)); }

  static Tensor with_overflow(const Tensor& tensor) {
    std::vector<double> numbers = numbers_in(tensor);
    for (double& number : numbers) {
      if (tensor.element() == ElementType::float32 && std::abs(number) >= GetParam().overflow)
        number = std::copysign(std::numeric_limits<double>::infinity(), number);
    }
    return Tensor::of(tensor.shape(), numbers);
  }

  TemporaryFolder folder_;
};

TEST_P(Rounding, HappensOnceInTheNodeTests) {
  int compared = 0;
  for (const auto& entry : fs::directory_iterator{fs::path{TROUPE_ONNX_TESTDATA} / "node"}) {
    try {
      compared += compare(entry.path() / "model.onnx");
    } catch (const Refusal&) {
      continue;  // The conformance tests see to what is refused, and the count to how much.
    }
  }
  EXPECT_GE(compared, 872);
}

TEST_P(Rounding, HappensOnceInTheOperatorCases) {
  for (const char* name : {"opset_9.onnx", "opset_20.onnx", "opset_23.onnx", "contrib.onnx"})
    EXPECT_GE(compare(fs::path{TROUPE_ONNX_CASES} / name), 10) << name;
}

INSTANTIATE_TEST_SUITE_P(HalfTypes, Rounding,
                         testing::Values(HalfType{onnx::TensorProto::FLOAT16, 0x1p-11, 0x1.ffep15},
                                         HalfType{onnx::TensorProto::BFLOAT16, 0x1p-8, 0x1.ffp127}));

}  // namespace
}  // namespace troupe::test
