#include <limits>
#include <numeric>

#include "graph/attention.h"
#include "graph/differentiate.h"
#include "graph/fuse.h"
#include "graph/loss.h"
#include "graph/support.h"

namespace troupe::graph {
namespace {

using Pass = kernels::Convolution::Pass;

double loss_of(const Graph& graph, const Tensors& inputs, const std::vector<Tensor>& parameters) {
  return numbers_of(Interpreter{graph, inputs, parameters}.value(graph.outputs[0].node))[0];
}

Graph differentiate_all(const Graph& graph, std::size_t parameters) {
  Graph result = differentiate(graph, std::vector<bool>(parameters, true));
  expect_ordered(result);
  return result;
}

std::vector<double> gradient_of(const Interpreter& run, ParameterIndex index, const Tensor& parameter) {
  const std::optional<Tensor> gradient = run.gradient(index);
  if (!gradient) return std::vector<double>(element_count(parameter.shape()));
  EXPECT_EQ(gradient->type(), parameter.type());
  return numbers_of(*gradient);
}

std::vector<double> central_differences(const Tensor& varied, const std::function<double()>& loss) {
  constexpr double step = 1e-6;
  std::vector<double> slopes;
  for (double& number : varied.values<double>()) {
    const double kept = number;
    number = kept + step;
    const double above = loss();
    number = kept - step;
    slopes.push_back((above - loss()) / (2 * step));
    number = kept;
  }
  return slopes;
}

/// Weighs each element differently, so that a misplaced one shows.
Value weighted_sum(Value y) {
  std::mt19937_64 random{1};
  return reshape(sum(y * y.builder().literal(random_tensor(y.type(), random)), all_axes(y)), {});
}

/// Checks the gradient for every parameter, with the formula in one origin and spread over many.
void check_at(const std::vector<Tensor>& parameters, const std::function<Value(Values)>& formula,
              std::source_location where = std::source_location::current()) {
  const testing::ScopedTrace trace{where.file_name(), static_cast<int>(where.line()), "in this formula"};
  const Graph graph = graph_of(parameters, [&](Values x) { return weighted_sum(formula(x)); });
  const Graph together = differentiate_all(graph, parameters.size());
  const Graph apart = differentiate_all(with_separate_origins(graph), parameters.size());
  for (ParameterIndex index = 0; index < std::ssize(parameters); ++index) {
    const auto expected =
        central_differences(parameters[index], [&] { return loss_of(graph, {}, parameters); });
    for (const Graph* backward : {&together, &apart}) {
      expect_near(gradient_of({*backward, {}, parameters}, index, parameters[index]), expected, 1e-6);
    }
  }
}

void check(const std::vector<Shape>& shapes, const std::function<Value(Values)>& formula,
           std::source_location where = std::source_location::current()) {
  check_at(random_tensors(shapes), formula, where);
}

TEST(Gradients, OfEveryUnaryFunction) {
  for (int number = 0; number <= static_cast<int>(UnaryFunction::gelu_tanh); ++number) {
    using enum UnaryFunction;
    SCOPED_TRACE(number);
    const auto function = static_cast<UnaryFunction>(number);
    const bool positive = function == sqrt || function == log || function == acosh || function == reciprocal;
    check({{2, 4}}, [&](Values x) { return unary(function, x[0] * 0.9 + (positive ? 2 : 0)); });
  }
}

TEST(Gradients, OfEveryBinaryFunctionWithBroadcasting) {
  for (int number = 0; number <= static_cast<int>(BinaryFunction::maximum); ++number) {
    SCOPED_TRACE(number);
    const auto function = static_cast<BinaryFunction>(number);
    const double shift = function == BinaryFunction::power ? 4 : 0;
    const auto formula = [&](Values x) { return binary(function, x[0] * 3 + shift, x[1] + 1.5); };
    check({{2, 3}, {2, 3}}, formula);
    check({{2, 1, 3}, {4, 1}}, formula);
    check({{3}, {}}, formula);
  }
}

TEST(Gradients, OfPowersAtZeroAndOfNegativeBases) {
  const Tensor bases = Tensor::of<double>({3}, {0, -2, 1.5});
  for (const double exponent : {0, 1, 2, 3})
    check_at({bases}, [&](Values x) { return power(x[0], exponent); });
  check_at({bases}, [](Values x) { return power(x[0], cast(listed(x[0], {3}, {0, 3, 2}), x[0].element())); });
  check({{3}}, [](Values x) { return power(cast(listed(x[0], {3}, {0, 3, 2}), x[0].element()), x[0] + 2); });
}

TEST(Gradients, OfSelectionsAndRepeatedOperands) {
  check({{2, 3}, {3}}, [](Values x) { return select(less(x[0], x[1]), x[0] * x[0], x[1]); });
  check({{3}}, [](Values x) { return maximum(x[0], x[0]) + x[0] / (x[0] + 3) - x[0]; });
  check({{3}}, [](Values x) { return x[0] * cast(cast(x[0] * 5, ElementType::int32), x[0].element()); });
}

TEST(Gradients, OfViews) {
  check({{2, 3, 4}}, [](Values x) { return reshape(transpose(x[0], {1, 2, 0}), {4, 6}); });
  check({{3, 1}}, [](Values x) { return broadcast_to(x[0], {2, 3, 4}); });
  check({{5, 7}}, [](Values x) { return slice(slice(exp(x[0]), 0, 1, 3), 1, 6, 3, -2); });
  check({{4, 3}}, [](Values x) { return flip(x[0], 0) * x[0]; });
}

TEST(Gradients, OfRandomSlicesOfOneValue) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    check({{4, 5}}, [&](Values x) {
      std::mt19937_64 random{seed};
      const Value whole = seed % 2 == 0 ? x[0] : exp(x[0]);
      std::vector<Value> parts;
      while (parts.size() < 6) {
        Value part = whole;
        for (const std::int64_t axis : {0, 1}) {
          const auto count = static_cast<std::int64_t>(1 + random() % whole.size(axis));
          part =
              slice(part, axis, static_cast<std::int64_t>(random() % (whole.size(axis) - count + 1)), count);
        }
        parts.push_back(reshape(part, {-1}));
      }
      return concat(parts, 0);
    });
  }
}

