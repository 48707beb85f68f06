#pragma once

#include "pipeline/runtime/in_flight.h"
#include "pipeline/runtime/worker_group.h"

namespace troupe::pipeline {

/// Decides when a kind of invocation goes to the devices, and in which global order. The scheduler calls it.
class AdmissionPolicy : Immovable {
 public:
  virtual ~AdmissionPolicy() = default;

  /// Assigns as much of the invocation at the head of the queue as there is room for. Returns whether that
  /// was all.
  virtual bool admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
                     WorkerGroup& workers) = 0;

  /// One of its kind that has seen nothing yet. Any thread may call it.
  virtual std::unique_ptr<AdmissionPolicy> successor() const = 0;

  /// The queue is empty, so the policy may assign what it has held back for later invocations.
  virtual void idle(const InFlight& /*in_flight*/, WorkerGroup& /*workers*/) {}

  /// A barrier is next, so the policy must assign all that it has held back.
  virtual void flush(WorkerGroup& /*workers*/) {}

  /// The pipeline has failed, so the policy drops what it has held back.
  virtual void reset() {}

  /// Whether a failed invocation makes all later ones pointless. It then fails the pipeline, unless it ends
  /// soon.
  virtual bool fails_with_its_invocations() const { return false; }
};

/// Work whose global order is known ahead, such as a training step.
struct StepSubmission final : Submission {
  StepSubmission(std::shared_ptr<Invocation> submitted, std::shared_ptr<const GlobalOrder> order)
      : Submission(std::move(submitted)), global_order(std::move(order)) {}

  std::shared_ptr<const GlobalOrder> global_order;
};

/// Admits each StepSubmission whole, while the one before it is finishing.
class StepAdmission final : public AdmissionPolicy {
 public:
  bool admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
             WorkerGroup& workers) override;
  std::unique_ptr<AdmissionPolicy> successor() const override { return std::make_unique<StepAdmission>(); }
  bool fails_with_its_invocations() const override { return true; }

 private:
  std::int64_t admitted_count_ = 0;
};

}  // namespace troupe::pipeline
