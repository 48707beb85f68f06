#include <gtest/gtest.h>

#include "graph/operations.h"
#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {
namespace {

/// Each formula is a model node of its own.
class Epilogues : public testing::Test {
 protected:
  graph::Value next(graph::Value value) {
    builder.set_origin(builder.origin() + 1);
    return value;
  }

  graph::Value weight(const Shape& shape) {
    return builder.parameter(weights++, {ElementType::float32, shape});
  }

  graph::Value convolved(graph::Value x) {
    return next(
        graph::convolve({.window = {{1}, {1}, {1}, {0}}}, {x, weight({4, 4, 1}), weight({4})}, x.shape()));
  }

  Dataflow flow_to(const std::vector<graph::Value>& outputs) {
    for (const graph::Value output : outputs) builder.graph().outputs.push_back({"y", output.index()});
    return make_dataflow(std::move(builder).finish());
  }

  graph::Builder builder;
  graph::ParameterIndex weights = 0;
  graph::Value image = builder.input("image", {ElementType::float32, {2, 4, 4}});
};

TEST_F(Epilogues, GoToTheLaterOfTwoConvolutions) {
  const graph::Value branch = convolved(image);
  const graph::Value shortcut = convolved(image);
  const Dataflow flow = flow_to({relu(next(branch + shortcut))});
  ASSERT_EQ(flow.operations.size(), 2);
  const Dataflow::Operation& last = flow.operations[1];
  EXPECT_EQ(std::get<kernels::Convolution>(last.call.primitive).activation, kernels::UnaryFunction::relu);
  EXPECT_EQ(last.origin, 1);
  EXPECT_EQ(flow.producer(last.inputs.at(3).buffer), flow.operations.data());
  EXPECT_EQ(flow.producer(flow.outputs[0].buffer), &last);
}

TEST_F(Epilogues, FollowAProductThroughAReshape) {
  const Dataflow flow =
      flow_to({unary(kernels::UnaryFunction::gelu_tanh, next(matmul(image, weight({4, 3}))))});
  ASSERT_EQ(flow.operations.size(), 1);
  EXPECT_EQ(std::get<kernels::MatMul>(flow.operations[0].call.primitive).activation,
            kernels::UnaryFunction::gelu_tanh);
}

TEST_F(Epilogues, LeaveWhatTheyWouldChange) {
  const graph::Value read_twice = convolved(image);
  const graph::Value transposed = relu(transpose(convolved(image), {0, 2, 1}));
  const graph::Value plus_weight = convolved(image) + weight(image.shape());
  const graph::Value early = convolved(image);
  const graph::Value plus_later = early + exp(image);
  const graph::Value added_last = relu(convolved(image)) + image;
  const Dataflow flow =
      flow_to({read_twice, relu(read_twice), transposed, plus_weight, plus_later, added_last});
  int activations = 0;
  for (const Dataflow::Operation& operation : flow.operations) {
    const auto* convolution = std::get_if<kernels::Convolution>(&operation.call.primitive);
    if (convolution == nullptr) continue;
    EXPECT_EQ(operation.inputs.size(), 3);
    activations += convolution->activation.has_value() ? 1 : 0;
  }
  EXPECT_EQ(activations, 1);
}

}  // namespace
}  // namespace troupe::pipeline