TEST(Gradients, OfPadsGathersAndScatters) {
  check({{2, 3}, {}}, [](Values x) { return pad(x[0], x[1], {4, 8}, {1, 2}, {1, 2}); });
  check({{2, 1}, {2, 3}}, [](Values x) { return concat({x[0], x[1], x[0]}, 1); });
  check({{4, 3}}, [](Values x) { return gather(x[0], listed(x[0], {2, 2}, {3, 0, -1, 1}), 0); });
  for (const std::int64_t axis : {0, 1}) {
    check({{3, 4}},
          [&](Values x) { return gather(swap_axes(x[0], 0, 1), listed(x[0], {3}, {2, 0, 2}), axis); });
  }
  check({{2, 3}}, [](Values x) { return gather_elements(x[0], sort_positions(x[0], 1, true), 1); });
  for (int number = 0; number <= static_cast<int>(Reduction::replace); ++number) {
    SCOPED_TRACE(number);
    check({{2, 4}, {2, 3}}, [&](Values x) {
      const Value indices = listed(x[0], {2, 3}, {1, 3, 1, -4, 2, 0});
      return scatter_elements(x[0], indices, x[1], 1, static_cast<Reduction>(number));
    });
  }
}

TEST(Gradients, OfReductionsAndScans) {
  for (const Reduction reduction :
       {Reduction::sum, Reduction::product, Reduction::minimum, Reduction::maximum}) {
    check({{2, 3, 2}}, [&](Values x) { return reduce(reduction, x[0], {0, 2}); });
  }
  check({{2, 4}}, [](Values x) { return scan(Reduction::sum, x[0], 1); });
  check({{4, 2}}, [](Values x) { return scan(Reduction::product, x[0], 0); });
}

