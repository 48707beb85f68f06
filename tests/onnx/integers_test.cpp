// The cases of data/make_integer_cases.py.

#include "graph/fuse.h"
#include "graph/precision.h"
#include "onnx/running.h"
#include "troupe/pipeline.h"

namespace troupe::test {
namespace {

std::filesystem::path integer_cases(const char* extension) {
  return (std::filesystem::path{TROUPE_ONNX_CASES} / "integers").replace_extension(extension);
}

TEST(QuantisedProducts, MatchOnnxRuntime) {
  const io::Catalog answers = io::open_tensors(integer_cases(".npz"));
  Pipeline pipeline{integer_cases(".onnx"), {.devices = parse_devices("cpu,cpu"), .micro_batches = 1}};
  const Tensors outputs = pipeline.submit({}).get();
  ASSERT_EQ(outputs.size(), answers.names().size());
  for (const auto& [name, actual] : outputs)
    EXPECT_TRUE(is_close(actual, io::load(answers.at(name)), 1e-5, 1e-5)) << name;
}

TEST(QuantisedProducts, MultiplyIntegers) {
  const auto model = graph::load_onnx(integer_cases(".onnx"));
  const graph::Graph graph = graph::complete_for_inference(graph::fuse(model->lower({})), Precision::model);
  std::size_t products = 0;
  for (const graph::Node& node : graph.nodes) {
    EXPECT_FALSE(node.as<kernels::MatMul>() || node.as<kernels::Convolution>()) << to_string(node.type);
    if (node.as<kernels::IntegerMatMul>()) ++products;
  }
  EXPECT_EQ(products, model->outputs.size());
}

}  // namespace
}  // namespace troupe::test
