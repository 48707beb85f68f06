#pragma once

#include <gmock/gmock.h>

#include "graph/differentiate.h"
#include "graph/interpreter.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/scenarios/scenarios.h"
#include "support/throws.h"

// Chains of layers over [rows, 4, 4], whose inner axes may be mistaken for the rows.
namespace troupe::pipeline {

using graph::concat;
using graph::Reduction;
using graph::Value;
using Scope = const graph::FormulaModel::Scope&;

/// A formula of the value before it, which may read the inputs "x", "mask" and "classes" and the weights too.
struct Layer {
  std::string name;
  std::function<Value(Scope in, Value x)> formula;
  std::string operator_type = "Formula";
};

inline Value total(Value x) { return reshape(sum(x, all_axes(x)), {}); }
inline Value average(Value x) { return reshape(mean(x, all_axes(x)), {}); }

/// Each layer follows a product, and is named after its place, as in "softmax 2". The output is "y".
inline std::shared_ptr<graph::FormulaModel> chain_of(const std::vector<Layer>& layers) {
  auto model = std::make_shared<graph::FormulaModel>();
  std::mt19937_64 random{1};
  model->add_input("x", {ElementType::float64, {4, 4}});
  model->add_input("mask", {ElementType::float64, {4, 1}});
  model->add_input("classes", {ElementType::int64, {4, 1}});
  model->add_parameter("weight", graph::random_tensor({ElementType::float64, {4, 4}}, random));
  model->add_parameter("class weights", Tensor::of<double>({4}, {0.5, 1, 2, 4}));
  model->parameters.front().declared = true;
  model->parameters.back().learnable = false;
  std::string last = "x";
  for (const Layer& layer : layers) {
    const std::string place = " " + std::to_string(model->nodes.size() / 2);
    model->add_node("product" + place, [last](Scope in) { return tanh(matmul(in[last], in["weight"])); });
    last = layer.name + place;
    model->add_node(
        last, [layer, place](Scope in) { return layer.formula(in, in["product" + place]); },
        layer.operator_type);
  }
  model->add_node("y", [last](Scope in) { return in[last]; });
  model->outputs = {"y"};
  return model;
}

/// The first two rows have nothing to count.
inline Tensors chain_inputs(std::int64_t rows, std::uint64_t seed = 0) {
  std::mt19937_64 random{seed};
  const Tensor mask = graph::converted(graph::random_tensor({ElementType::int64, {rows, 4, 1}}, random, 0, 2),
                                       ElementType::float64);
  std::ranges::fill(mask.values<double>().first(8), 0);
  mask.values<double>().back() = 1;
  return {{"x", graph::random_tensor({ElementType::float64, {rows, 4, 4}}, random)},
          {"mask", mask},
          {"classes", graph::random_tensor({ElementType::int64, {rows, 4, 1}}, random, 0, 4)}};
}

inline Tensors served(const SharedModel& model, const Tensors& inputs, int micro_batches,
                      std::string_view devices = "cpu,cpu") {
  Server server{model, {.devices = devices_named(devices), .micro_batches = micro_batches}};
  return submit(server, inputs).get();
}

/// One step of plain gradient descent, at a rate of 1, on the model's own loss over `rows` rows.
inline TrainingConfig one_step(std::int64_t rows, int micro_batches, std::string_view devices = "cpu,cpu") {
  TrainingConfig config = short_config(devices);
  config.training.batch_size = rows;
  config.choices.micro_batches = micro_batches;
  config.choices.optimizer = {};
  config.training.loss = TrainingOptions::Loss::output;
  config.training.learning_rate = 1;
  config.training.steps = 1;
  return config;
}

/// What that step gives, by the interpreter on the whole batch's graph as the model spells it.
inline Tensors whole_step(const graph::FormulaModel& model, const Tensors& inputs) {
  graph::Builder builder{model.lower_rows(inputs.at("x").shape()[0])};
  builder.set_origin(static_cast<graph::Origin>(model.nodes.size()) - 1);
  graph::NodeIndex& loss = builder.graph().outputs.front().node;
  loss = average({builder, loss}).index();
  const graph::Graph graph = graph::differentiate(std::move(builder).finish(), {true, false});
  Tensors fed = inputs;
  fed.emplace(graph::random_key_input, random_key(0, 0, 0));
  const graph::Interpreter run{graph, fed, model.weights()};
  std::vector<double> weight = graph::numbers_of(model.weights()[0]);
  std::ranges::transform(weight, graph::numbers_of(*run.gradient(0)), weight.begin(), std::minus{});
  return {{"losses", Tensor::of({1}, graph::numbers_of(run.value(graph.outputs[0].node)))},
          {"weight", Tensor::of({4, 4}, weight)}};
}

}  // namespace troupe::pipeline