TEST(Gradients, OfProductsWithZerosAndOfTiedExtremes) {
  const Tensor zeros = Tensor::of<double>({3, 4}, {2, 0, 3, 5, 0, 2, 0, 3, 2, 3, 5, 0});
  check_at({zeros}, [](Values x) { return reduce(Reduction::product, x[0], {1}); });
  check_at({zeros}, [](Values x) { return scan(Reduction::product, x[0], 1); });
  check_at({zeros, converted(zeros, zeros.element())}, [](Values x) {
    return scatter_elements(x[0], listed(x[0], {4}, {0, 0, 1, 3}), x[1], 1, Reduction::product);
  });
  // A central difference also gives each of two equal extremes half.
  check_at({zeros}, [](Values x) { return reduce(Reduction::minimum, x[0], {1}); });
}

TEST(Gradients, OfMatrixProducts) {
  check({{2, 3, 4}, {4, 2}, {2}}, [](Values x) { return matmul(x[0], x[1], x[2]); });
  check({{4, 3}, {2, 4}}, [](Values x) { return matmul(swap_axes(x[0], 0, 1), swap_axes(x[1], 0, 1)); });
  check({{2, 1, 2, 3}, {3, 3, 2}, {2, 1}}, [](Values x) { return matmul(x[0], x[1], x[2]); });
  check({{3}, {2, 3, 2}, {2}}, [](Values x) { return matmul(matmul(x[0], x[1]), x[2]); });
  check({{3, 3}}, [](Values x) { return matmul(matmul(x[0], x[0]), swap_axes(x[0], 0, 1), x[0]); });
}

TEST(Gradients, OfEveryConvolutionPass) {
  const kernels::Window window{{2, 3}, {2, 1}, {1, 2}, {1, 2}};
  const Shape image{2, 4, 5, 4};
  const Shape weights{2, 2, 2, 3};
  const Shape result{2, 2, 3, 3};
  check({image, weights, {2}}, [&](Values x) { return convolve({Pass::forward, window, 2}, x, result); });
  check({result, weights}, [&](Values x) { return convolve({Pass::image_gradient, window, 2}, x, image); });
  check({image, result}, [&](Values x) { return convolve({Pass::weight_gradient, window, 2}, x, weights); });
}

TEST(Gradients, OfPools) {
  for (const auto kind : {kernels::Pool::Kind::sum, kernels::Pool::Kind::maximum}) {
    check({{2, 2, 5, 4}},
          [&](Values x) { return pool({kind, {{3, 2}, {2, 1}, {1, 2}, {1, 0}}}, x[0], {3, 3}); });
    check({{1, 2, 7}}, [&](Values x) { return pool({kind, {{2}, {2}, {1}, {0}}}, x[0], {3}); });
  }
}

TEST(Gradients, OfSoftmaxAndNormalization) {
  for (const bool flag : {false, true}) {
    check({{2, 3, 2}}, [&](Values x) { return softmax(x[0], 1, flag); });
    check({{2, 2, 4}, {4}, {4}}, [&](Values x) { return normalize({flag, 0.1}, x[0], x[1], x[2]); });
    check({{4}, {}}, [&](Values x) { return normalize({flag, 0}, x[0], x[1], {}); });
  }
  check({{2, 4}}, [](Values x) {
    return gather_elements(softmax(x[0], 1, true), listed(x[0], {2, 3}, {1, 1, 0, 3, 2, 0}), 1);
  });
}

TEST(Gradients, OfAGuardedSoftmaxStayFiniteInAWhollyMaskedRow) {
  check({{2, 3}}, [](Values x) {
    constexpr double never = -std::numeric_limits<double>::infinity();
    const Value mask = x[0].builder().literal(Tensor::of<double>({2, 3}, {0, 0, never, never, never, never}));
    const Value weights = softmax(x[0] + mask, -1);
    return select(equal(weights, weights), weights, scalar_like(weights, 0));
  });
}

TEST(Gradients, OfAttentionWithSharedHeadsALearnedMaskAndAQueryThatSeesNothing) {
  check({{1, 4, 3, 2}, {1, 2, 4, 2}, {1, 2, 4, 3}, {4, 1, 4}},
        [](Values x) { return attention(x[0], x[1], x[2], {0.7, x[3], -1}); });
  check({{2, 1, 3, 2}}, [](Values x) { return attention(x[0], x[0], x[0], {-2}); });
}

