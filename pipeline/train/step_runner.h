#pragma once

#include "pipeline/runtime/engine.h"
#include "pipeline/runtime/rebalancer.h"
#include "pipeline/train/pending_step.h"
#include "pipeline/train/training_config.h"
#include "troupe/statistics.h"

namespace troupe::pipeline {

struct StepSettings {
  std::vector<kernels::Update::Group> groups;
  std::int64_t skipped_steps = 0;  ///< The optimizer does not count them.
  double loss_scale = 1;
};

/// Runs steps and evaluations on the devices, and changes its plan between them if need be. One thread uses
/// it.
class StepRunner final : Immovable, Rebalancer::Subject {
 public:
  struct Setup {
    Engine::Setup engine;  ///< Its plan is filled in.
    TrainingProblem problem;
    TrainingPlan plan;
    StateSource initial_state;
    std::uint64_t seed = 0;
    std::chrono::duration<double> slowdown_patience{};
    std::int64_t next_step = 0;
    bool resumes = false;  ///< All that training changes comes from a checkpoint.
  };

  /// Returns once the devices are ready.
  explicit StepRunner(Setup setup);

  const TrainingPlan& plan() const { return setup_.plan; }

  /// Whether it is ready for batches like this.
  bool takes(const Examples& batch);

  /// Compiles for batches of another shape, and moves the cuts if they do not fit. Throws Refusal, and
  /// changes nothing, if no plan fits.
  void prepare(const TrainingProblem& problem);

  /// Starts step `number`, counted from 0, which may overlap the one before. It `takes` the batch.
  PendingStep step(Examples batch, std::int64_t number, const StepSettings& settings);

  /// Plans for these devices, which take over from the next step on. Throws Refusal, and the present plan
  /// stays, if none fits.
  void set_devices(std::vector<Device> devices) { rebalancer_.set_devices(std::move(devices)); }

  /// After a DeviceLost, starts anew on the devices that are left, with the state before step `next_step`.
  /// Returns whether it could.
  bool recover(StateSource state, std::int64_t next_step);

  /// Over all of the examples. It compiles for new shapes, and moves the cuts if they do not fit.
  Evaluation evaluate(const Examples& examples);

  /// Streams a tensor of the plan's state as it is once the steps under way have finished.
  void read(const StateKey& key, const memory::ByteSink& sink);

  std::vector<StageReport> drain() { return engine_.drain(); }

  /// Any thread may call it, and it waits for nothing.
  Statistics statistics() const { return engine_.statistics(); }

 private:
  Fit present() const override { return plan().fit; }
  Rebalancer::Proposal propose(const Allotment& allotment) override;
  double predict_seconds(const Plan& plan) const override { return setup_.problem.lay_out(plan).fit.seconds; }

  struct OtherShape {
    CompileRequest request;
    TrainingPlan plan;
  };

  void install();
  void read_shards(const StateKey& key, const memory::ByteSink& sink);
  Rebalancer::Proposal proposal_for(TrainingProblem problem);
  void prepare_evaluation(const Examples& examples);
  Installation installation(StateSource source, bool resumes) const;

  Setup setup_;
  InputSignature planned_signature_ = setup_.problem.signature();

  // These are under the present cuts.
  ProgramCache<TrainingPlan> by_evaluation_;
  ProgramCache<OtherShape> other_shapes_;  ///< All are installed, beside the plan's own.

  Rebalancer rebalancer_{*this, setup_.slowdown_patience, setup_.engine.peers.get()};
  Engine engine_;
};

}  // namespace troupe::pipeline
