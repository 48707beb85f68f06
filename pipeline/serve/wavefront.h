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
  std::int64_t admitted_count = 0;
};

/// For scheduler_messages::Replace: waiting requests whose shapes the next plan serves need not finish first.
std::function<bool(Submission&)> redirecting(Redirects redirects,
                                             std::shared_ptr<const Deployment> deployment);

/// Admits each RequestSubmission a micro-batch at a time. With each tick every micro-batch moves one stage
/// on, so a stage receives the next while it computes one, and nothing waits for a request that has not come.
class Wavefront final : public AdmissionPolicy {
 public:
  bool admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
             WorkerGroup& workers) override;
  void idle(const InFlight& in_flight, WorkerGroup& workers) override;
  void flush(WorkerGroup& workers) override;
  void reset() override { micro_batches_.clear(); }

 private:
  struct MicroBatch {
    std::shared_ptr<const Part> part;
    std::shared_ptr<const InFlightBatch> batch;
    int stage = -1;  ///< The one that it has reached. -1 is on its way in.

    int forward_task() const { return part->program->tasks_of_stage[stage].front(); }
  };

  void tick(WorkerGroup& workers);

  std::deque<MicroBatch> micro_batches_;  ///< Those that have ticks to come, the latest first.
};

}  // namespace troupe::pipeline