TEST(Gradients, OfHalfTypesFollowThoseOfFloat64) {
  const auto formula = [](Values x) {
    return weighted_sum(cast(softmax(normalize({true, 1e-5}, x[0], x[1], x[2]), -1), ElementType::float64));
  };
  const std::vector<Tensor> half = random_tensors({{4, 8}, {8}, {8}}, ElementType::float16);
  std::vector<Tensor> wide = half;
  for (Tensor& tensor : wide) tensor = converted(tensor, ElementType::float64);
  const Graph reference = graph_of(wide, formula);
  const Graph graph = differentiate_all(graph_of(half, formula), 3);
  for (ParameterIndex index = 0; index < 3; ++index) {
    expect_near(gradient_of({graph, {}, half}, index, half[index]),
                central_differences(wide[index], [&] { return loss_of(reference, {}, wide); }), 2e-3);
  }
}

const Node& behind_reshapes(const Graph& graph, NodeIndex index) {
  while (graph.nodes[index].as<Reshape>()) index = graph.nodes[index].inputs[0];
  return graph.nodes[index];
}

TEST(Differentiate, GivesATiedWeightAnEntryForEachUseThatCanAccumulateInPlace) {
  for (const Axes& stored : {Axes{0, 1}, Axes{1, 0}}) {
    FormulaModel model;
    model.add_input("tokens", {ElementType::int64, {5}});
    model.add_parameter("stored", random_tensors({stored[0] == 0 ? Shape{7, 3} : Shape{3, 7}})[0]);
    model.add_node("table", [&](const auto& in) { return transpose(in["stored"], stored); });
    model.add_node("head", [](const auto& in) { return swap_axes(unsqueeze(in["table"], 0), 1, 2); });
    model.add_node("embed", [](const auto& in) { return gather(in["table"], in["tokens"], 0); });
    model.add_node("logits", [](const auto& in) { return matmul(in["embed"], in["head"]); });
    model.add_node("loss", [](const auto& in) { return weighted_sum(in["logits"]); });
    model.outputs = {"loss"};

    const Graph graph = differentiate_all(model.lower_rows(2), 1);
    ASSERT_EQ(graph.gradients.size(), 2);
    EXPECT_EQ(graph.gradients[0].origin, 2);
    EXPECT_TRUE(behind_reshapes(graph, graph.gradients[0].node).as<kernels::Scatter>());
    EXPECT_EQ(graph.gradients[1].origin, 3);
    const Node& product = behind_reshapes(graph, graph.gradients[1].node);
    EXPECT_TRUE(product.as<kernels::MatMul>());
    EXPECT_EQ(product.inputs.size(), 2);
  }
}

TEST(Differentiate, SkipsFrozenWeightsAndWhatOnlyTheyNeed) {
  const Graph forward = graph_of(random_tensors({{2, 3}, {3, 3}, {3, 3}}),
                                 [](Values x) { return weighted_sum(matmul(matmul(x[0], x[1]), x[2])); });
  const Graph graph = differentiate(forward, {false, false, true});
  ASSERT_EQ(graph.gradients.size(), 1);
  EXPECT_EQ(graph.gradients[0].parameter, 2);
  EXPECT_EQ(count_of<kernels::MatMul>(graph), 3);
  EXPECT_EQ(differentiate(forward, {false, false, false}).nodes.size(), forward.nodes.size());
}

TEST(Differentiate, ConcatenatesSlicesAndKeepsOnlyTheOutputOfRelu) {
  const Graph forward = graph_of(random_tensors({{2, 9}}), [](Values x) {
    const Value y = relu(x[0] + 1);
    return weighted_sum(slice(y, 1, 0, 3) * slice(y, 1, 6, 3) + slice(y, 1, 3, 3));
  });
  const Graph graph = differentiate_all(with_separate_origins(forward), 1);
  EXPECT_EQ(count_of<kernels::Concat>(graph), 1);
  EXPECT_EQ(count_of<kernels::Pad>(graph), 0);
  const NodeIndex before_relu = std::ranges::find_if(graph.nodes, &Node::as<kernels::Unary>)->inputs[0];
  for (const Node& node : graph.nodes) {
    EXPECT_FALSE(node.backward && std::ranges::count(node.inputs, before_relu) > 0);
  }
}

