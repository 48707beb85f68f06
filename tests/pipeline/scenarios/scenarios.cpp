#include "pipeline/scenarios/scenarios.h"

#include <cmath>

#include "graph/interpreter.h"

namespace troupe::pipeline {

std::vector<Device> devices_named(std::string_view list) {
  std::vector<Device> devices = parse_devices(list);
  for (Device& device : devices) device.threads = device.kind == DeviceKind::host ? 1 : 0;
  return devices;
}

std::vector<std::string> random_cuts(const graph::Model& model, int count, std::mt19937_64& random) {
  std::vector<std::string> cuts(count);
  for (std::string& cut : cuts) cut = model.nodes[random() % model.nodes.size()].name;
  return cuts;
}

io::StoredTensors stored_all(const Tensors& tensors) {
  io::StoredTensors stored;
  for (const auto& [name, tensor] : tensors) stored[name] = io::stored(tensor);
  return stored;
}

std::future<Tensors> submit(Server& server, const Tensors& inputs, std::stop_token cancellation) {
  const auto outputs = std::make_shared<Tensors>();
  const auto promise = std::make_shared<std::promise<Tensors>>();
  std::future<Tensors> future = promise->get_future();
  server.submit({.inputs = stored_all(inputs),
                 .open_outputs =
                     [outputs](const io::TensorTypes& types) {
                       OutputSinks sinks;
                       for (const auto& [name, type] : types)
                         sinks[name] = io::sink_into((*outputs)[name] = Tensor{type});
                       return sinks;
                     },
                 .done =
                     [=](const std::exception_ptr& error) {
                       error ? promise->set_exception(error) : promise->set_value(*outputs);
                     },
                 .cancellation = std::move(cancellation)});
  return future;
}

Tensors interpret(const graph::FormulaModel& model, Tensors inputs) {
  const graph::Graph graph = model.lower_rows(inputs.at(model.inputs.front().name).shape()[0]);
  inputs.emplace(graph::random_key_input, random_key(0, 0, 0));
  return graph::Interpreter{graph, inputs, model.weights()}.outputs();
}

TrainingConfig short_config(std::string_view devices) {
  TrainingConfig config;
  config.choices.devices = devices_named(devices);
  config.training.batch_size = 10;
  config.choices.micro_batches = 4;
  config.choices.schedule = "1f1b";
  config.choices.recomputation = Recomputation::none;
  // A large epsilon keeps AdamW from magnifying the rounding noise in gradients that are all but zero.
  config.training.epsilon = 1e-3;
  config.choices.optimizer = {.rule = kernels::Update::Rule::adamw, .clip_norm = 0.5};
  config.training.learning_rate = 0.01;
  config.training.steps = 3;
  config.training.shuffle = false;
  return config;
}

Tensors results_of(TrainingJob& job) {
  Tensors results = job.trained_weights();
  results["losses"] = Tensor::of({std::ssize(job.history().losses)}, job.history().losses);
  return results;
}

Tensors train(const SharedModel& model, const Tensors& data, const TrainingConfig& config,
              actors::Runtime& runtime, const Meddler& meddle, std::shared_ptr<Peers> peers) {
  TrainingJob job{model, config, std::move(peers), runtime};
  const auto stepped = [&](const FitOptions::Step& step) {
    if (meddle) meddle(job.start(), step.number);
  };
  TrainingLoop loop{job, stored_all(data), nullptr, {.stepped = stepped}};
  loop.run();
  return results_of(job);
}

double difference(const Tensors& actual, const Tensors& expected) {
  constexpr double incomparable = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return incomparable;
  double largest = 0;
  for (const auto& [name, tensor] : expected) {
    if (!actual.contains(name) || actual.at(name).type() != tensor.type()) return incomparable;
    const std::vector<double> given = graph::numbers_of(actual.at(name));
    for (auto number = given.begin(); const double wanted : graph::numbers_of(tensor)) {
      const double gap = std::abs(*number++ - wanted) / (1 + std::abs(wanted));
      largest = std::isnan(gap) ? incomparable : std::max(largest, gap);
    }
  }
  return largest;
}

}  // namespace troupe::pipeline
