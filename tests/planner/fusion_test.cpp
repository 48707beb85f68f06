#include <gtest/gtest.h>

#include "graph/formula_model.h"
#include "graph/interpreter.h"
#include "pipeline/compile/flow/dataflow.h"
#include "planner/jobs.h"

namespace troupe::pipeline {
namespace {

template <class Primitive>
std::int64_t calls_of(const Dataflow& flow) {
  return std::ranges::count_if(flow.operations, [](const Dataflow::Operation& operation) {
    return std::holds_alternative<Primitive>(operation.call.primitive);
  });
}

/// Runs a dataflow whose only source is one input, and gives its first output.
Tensor result_of(const Dataflow& flow, const Tensor& input) {
  std::vector<Tensor> buffers;
  for (const Dataflow::Buffer& buffer : flow.buffers) {
    const auto* literal = std::get_if<graph::Literal>(&buffer.source);
    buffers.push_back(literal != nullptr ? literal->tensor : input);
  }
  for (const Dataflow::Operation& operation : flow.operations) {
    std::vector<std::byte*> addresses;
    addresses.reserve(operation.inputs.size());
    for (const auto [buffer, offset] : operation.inputs)
      addresses.push_back(buffers[buffer].bytes().data() + offset);
    buffers[operation.output] = kernels::evaluate(operation.call, addresses);
  }
  return buffers[flow.outputs[0].buffer];
}

TEST(Chains, GiveTheBitsOfTheirCallsInFewerPasses) {
  for (const ElementType element : {ElementType::float32, ElementType::float16, ElementType::bfloat16}) {
    std::mt19937_64 random{3};
    const Tensor input = graph::random_tensor({element, {37, 37}}, random, -3, 3);
    graph::Builder builder;
    const graph::Value x = builder.input("x", input.type());
    const graph::Value gated = logistic(x) * x * swap_axes(x, 0, 1);
    const graph::Value leaky = select(less(0.5, gated), gated, x);
    const graph::Value flat = cast(1 - reshape(tanh(leaky), {-1}), ElementType::float32);
    builder.graph().outputs = {{"y", sqrt(flat).index()}};
    const graph::Graph graph = std::move(builder).finish();

    // The gated value is read twice, and a chain has only four inputs.
    const Dataflow flow = make_dataflow(graph);
    EXPECT_EQ(calls_of<kernels::Chain>(flow), 3);
    EXPECT_EQ(flow.operations.size(), 3);
    const Tensor expected = graph::Interpreter{graph, {{"x", input}}}.outputs().at("y");
    const Tensor actual = result_of(flow, input);
    EXPECT_TRUE(std::ranges::equal(actual.bytes(), expected.bytes())) << to_string(element);
  }
}

TEST(Squares, JoinTheirSumAndChangeNoBit) {
  std::mt19937_64 random{4};
  const Tensor input = graph::random_tensor({ElementType::float32, {37, 37}}, random, -3, 3);
  const auto expect_calls = [&](std::size_t calls, const std::function<graph::Value(graph::Value)>& formula) {
    graph::Builder builder;
    builder.graph().outputs = {{"y", formula(builder.input("x", input.type())).index()}};
    const graph::Graph graph = std::move(builder).finish();
    const Dataflow flow = make_dataflow(graph);
    EXPECT_EQ(flow.operations.size(), calls);
    const Tensor expected = graph::Interpreter{graph, {{"x", input}}}.outputs().at("y");
    const Tensor actual = result_of(flow, input);
    EXPECT_TRUE(std::ranges::equal(actual.bytes(), expected.bytes()));
  };
  for (const Axes& axes : {Axes{0}, {1}, {0, 1}}) expect_calls(1, [&](auto x) { return sum(x * x, axes); });
  expect_calls(2, [](auto x) { return sum(swap_axes(x, 0, 1) * swap_axes(x, 0, 1), {1}); });
  expect_calls(2, [](auto x) { return sum(x * swap_axes(x, 0, 1), {1}); });
  expect_calls(2, [](auto x) { return sum(slice(x, 0, 0, 9) * slice(x, 0, 1, 9), {1}); });
}

TEST(Fusion, TrainsATransformerWithoutScoresAndOverwritesItsLogits) {
  const TestJob job = TestJob::gpt({.layers = 2}, 4);
  const TrainingPlan plan = job.plan(job.choices({1_GiB}, "1f1b", 2));
  std::int64_t attentions = 0;
  std::int64_t overwritten_logits = 0;
  for (const Task& task : plan.step.global_order->parts.front().program->tasks) {
    for (const Instruction& instruction : task.instructions) {
      const kernels::Primitive& primitive = instruction.call.primitive;
      EXPECT_FALSE(std::holds_alternative<kernels::Softmax>(primitive));
      attentions += std::holds_alternative<kernels::AttentionGradient>(primitive) ? 1 : 0;
      if (std::holds_alternative<kernels::LogLikelihoodGradient>(primitive) &&
          instruction.inputs[0].index == instruction.output.index &&
          instruction.inputs[0].offset == instruction.output.offset) {
        ++overwritten_logits;
      }
    }
  }
  EXPECT_EQ(attentions, 2);
  EXPECT_EQ(overwritten_logits, 1);
}

}  // namespace
}  // namespace troupe::pipeline
