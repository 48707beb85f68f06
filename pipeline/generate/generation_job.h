#pragma once

#include <condition_variable>

#include "kernels/sampling.h"
#include "pipeline/generate/replica_batchers.h"
#include "pipeline/observe/report.h"
#include "pipeline/plan/generation.h"
#include "pipeline/remote/follower_setup.h"
#include "pipeline/runtime/engine.h"
#include "pipeline/runtime/rebalancer.h"
#include "pipeline/serve/serial_queue.h"

namespace troupe::pipeline {

/// Feeds the pipeline the micro-batches that its batchers form, and gives each sequence its tokens. Any
/// thread may call it. Its state belongs to a thread of its own, and users' callbacks run on another.
class GenerationJob final : Immovable, Rebalancer::Subject {
 public:
  struct Setup {
    std::shared_ptr<const graph::Model> model;
    PipelineOptions options;
    GeneratorOptions limits;  ///< With a context.
    ContextNeed need = ContextNeed::exact;
    PlannerHints hints;
    std::shared_ptr<Peers> peers;
  };

  /// Plans, and touches no device.
  explicit GenerationJob(Setup setup);

  /// Cancels what is unfinished, and waits for the callbacks.
  ~GenerationJob();

  /// Waits until the devices have the weights.
  void load();

  void submit(std::vector<TokenId> prompt, GenerationOptions options, Generator::TokenCallback on_token,
              Generator::EndCallback on_end);

  /// Takes no more sequences, and waits for those that it has, with their callbacks.
  void finish();

  /// After that: frees the devices. The figures stay.
  void close();

  void set_devices(std::vector<Device> devices);

  /// What has ended all sequences, if anything has.
  std::exception_ptr failure();

  std::int64_t context() const { return context_; }
  std::int64_t vocabulary() const { return planner_.decoder().vocabulary(); }
  const Observer& observer() const { return *observer_; }

  std::shared_ptr<const GenerationPlan> plan() const;
  GeneratorStatistics statistics() const;

  /// With the measurements, if `seconds` are given.
  Report report(std::optional<double> seconds = {}) const;

 private:
  class BatchInvocation;

  /// What the caller of a sequence is owed.
  struct Caller {
    Generator::TokenCallback on_token;
    Generator::EndCallback on_end;
    std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
    double first_token_seconds = 0;
    std::exception_ptr thrown;  ///< By `on_token`. It belongs to the callbacks' thread.
    std::optional<std::stop_callback<std::function<void()>>> on_cancellation;
  };

  Fit present() const override { return plan_->fit; }
  Rebalancer::Proposal propose(const Allotment& allotment) override;
  double predict_seconds(const Plan& plan) const override {
    return planner_.predict_seconds(plan, plan_->shapes);
  }

  void post(std::function<void()> event);
  void in_turn(const std::function<void()>& action);
  Installation installation() const;
  void start(const SharedSequence& sequence, std::shared_ptr<Caller> caller);
  void advance();
  void finish_batch(int replica, const TokenBatch& batch, const Tensor& chosen,
                    const std::exception_ptr& error);
  void take_tokens(const TokenBatch& batch, const Tensor& chosen);
  void take_token(const SharedSequence& sequence, const kernels::SampledToken& sampled);
  void end(const SharedSequence& sequence, std::exception_ptr error, Generation::Ending ending = {});
  void fail(const std::exception_ptr& error);
  void publish();
  Statistics engine_statistics() const;

  Setup setup_;
  GenerationPlanner planner_;
  std::shared_ptr<Observer> observer_ = std::make_shared<Observer>(setup_.options.observation);

  mutable std::mutex mutex_;  ///< For these, which only the job's thread changes but for the last two.
  std::shared_ptr<const GenerationPlan> plan_;
  GeneratorStatistics published_;
  std::shared_ptr<Engine> engine_;
  Statistics last_statistics_;  ///< Once it has closed.
  std::int64_t unfinished_count_ = 0;
  bool is_closing_ = false;
  std::condition_variable finished_;

  std::int64_t context_ = plan_->context;
  ReplicaBatchers batchers_{*plan_, setup_.limits};
  std::map<SharedSequence, std::shared_ptr<Caller>> callers_;
  Rebalancer rebalancer_{*this, setup_.options.slowdown_patience, setup_.peers.get()};
  std::int64_t batch_count_ = 0;
  std::int64_t generated_count_ = 0;
  std::exception_ptr loss_;  ///< Of a device, until all that was in flight has come back.
  std::exception_ptr failure_;

  SerialQueue callbacks_{"callbacks"};
  SerialQueue events_{"generator"};
};

/// The report of a plan that has not run.
Report generation_report(const graph::Model& model, const GenerationPlan& plan,
                         const GeneratorOptions& limits);

FollowerSetup generation_follower(const std::shared_ptr<const graph::Model>& model,
                                  const PipelineOptions& options, const PlannerHints& hints = {});

}  // namespace troupe::pipeline
