// Checks the operators against ONNX's backend tests, ONNX Runtime's answers and finite differences.

#include <algorithm>
#include <numeric>

#include "graph/differentiate.h"
#include "graph/operations.h"
#include "io/catalog.h"
#include "models/onnx_file.h"
#include "onnx/running.h"
#include "troupe/pipeline.h"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

Tensors run_model(const fs::path& model, const Tensors& inputs) {
  Pipeline pipeline{model, {.devices = parse_devices("cpu,cpu"), .micro_batches = 1}};
  return pipeline.submit(inputs).get();
}

/// Which elements a Dropout drops is each runtime's own affair, so only those that both kept are compared.
void zero_where_either_dropped(const Tensor& first, const Tensor& second) {
  const std::vector<double> one = numbers_in(first);
  const std::vector<double> other = numbers_in(second);
  const std::size_t width = byte_width(first.element());
  for (std::size_t index = 0; index < one.size() && first.type() == second.type(); ++index) {
    if (one[index] != 0 && other[index] != 0) continue;
    for (const Tensor& tensor : {first, second})
      std::ranges::fill(tensor.bytes().subspan(index * width, width), std::byte{});
  }
}

/// A refusal must list what is unsupported, or name one of the model's nodes. Four cases have data
/// that contradicts their own model, and there it names the input.
bool names_its_cause(std::string_view refusal, const graph::Model* model) {
  if (!model) return refusal.find("does not support:") != std::string_view::npos;
  const auto is_named = [&](const graph::ModelInput& input) {
    return refusal.find(fmt::format("input \"{}\" has the shape", input.name)) != std::string_view::npos;
  };
  if (std::ranges::any_of(model->inputs, is_named)) return true;
  return std::ranges::any_of(model->nodes, [&](const graph::ModelNode& node) {
    return refusal.find(fmt::format("{} \"{}\": ", node.operator_type, node.name)) != std::string_view::npos;
  });
}

/// Whether the case ran and its answer can be checked in full. A wrong one fails the test.
bool run_case(const fs::path& folder) {
  const std::string name = folder.filename();
  SCOPED_TRACE(name);
  const bool is_random =
      name.starts_with("test_training_dropout") && name.find("zero_ratio") == std::string::npos;
  std::shared_ptr<const graph::Model> model;
  try {
    model = graph::load_onnx(folder / "model.onnx");
    Tensors inputs;
    for (const auto& input : model->inputs)
      inputs.emplace(input.name, read_case_tensor(folder, "input", inputs.size()));
    const Tensors outputs = run_model(folder / "model.onnx", inputs);
    for (std::size_t index = 0; index < model->outputs.size(); ++index) {
      const Tensor& actual = outputs.at(model->outputs[index]);
      const Tensor expected = read_case_tensor(folder, "output", index);
      if (is_random) zero_where_either_dropped(actual, expected);
      // ONNX 1.12 truncated to bfloat16 where the standard rounds, so that may differ by one unit.
      EXPECT_TRUE(is_close(actual, expected, expected.element() == ElementType::bfloat16 ? 0x1p-7 : 1e-3));
    }
    return !is_random;
  } catch (const Refusal& refusal) {
    EXPECT_TRUE(names_its_cause(refusal.what(), model.get())) << refusal.what();
  } catch (const Error& error) {
    ADD_FAILURE() << error.what();
  }
  return false;
}

std::ptrdiff_t run_suite(const char* suite) {
  const fs::directory_iterator cases{fs::path{TROUPE_ONNX_TESTDATA} / suite};
  const std::ptrdiff_t passed =
      std::count_if(begin(cases), end(cases), [](const auto& entry) { return run_case(entry.path()); });
  testing::Test::RecordProperty(suite, static_cast<int>(passed));
  return passed;
}

TEST(OnnxBackend, NodeTestsPassOrAreRefusedByName) { EXPECT_GE(run_suite("node"), 830); }

