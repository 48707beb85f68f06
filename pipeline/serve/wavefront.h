#pragma once

#include <deque>

#include "pipeline/plan/serving.h"
#include "pipeline/runtime/admission.h"

namespace troupe::pipeline {

/// A request, whose micro-batches stream through the deployment that is installed when their turn comes.
struct RequestSubmission final : Submission {
  RequestSubmission(std::shared_ptr<Invocation> submitted, std::shared_ptr<const Executable> compiled,
                    std::shared_ptr<const Deployment> installed)
      : Submission(std::move(submitted)), executable(std::move(compiled)), deployment(std::move(installed)) {}

  std::shared_ptr<const Executable> executable;
  std::shared_ptr<const Deployment> deployment;
  std::optional<int> replica;  ///< If only one will do.
  std::int64_t admitted_count = 0;
  std::map<int, std::uint64_t> admitted_by_replica;
};

/// For scheduler_messages::Replace: waiting requests whose shapes the next plan serves need not finish first.
std::function<bool(Submission&)> redirecting(Redirects redirects,
                                             std::shared_ptr<const Deployment> deployment);

/// Admits each RequestSubmission a micro-batch at a time, to the replica with the least work. With each tick
/// every micro-batch moves one stage on, so a stage receives the next while it computes one, and nothing
/// waits for a request that has not come.
class Wavefront final : public AdmissionPolicy {
 public:
  bool admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
             WorkerGroup& workers) override;
  void idle(const InFlight& in_flight, WorkerGroup& workers) override;
  void flush(WorkerGroup& workers) override;
  void reset() override { lanes_.clear(); }
  std::unique_ptr<AdmissionPolicy> successor() const override { return std::make_unique<Wavefront>(); }

 private:
  struct MicroBatch {
    std::shared_ptr<const Part> part;
    std::shared_ptr<const InFlightBatch> batch;
    int stage = -1;  ///< The one that it has reached. It comes in from one before its first.

    int forward_task() const { return part->program->tasks_of_stage[stage].front(); }
  };

  /// What one replica has been given.
  struct Lane {
    std::deque<MicroBatch> micro_batches;     ///< Those that have ticks to come, the latest first.
    std::map<std::uint64_t, double> seconds;  ///< Predicted, of those in flight, by their numbers.
    std::uint64_t admitted_count = 0;

    void forget_finished(const InFlight& in_flight);
    void tick(WorkerGroup& workers);
  };

  std::optional<int> choose_replica(const RequestSubmission& request, const InFlight& in_flight,
                                    const Plan& plan);

  std::map<int, Lane> lanes_;  ///< By replica.
};

}  // namespace troupe::pipeline