/// The loss and gradients of a batch, summed over its micro-batches.
struct Totals {
  double loss = 0;
  std::vector<double> gradients;
};

Tensors micro_batch(const Tensors& batch, std::int64_t first, std::int64_t rows, double scale) {
  Tensors inputs{{std::string{loss_scale_input}, Tensor::of<double>({}, {scale})},
                 {std::string{random_key_input}, Tensor::of<std::int64_t>({3}, {5, 0, first})}};
  for (const auto& [name, tensor] : batch) {
    inputs.emplace(name == "labels" ? labels_input : name, tensor.rows(first, rows));
  }
  return inputs;
}

Totals totals_of(const FormulaModel& model, const Loss& loss, const Tensors& batch,
                 const std::vector<std::int64_t>& split) {
  const Tensor& labels = batch.at("labels");
  const double scale = mean_scale(loss, labels);
  Totals totals;
  std::int64_t first = 0;
  for (std::size_t part = 0; part < split.size(); first += split[part++]) {
    const TensorType type = labels.rows(first, split[part]).type();
    const auto last = static_cast<Origin>(model.nodes.size() - 1);
    const Graph graph = differentiate_all(add_loss(fuse(model.lower_rows(split[part])), loss, type, last),
                                          model.weights().size());
    const Interpreter run{graph, micro_batch(batch, first, split[part], scale), model.weights()};
    totals.loss += numbers_of(run.value(graph.outputs[0].node))[0];
    std::size_t place = 0;
    for (ParameterIndex index = 0; index < std::ssize(model.weights()); ++index) {
      for (const double slope : gradient_of(run, index, model.weights()[index])) {
        if (part == 0) totals.gradients.push_back(0);
        totals.gradients[place++] += slope;
      }
    }
  }
  return totals;
}

/// Cross-entropy as PyTorch defines it, in plain loops.
double plain_cross_entropy(const Tensor& logits, const Tensor& labels, bool shift) {
  const std::vector<double> scores = numbers_of(logits);
  const std::vector<double> classes = numbers_of(labels);
  const std::int64_t width = logits.shape().back();
  double total = 0;
  double count = 0;
  for (std::int64_t place = 0; place < std::ssize(classes); ++place) {
    if (shift && (place + 1) % labels.shape().back() == 0) continue;
    const auto label = static_cast<std::int64_t>(classes[shift ? place + 1 : place]);
    if (label == -100) continue;
    double powers = 0;
    for (std::int64_t other = 0; other < width; ++other) powers += std::exp(scores[place * width + other]);
    total += std::log(powers) - scores[place * width + label];
    ++count;
  }
  return total / count;
}

TEST(Training, UnevenMicroBatchesOfRandomModelsGiveTheWholeBatchsLossAndSlope) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    const auto model = random_model(seed, {ElementType::float64});
    const Tensors batch = random_batch(seed, 6, ElementType::float64);
    const Loss loss{.shift_labels = seed % 2 == 1};
    const Totals totals = totals_of(*model, loss, batch, {3, 1, 2});

    // The reference is the unfused model, moved a distance along a random direction among the weights.
    const Graph unfused = model->lower_rows(6);
    std::mt19937_64 random{seed};
    const auto direction =
        numbers_of(random_tensor({ElementType::float64, {std::ssize(totals.gradients)}}, random));
    const Tensor distance = Tensor::of<double>({}, {0});
    const auto reference = [&] {
      std::vector<Tensor> moved = model->weights();
      auto component = direction.begin();
      for (Tensor& weight : moved) {
        weight = Tensor::of(weight.shape(), numbers_of(weight));
        for (double& number : weight.values<double>()) number += distance.values<double>()[0] * *component++;
      }
      const Tensor logits = Interpreter{unfused, micro_batch(batch, 0, 6, 1), moved}.outputs().at("logits");
      return plain_cross_entropy(logits, batch.at("labels"), loss.shift_labels);
    };
    EXPECT_NEAR(totals.loss, reference(), 1e-11);
    expect_near({std::inner_product(direction.begin(), direction.end(), totals.gradients.begin(), 0.0)},
                central_differences(distance, reference), 1e-6);
  }
}