TEST(OnnxBackend, OldPyTorchExportsPassOrAreRefusedByName) {
  EXPECT_GE(run_suite("pytorch-converted"), 75);
  EXPECT_GE(run_suite("pytorch-operator"), 28);
}

/// The cases of data/make_cases.py and make_contrib_cases.py, whose operands are all initializers.
class OperatorCases : public testing::TestWithParam<const char*> {
 protected:
  fs::path file(const char* extension) const {
    return fs::path{TROUPE_ONNX_CASES} / (std::string{GetParam()} + extension);
  }
};

TEST_P(OperatorCases, MatchOnnxRuntime) {
  const io::Catalog answers = io::open_tensors(file(".npz"));
  const Tensors outputs = run_model(file(".onnx"), {});
  ASSERT_EQ(outputs.size(), answers.names().size());
  for (const auto& [name, actual] : outputs) {
    EXPECT_TRUE(is_close(actual, io::load(answers.at(name)), 1e-5, 1e-5)) << name;
  }
}

/// Makes the only output a random weighted sum of itself.
graph::Graph with_scalar_loss(graph::Graph forward, graph::Origin origin) {
  graph::Builder builder{std::move(forward)};
  builder.set_origin(origin);
  graph::Output& output = builder.graph().outputs.at(0);
  const graph::Value result{builder, output.node};
  const graph::Value weighted = result * builder.literal(random_floats(result.shape(), 7));
  output.node = reshape(sum(weighted, all_axes(weighted)), {}).index();
  return std::move(builder).finish();
}

double loss_after_nudge(const graph::Graph& graph, std::vector<Tensor> weights, std::size_t parameter,
                        const Tensor& direction, float distance) {
  const Tensor nudged{direction.type()};
  std::ranges::transform(weights[parameter].values<float>(), direction.values<float>(),
                         nudged.values<float>().begin(),
                         [&](float value, float step) { return value + distance * step; });
  weights[parameter] = nudged;
  return numbers_in(graph::Interpreter{graph, {}, weights}.value(graph.outputs[0].node)).at(0);
}

TEST_P(OperatorCases, HaveTheGradientsOfFiniteDifferences) {
  constexpr float distance = 5e-4F;
  const auto model = graph::load_onnx(file(".onnx"));
  const std::vector<Tensor> weights = weights_of(*model);
  std::vector<bool> learnable;
  for (const auto& parameter : model->parameters) learnable.push_back(parameter.learnable);
  for (const std::string& name : model->outputs) {
    const graph::Graph forward = model->lower({.outputs = {name}});
    if (!is_floating(forward.nodes[forward.outputs[0].node].type.element)) continue;
    const graph::Graph loss = with_scalar_loss(forward, static_cast<graph::Origin>(model->nodes.size() - 1));
    const graph::Graph backward = differentiate(loss, learnable);
    const graph::Interpreter values{backward, {}, weights};
    for (const graph::Node& node : loss.nodes) {
      const auto* parameter = node.as<graph::Parameter>();
      if (!parameter || !learnable[parameter->index]) continue;
      const auto [lowest, highest] = std::ranges::minmax(weights[parameter->index].values<float>());
      const Tensor direction = random_floats(node.type.shape, parameter->index, std::max(-lowest, highest));
      const double slope = (loss_after_nudge(loss, weights, parameter->index, direction, distance) -
                            loss_after_nudge(loss, weights, parameter->index, direction, -distance)) /
                           (2 * distance);
      const std::vector<double> gradient = numbers_in(values.gradient(parameter->index).value_or(Tensor{}));
      EXPECT_NEAR(
          std::inner_product(gradient.begin(), gradient.end(), direction.values<float>().begin(), 0.0), slope,
          5e-3 * (1 + std::abs(slope)))
          << name << " by " << model->parameters[parameter->index].name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Opsets, OperatorCases,
                         testing::Values("opset_9", "opset_23", "contrib", "quantized"));

}  // namespace
}  // namespace troupe::test
