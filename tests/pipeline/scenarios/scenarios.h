#pragma once

#include <future>

#include "graph/formula_model.h"
#include "pipeline/serve/server.h"
#include "pipeline/train/training_loop.h"

// Whole pipelines over models with no file behind them.
namespace troupe::pipeline {

using SharedModel = std::shared_ptr<const graph::FormulaModel>;

/// Host entries get one thread, so that layouts can be compared bit for bit.
std::vector<Device> devices_named(std::string_view list);

/// Up to `count` of the model's nodes.
std::vector<std::string> random_cuts(const graph::Model& model, int count, std::mt19937_64& random);

io::StoredTensors stored_all(const Tensors& tensors);

std::future<Tensors> submit(Server& server, const Tensors& inputs, std::stop_token cancellation = {});

/// The whole batch at once, by the reference interpreter.
Tensors interpret(const graph::FormulaModel& model, Tensors inputs);

/// Three steps of ten rows in four micro-batches, with AdamW and clipping.
TrainingConfig short_config(std::string_view devices);

/// A job that has been planned for going through the data.
struct PlannedJob {
  PlannedJob(const std::shared_ptr<const graph::Model>& model, const Tensors& data,
             const TrainingConfig& config, FitOptions options = {},
             actors::Runtime& runtime = actors::threads(), std::shared_ptr<Peers> peers = nullptr)
      : job(model, config, std::move(peers), runtime),
        loop(job, stored_all(data), nullptr, std::move(options)) {}

  TrainingJob job;
  TrainingLoop loop;
};

/// Called once a step's loss is known, while the next step runs.
using Meddler = std::function<void(StepRunner&, std::int64_t step)>;

/// The losses, under that name, and the weights that have changed.
Tensors results_of(TrainingJob& job);

/// Gives those.
Tensors train(const SharedModel& model, const Tensors& data, const TrainingConfig& config,
              actors::Runtime& runtime = actors::threads(), const Meddler& meddle = {},
              std::shared_ptr<Peers> peers = nullptr);

/// The largest difference between elements, over 1 + the expected size. Infinite if names or types differ.
double difference(const Tensors& actual, const Tensors& expected);

}  // namespace troupe::pipeline