/// y = x * weight, with x of [rows, width], and a weight of ones.
FormulaModel scaling_model(std::int64_t width) {
  FormulaModel model;
  model.add_input("x", {ElementType::float32, {width}});
  model.add_parameter("weight", Tensor::of({width}, std::vector<float>(width, 1)));
  model.add_node("y", [](const auto& in) { return in["x"] * in["weight"]; });
  model.outputs = {"y"};
  return model;
}

TEST(Loss, MeanSquaredErrorPairsAColumnWithAVector) {
  const Tensors batch{{"x", Tensor::of<float>({3, 1}, {1, 2, 3})},
                      {"labels", Tensor::of<double>({3}, {0, 4, 6})}};
  const Totals totals = totals_of(scaling_model(1), {Loss::Kind::mean_squared_error}, batch, {2, 1});
  EXPECT_NEAR(totals.loss, (1 + 4 + 9) / 3.0, 1e-6);
  expect_near(totals.gradients, {2 * (1 - 4 - 9) / 3.0}, 1e-6);
}

TEST(Loss, CrossEntropySurvivesHugeLogitsAndNothingToCount) {
  Tensors batch{{"x", Tensor::of<float>({2, 2}, {1000, -1000, 5, 5})},
                {"labels", Tensor::of<std::int32_t>({2, 1}, {1, -100})}};
  const Totals totals = totals_of(scaling_model(2), {}, batch, {1, 1});
  EXPECT_EQ(totals.loss, 2000);
  expect_near(totals.gradients, {1000, 1000}, 0);

  batch["labels"] = Tensor::of<std::int32_t>({2}, {-100, -100});
  expect_near(totals_of(scaling_model(2), {}, batch, {2}).gradients, {0, 0}, 0);
}

TEST(Loss, CrossEntropyMakesOneValueAsLargeAsTheLogits) {
  const TensorType labels{ElementType::int64, {3}};
  const Graph forward = graph_of(random_tensors({{3, 50}}), [](Values x) { return x[0]; });
  const Graph graph = differentiate_all(add_loss(forward, {}, labels, 0), 1);
  // Their gradient, which can overwrite them.
  const auto is_large = [](const Node& node) {
    return node.as<kernels::Primitive>() && node.type.shape == Shape{3, 50};
  };
  EXPECT_EQ(std::ranges::count_if(graph.nodes, is_large), 1);
}

TEST(Loss, RefusesLabelsThatDoNotSuit) {
  const FormulaModel model = scaling_model(4);
  const auto refused = [&](std::string_view part, const Loss& loss, const std::optional<TensorType>& labels) {
    expect_refusal(part, [&] { add_loss(model.lower_rows(3), loss, labels, 0); });
  };
  refused("has none", {}, std::nullopt);
  refused("class numbers", {}, TensorType{ElementType::float32, {3}});
  refused("shape [3], got [3, 4]", {}, TensorType{ElementType::int64, {3, 4}});
  refused("to be shifted", {.shift_labels = true}, TensorType{ElementType::int64, {3}});
  refused("shape [3, 4], got [3]", {Loss::Kind::mean_squared_error}, TensorType{ElementType::float32, {3}});
  for (const std::int64_t label : {4, -1}) {
    const Tensors batch{{"x", Tensor::of<float>({1, 4}, {1, 2, 3, 4})},
                        {"labels", Tensor::of<std::int64_t>({1}, {label})}};
    expect_refusal("out of range", [&] { totals_of(model, {}, batch, {1}); });
  }
}

}  // namespace
}  // namespace troupe::graph
