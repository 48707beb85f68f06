#pragma once

#include "pipeline/compile/flow/objective.h"
#include "pipeline/compile/layout/global_order.h"
#include "pipeline/compile/layout/update.h"
#include "pipeline/plan/fit.h"
#include "pipeline/plan/planner_hints.h"

namespace troupe::pipeline {

/// What the user has fixed of a training plan.
struct TrainingChoices {
  std::vector<Device> devices;  ///< Resolved.
  std::int64_t batch_size = 1;
  int micro_batches = 0;  ///< 0 leaves it to the planner.
  std::vector<std::string> cuts;
  std::variant<std::string, Schedule>
      schedule;  ///< A kind, or the user's own. No kind leaves it to the planner.
  int chunks = 0;
  std::optional<Recomputation> recomputation;  ///< If absent, each stage does as much as its memory asks for.
  Optimizer optimizer;
  PlannerHints hints;
  Precision precision = Precision::model;
  int replicas = 1;

  void adopt(const Allotment& allotment);
};

/// Micro-batches that go through the pipeline as one batch.
struct Round {
  std::vector<std::int64_t> rows;  ///< Of each.
  std::shared_ptr<const GlobalOrder> global_order;
};

struct TrainingPlan {
  Fit fit;
  Round step;

  /// Cover the evaluation set in turn. Most are the same.
  std::vector<Round> evaluation;

  std::shared_ptr<const BatchLoss> step_loss;
  std::shared_ptr<const BatchLoss> evaluation_loss;

  // What the devices hold for all of these.
  std::vector<SharedProgram> programs;
  std::set<StateTensor> state;
  std::set<StateTensor> step_state;  ///< Without what only evaluation needs.
  std::vector<memory::Footprint> arenas;
};

/// The fastest plan that it finds within the choices. Throws PlanDoesNotFit if none fits. `evaluation` may be
/// null.
TrainingPlan plan_training(const Objective& objective, const Examples& examples, const Examples* evaluation,
                           const TrainingChoices& choices);

/// The time and memory of a given plan under its own devices and slowdowns, whether it fits or not. A batch
/// that has too few rows for the plan's micro-batches, or whose split is not proved, takes only the first of
/// them.
TrainingPlan lay_out_training(const Objective& objective, const Examples& examples,
                              const Examples* evaluation, const TrainingChoices& choices, const Plan& plan);

}  // namespace troupe::pipeline
