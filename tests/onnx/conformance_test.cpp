// Checks the operators against ONNX's backend tests, ONNX Runtime's answers and finite differences.

#include <onnx/onnx-data_pb.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <utility>

#include "graph/differentiate.h"
#include "graph/operations.h"
#include "io/catalog.h"
#include "io/tensor_proto.h"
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

/// A refusal must list what is unsupported, or name one of the model's nodes. A few cases have data
/// that contradicts their own model, and there it names the input.
bool names_its_cause(std::string_view refusal, const graph::Model* model) {
  if (refusal.find("does not support:") != std::string_view::npos) return true;
  if (!model) return false;
  const auto is_named = [&](const graph::ModelInput& input) {
    return refusal.find(fmt::format("input \"{}\" has the shape", input.name)) != std::string_view::npos;
  };
  if (std::ranges::any_of(model->inputs, is_named)) return true;
  return std::ranges::any_of(model->nodes, [&](const graph::ModelNode& node) {
    return refusal.find(fmt::format("{} \"{}\": ", node.operator_type, node.name)) != std::string_view::npos;
  });
}

/// The stored answers, by the names that troupe gives them. A sequence has one for each of its tensors.
Tensors expected_outputs(const fs::path& folder, const graph::Model& model, const Tensors& actual) {
  Tensors expected;
  for (std::size_t index = 0; const std::string& name : model.outputs) {
    if (actual.contains(name)) {
      expected[name] = read_case_tensor(folder, "output", index++);
      continue;
    }
    std::ifstream file{folder / "test_data_set_0" / fmt::format("output_{}.pb", index++), std::ios::binary};
    onnx::OptionalProto stored;
    const bool is_optional = folder.filename().string().ends_with("_opt");
    EXPECT_TRUE(is_optional ? stored.ParseFromIstream(&file)
                            : stored.mutable_sequence_value()->ParseFromIstream(&file));
    for (int place = 0; const onnx::TensorProto& tensor : stored.sequence_value().tensor_values())
      expected[fmt::format("{}.{}", name, place++)] = io::decode(tensor);
  }
  return expected;
}

struct SuiteOutcome {
  int passed = 0;
  int refused = 0;
  int random = 0;  ///< Their numbers are each runtime's own, so that only part of the answer can be checked.
  std::map<std::string, std::string> differences;
};

void run_case(const fs::path& folder, SuiteOutcome& outcome) {
  const std::string name = folder.filename();
  SCOPED_TRACE(name);
  const bool drops =
      name.starts_with("test_training_dropout") && name.find("zero_ratio") == std::string::npos;
  const bool draws = name.starts_with("test_bernoulli");
  std::shared_ptr<const graph::Model> model;
  try {
    model = graph::load_onnx(folder / "model.onnx");
    model->check_support({});
    Tensors inputs;
    for (const auto& input : model->inputs)
      inputs.emplace(input.name, read_case_tensor(folder, "input", inputs.size()));
    const Tensors outputs = run_model(folder / "model.onnx", inputs);
    const Tensors answers = expected_outputs(folder, *model, outputs);
    ASSERT_EQ(outputs.size(), answers.size());
    for (const auto& [output, expected] : answers) {
      const Tensor& actual = outputs.at(output);
      if (drops || draws) zero_where_either_dropped(actual, expected);
      // ONNX 1.12 truncated to bfloat16 where the standard rounds, so that may differ by one unit.
      // ONNX's own runner allows transforms 1e-6, since their stored zeros are rounding errors of float32.
      const auto agrees =
          is_close(actual, expected, expected.element() == ElementType::bfloat16 ? 0x1p-7 : 1e-3,
                   name.starts_with("test_dft") ? 1e-6 : 1e-7);
      if (!agrees) outcome.differences.try_emplace(name, agrees.message());
    }
    if (!outcome.differences.contains(name)) ++(drops || draws ? outcome.random : outcome.passed);
  } catch (const Refusal& refusal) {
    EXPECT_TRUE(names_its_cause(refusal.what(), model.get())) << refusal.what();
    ++outcome.refused;
  } catch (const Error& error) {
    ADD_FAILURE() << error.what();
  }
}

/// Gives the number that pass. Any that differs, but for the `known` ones, fails the test.
int run_suite(const fs::path& folder, const std::set<std::string>& known = {}) {
  SuiteOutcome outcome;
  for (const auto& entry : fs::directory_iterator{folder}) run_case(entry.path(), outcome);
  for (const auto& [name, difference] : outcome.differences)
    EXPECT_TRUE(known.contains(name)) << name << ": " << difference;
  for (const std::string& name : known)
    EXPECT_TRUE(outcome.differences.contains(name)) << name << " no longer differs";
  fmt::print("{}: {} pass, {} are random, {} are refused, {} differ\n", folder.string(), outcome.passed,
             outcome.random, outcome.refused, outcome.differences.size());
  return outcome.passed;
}

TEST(OnnxBackend, NodeTestsPassOrAreRefusedByName) {
  EXPECT_GE(run_suite(TROUPE_ONNX_TESTDATA "/node"), 867);
}

