#pragma once

#include "io/file.h"
#include "pipeline/plan/plan_file.h"
#include "pipeline/plan/serving.h"
#include "pipeline/plan/training.h"

namespace troupe::pipeline {

/// What the options' profile and node statistics tell the planner. `notes` gets a line on how they matched.
PlannerHints read_measurements(const PlanningFiles& files, const graph::Model& model, std::string& notes);

/// The plans and measurements that a job reads, and those that it writes. All are opened before the work, so
/// that a bad path costs none. The model outlives it.
class PlannerIo : Immovable {
 public:
  PlannerIo(PlanningFiles files, const graph::Model& model);

  const PlannerHints& hints() const { return hints_; }
  void assume_gpus(const Speed& speed) { hints_.gpu = speed; }
  const std::string& notes() const { return notes_; }
  std::vector<Device> saved_devices() const { return saved_ ? saved_->plan.devices : std::vector<Device>{}; }
  bool writes_any() const { return plan_file_ || memory_file_ || !files_.annotate.empty(); }

  /// These fill in what a saved plan settles, and throw Refusal where an option says otherwise.
  void settle(PipelineOptions& options, bool trains) const;
  void settle(TrainingChoices& choices) const;

  /// Of `options`, a saved plan keeps the precision, and the caps and threads as the user gave them.
  void write(const PipelineOptions& options, const Objective& objective, const TrainingPlan& plan);
  void write(const PipelineOptions& options, const Plan& plan, const Executable& executable,
             const Deployment& deployment);

 private:
  void write_plan(SavedPlan saved, std::vector<Device> given);

  PlanningFiles files_;
  const graph::Model& model_;
  std::string notes_;
  PlannerHints hints_;
  std::optional<SavedPlan> saved_;
  std::optional<io::OutputFile> plan_file_;
  std::optional<io::OutputFile> memory_file_;
};

}  // namespace troupe::pipeline
