#pragma once

#include "graph/formula_model.h"
#include "graph/onnx/onnx.h"
#include "models/tiny_models.h"
#include "pipeline/plan/training.h"
#include "support/files.h"

namespace troupe::pipeline {

inline std::vector<Device> host_devices(const std::vector<Bytes>& capacities) {
  std::vector<Device> devices;
  devices.reserve(capacities.size());
  for (const Bytes capacity : capacities) devices.push_back({.capacity = capacity, .threads = 1});
  return devices;
}

inline io::StoredTensors stored_all(const Tensors& tensors) {
  io::StoredTensors stored;
  for (const auto& [name, tensor] : tensors) stored.emplace(name, io::stored(tensor));
  return stored;
}

/// A model with one batch to train on.
struct TestJob {
  TestJob(std::shared_ptr<const graph::Model> trained, const Tensors& batch)
      : model(std::move(trained)),
        examples(Examples::of(*model, stored_all(batch), "labels", loss, {})),
        objective(model, loss, {}, examples, examples.batch.rows) {}

  static TestJob random(std::uint64_t seed, std::int64_t rows, int layers = 8) {
    return {graph::random_model(seed, {.layers = layers}), graph::random_batch(seed, rows)};
  }

  static TestJob of(const test::OnnxFile& file, const Tensors& batch) {
    const TemporaryFolder folder;
    return {graph::load_onnx(file.save(folder / "model.onnx")), batch};
  }

  static TestJob gpt(const test::TinyGpt& sizes, std::int64_t rows) {
    const Shape shape{rows, sizes.positions};
    return of(tiny_gpt(sizes), {{"input_ids", test::random_integers(shape, 1, sizes.vocabulary)},
                                {"labels", test::random_integers(shape, 2, sizes.vocabulary)}});
  }

  TrainingChoices choices(const std::vector<Bytes>& capacities, const std::string& schedule = "",
                          int micro_batches = 0) const {
    return {.devices = host_devices(capacities),
            .batch_size = examples.batch.rows,
            .micro_batches = micro_batches,
            .schedule = schedule,
            .optimizer = {kernels::Update::Rule::adamw}};
  }

  TrainingPlan plan(const TrainingChoices& given) const {
    return plan_training(objective, examples, nullptr, given);
  }

  std::shared_ptr<const graph::Model> model;
  graph::Loss loss{graph::Loss::Kind::cross_entropy};
  Examples examples;
  Objective objective;
};

}  // namespace troupe::pipeline