TEST(OnnxBackend, CurrentNodeTestsPassOrAreRefusedByName) {
  if (!fs::exists(TROUPE_ONNX_WHEEL)) GTEST_SKIP() << "scripts/setup fetches them";
  // docs/operators.md says why these differ.
  const std::set<std::string> known{"test_attention_3d_with_past_and_present_qk_matmul_bias",
                                    "test_attention_3d_with_past_and_present_qk_matmul_softcap",
                                    "test_attention_4d_with_past_and_present_qk_matmul_bias",
                                    "test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask",
                                    "test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
                                    "test_attention_4d_with_past_and_present_qk_matmul_bias_4d_mask",
                                    "test_attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal",
                                    "test_attention_4d_with_qk_matmul_bias",
                                    "test_attention_4d_with_qk_matmul_softcap",
                                    "test_qlinearmatmul_2D_int8_float16",
                                    "test_qlinearmatmul_2D_int8_float32",
                                    "test_qlinearmatmul_3D_int8_float16",
                                    "test_qlinearmatmul_3D_int8_float32",
                                    "test_resize_downsample_scales_cubic_align_corners",
                                    "test_resize_downsample_scales_linear_align_corners"};
  EXPECT_GE(run_suite(TROUPE_ONNX_WHEEL "/onnx/backend/test/data/node", known), 1411);
}

TEST(OnnxBackend, OldPyTorchExportsPassOrAreRefusedByName) {
  EXPECT_GE(run_suite(TROUPE_ONNX_TESTDATA "/pytorch-converted"), 75);
  EXPECT_GE(run_suite(TROUPE_ONNX_TESTDATA "/pytorch-operator"), 28);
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

double dot(const Tensor& left, const Tensor& right) {
  const std::vector<double> numbers = numbers_in(left);
  return std::inner_product(numbers.begin(), numbers.end(), numbers_in(right).begin(), 0.0);
}

/// Makes the only output a weighted sum of itself.
graph::Graph with_scalar_loss(graph::Graph forward, const Tensor& factors, graph::Origin origin) {
  graph::Builder builder{std::move(forward)};
  builder.set_origin(origin);
  graph::Output& output = builder.graph().outputs.at(0);
  const graph::Value weighted = graph::Value{builder, output.node} * builder.literal(factors);
  output.node = reshape(sum(weighted, all_axes(weighted)), {}).index();
  return std::move(builder).finish();
}

/// The slope of that sum as one parameter moves. Steps short enough to pass no kink magnify the rounding of
/// float32, so the sum is in float64 and several steps are pooled.
double finite_slope(const graph::Graph& forward, const Tensor& factors, std::vector<Tensor> weights,
                    std::size_t parameter, const Tensor& direction) {
  const Tensor start = std::exchange(weights[parameter], Tensor{direction.type()});
  const auto loss_at = [&](float distance) {
    std::ranges::transform(start.values<float>(), direction.values<float>(),
                           weights[parameter].values<float>().begin(),
                           [&](float value, float step) { return value + distance * step; });
    return dot(graph::Interpreter{forward, {}, weights}.value(forward.outputs[0].node), factors);
  };
  double rise = 0;
  double run = 0;
  for (const float distance : {5e-4F, 4.7e-4F, 4.4e-4F, 4.1e-4F}) {
    rise += loss_at(distance) - loss_at(-distance);
    run += 2 * distance;
  }
  return rise / run;
}

TEST_P(OperatorCases, HaveTheGradientsOfFiniteDifferences) {
  const auto model = graph::load_onnx(file(".onnx"));
  const std::vector<Tensor> weights = weights_of(*model);
  std::vector<bool> learnable;
  for (const auto& parameter : model->parameters) learnable.push_back(parameter.learnable);
  for (const std::string& name : model->outputs) {
    const graph::Graph forward = model->lower({.outputs = {name}});
    const TensorType& output = forward.nodes[forward.outputs[0].node].type;
    if (!is_floating(output.element)) continue;
    const Tensor factors = random_floats(output.shape, 7);
    const graph::Graph loss =
        with_scalar_loss(forward, factors, static_cast<graph::Origin>(model->nodes.size() - 1));
    const graph::Graph backward = differentiate(loss, learnable);
    const graph::Interpreter values{backward, {}, weights};
    for (const graph::Node& node : loss.nodes) {
      const auto* parameter = node.as<graph::Parameter>();
      if (!parameter || !learnable[parameter->index]) continue;
      const auto [lowest, highest] = std::ranges::minmax(weights[parameter->index].values<float>());
      const Tensor direction = random_floats(node.type.shape, parameter->index, std::max(-lowest, highest));
      const double slope = finite_slope(forward, factors, weights, parameter->index, direction);
      EXPECT_NEAR(dot(values.gradient(parameter->index).value_or(Tensor{}), direction), slope,
                  5e-3 * (1 + std::abs(slope)))
          << name << " by " << model->parameters[parameter->index].name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Opsets, OperatorCases,
                         testing::Values("opset_9", "opset_20", "opset_23", "contrib", "quantized", "experts",
                                         "packed"));

}  // namespace
}  // namespace troupe::test
