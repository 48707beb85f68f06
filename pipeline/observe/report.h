#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pipeline/plan/serving.h"
#include "pipeline/runtime/stage/stage_actor.h"
#include "troupe/statistics.h"

namespace troupe::pipeline {

/// What a command planned and measured. Whatever does not apply is absent.
struct Report {
  struct Measured {
    double seconds = 0;
    std::vector<Bytes> peak_bytes;     ///< By device.
    std::vector<double> busy_seconds;  ///< By device.
    std::vector<Rebalance> rebalances;
    double last_plan_seconds = 0;            ///< The part of `seconds` that the devices' figures are about.
    std::vector<kernels::CallCounts> calls;  ///< By device.
  };

  struct Training {
    std::vector<std::string> trainable;
    std::int64_t first_step = 0;
    std::vector<double> losses;
    std::vector<double> step_seconds;
    std::vector<std::pair<std::int64_t, Evaluation>> evaluations;  ///< With the steps done.
    std::optional<std::int64_t> skipped_steps;                     ///< With a scaled loss.
  };

  struct Generation {
    std::int64_t context = 0;
    std::int64_t cache_tokens = 0;
    std::int64_t sequences = 0;
    TokenCounts counts;
    std::vector<double> first_token_seconds;  ///< By row of a file.
  };

  const graph::Model* model = nullptr;
  Fit fit;
  std::int64_t micro_batches = 1;
  std::vector<Bytes> weight_bytes;      ///< By stage, if it fits.
  std::vector<SharedProgram> programs;  ///< For the page: each micro-batch's, and then any update's.
  std::optional<Measured> measured;
  std::optional<Training> training;
  std::optional<Generation> generation;

  Report(const graph::Model& described, Fit planned, const std::set<StateTensor>& state,
         std::int64_t micro_batch_count);

  /// Of a plan that does not fit, and so has no programs.
  Report(const graph::Model& described, Fit closest);

  /// Of serving this executable.
  Report(const graph::Model& described, Fit planned, const std::set<StateTensor>& state,
         const Executable& executable)
      : Report(described, std::move(planned), state, executable.batch_split.count()) {
    for (std::int64_t index = 0; index < micro_batches; ++index)
      programs.push_back(executable.program_of(index, executable.replica_of(index)));
  }

  /// Called as the work ends. The stages are those of this report's plan.
  void measure(double seconds, std::span<const StageReport> stages, std::vector<Rebalance> rebalances = {});

  /// The model's nodes that a stage of a plan has.
  std::span<const graph::ModelNode> nodes_of(const Plan& plan, int stage) const;

  /// Their modules' paths, in the order in which they run.
  std::vector<std::string> modules_of(const Plan& plan, int stage) const;
};

/// The format that `--report` writes.
std::string to_json(const Report& report);

/// A line for people. `unit` is what its `step` counts.
std::string describe(const Rebalance& rebalance, std::string_view unit);

/// The stages, and each device's memory against its capacity, for people.
std::string plan_table(const Report& report);

}  // namespace troupe::pipeline
