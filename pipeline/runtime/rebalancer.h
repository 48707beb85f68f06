#pragma once

#include <functional>

#include "pipeline/plan/fit.h"
#include "pipeline/plan/planner_hints.h"
#include "pipeline/runtime/slowdowns.h"

namespace troupe::pipeline {

class Engine;
class Peers;

/// Decides when a running pipeline gets a new plan. It plans on the thread that calls it, so the scheduler
/// keeps the devices working meanwhile. One thread uses it at a time.
class Rebalancer {
 public:
  struct Proposal {
    Plan plan;
    std::function<void(const Trigger&)> adopt;  ///< Sends it to the scheduler.
  };

  /// What serving and training each do in their own way.
  class Subject {
   public:
    virtual Fit present() const = 0;

    /// Keeps the micro-batch split. Throws Refusal, and changes nothing, if no plan fits.
    virtual Proposal propose(const Allotment& allotment) = 0;

    virtual double predict_seconds(const Plan& plan) const = 0;

   protected:
    ~Subject() = default;
  };

  /// Throws Refusal for a negative patience.
  Rebalancer(Subject& subject, std::chrono::duration<double> slowdown_patience, Peers* peers = nullptr);

  /// Throws Refusal, and the present plan stays, if a device is missing or no plan fits.
  void set_devices(std::vector<Device> devices);

  /// Moves work off a device that has stayed slower than planned, if that is worth a pause.
  void review(const Statistics& statistics);

  /// If a lost device has ended the pipeline, starts it anew on the others, and returns whether they hold
  /// the model. Each recovery costs a device, so a fault that repeats cannot loop.
  bool recover(const Statistics& statistics);

  /// Waits for the engine, and recovers meanwhile as often as it must.
  void drain(Engine& engine);

  void adopt(const Proposal& proposal, const Trigger& trigger);

 private:
  std::vector<Device> completed(std::vector<Device> devices, const Fit& present);
  std::optional<Proposal> propose_for(const SlowdownDetector::Factors& factors);

  Subject& subject_;
  Peers* peers_;
  SlowdownDetector detector_;
  std::size_t adopted_count_ = 0;
  bool has_given_up_ = false;
  int host_threads_ = 0;  ///< Remembered, since the last host device may leave before another joins.
};

/// Calls `work` again after each lost device that `recover` gets over.
auto retrying(const auto& work, const auto& recover) {
  while (true) {
    try {
      return work();
    } catch (const DeviceLost&) {
      if (!recover()) throw;
    }
  }
}

/// A new plan sets every stage up afresh, so this throws Refusal if any has not said that it may be moved.
void require_movable(const graph::Model& model);

}  // namespace troupe::pipeline
