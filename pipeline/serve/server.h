#pragma once

#include "pipeline/observe/report.h"
#include "pipeline/remote/follower_setup.h"
#include "pipeline/runtime/engine.h"
#include "pipeline/runtime/rebalancer.h"
#include "pipeline/serve/request.h"
#include "pipeline/serve/serial_queue.h"

namespace troupe::pipeline {

/// Serves a model. It plans for the first inputs that it sees, and compiles each new shape on the thread that
/// brings it, under no lock that other requests take. A shape that does not fit the cuts moves them, and
/// the requests that a lost device ends run again on the others. Any
/// thread may call it.
class Server final : Immovable, Rebalancer::Subject {
 public:
  Server(std::shared_ptr<const graph::Model> model, PipelineOptions options,
         actors::Runtime& runtime = actors::threads(), PlannerHints hints = {},
         std::shared_ptr<Peers> peers = nullptr);

  ~Server() { close(); }

  /// Plans for inputs like these, and waits until the devices are ready for them.
  std::shared_ptr<const Executable> prepare(const io::StoredTensors& inputs);

  /// Never waits for the devices, so the caller bounds its requests in flight. If it throws, as it does for
  /// inputs that cannot be served, the request's `done` is not called.
  void submit(Request request);

  /// What `submit` would run for inputs that are suited to the model, or null if it would first compile.
  std::shared_ptr<const Executable> find(const io::StoredTensors& inputs);

  /// The same, but it compiles and plans as `submit` does.
  std::shared_ptr<const Executable> compile(const io::StoredTensors& inputs);

  /// Whether a request may pass another. Not until there is a plan, nor where the user's stages count on
  /// their order.
  bool may_reorder() const;

  /// Compiles for the rows of several requests as one micro-batch. Returns false if they are not proved
  /// independent, or do not fit the present cuts.
  bool compile_joined(const io::StoredTensors& inputs);

  /// Returns false, and leaves it, unless that has been done. `make` gets what will run.
  bool submit_joined(const io::StoredTensors& inputs, const std::function<Request(const BatchSplit&)>& make);

  /// Plans for these devices, and returns while the pipeline goes over to them. Throws Refusal, and the
  /// present plan stays, if none fits.
  void set_devices(std::vector<Device> devices);

  /// Looks for a device that is slower than planned, as `submit` does. It is for waiting on a long request.
  void review();

  /// Waits for nothing but a change of plan. It is empty until there is a plan.
  Statistics statistics() const;

  /// Frees the devices. Its figures stay, but it takes no more requests.
  void close();

  bool has_plan() const;
  const Observer& observer() const { return *observer_; }

  // These need a plan, so they follow one of the above.
  Fit fit() const;
  std::map<std::string, Device> output_devices() const;
  std::shared_ptr<const Deployment> deployment() const;
  std::set<StateTensor> state() const { return deployment()->state; }
  Report report() const;  ///< Of the latest shapes, with no measurements.
  std::vector<StageReport> drain();

 private:
  Fit present() const override { return planner_->fit(); }
  Rebalancer::Proposal propose(const Allotment& allotment) override;
  double predict_seconds(const Plan& plan) const override { return planner_->predict_largest(plan); }

  std::shared_ptr<const Executable> executable_for(const io::StoredTensors& inputs,
                                                   std::unique_lock<std::mutex>& lock);
  void compile_unlocked(const io::StoredTensors& inputs, Requests requests,
                        std::unique_lock<std::mutex>& lock);
  void enqueue(Request request, const std::shared_ptr<const Executable>& executable);
  void retry_after_loss(Request& request);
  bool has_recovered_since(int recovery_count);
  void recut_for(const io::StoredTensors& inputs);
  Rebalancer::Proposal proposal_of(ServingPlanner successor);
  Installation install_latest();

  std::shared_ptr<const graph::Model> model_;
  PipelineOptions options_;
  actors::Runtime& runtime_;
  PlannerHints hints_;
  std::shared_ptr<Peers> peers_;
  std::shared_ptr<Observer> observer_ = std::make_shared<Observer>(options_.observation);

  std::mutex compile_mutex_;  ///< Taken first. With it, a shape is compiled only once.
  mutable std::mutex mutex_;
  int plan_generation_ = 0;
  std::atomic<int> recovery_count_ = 0;
  std::optional<ServingPlanner> planner_;
  bool has_gpu_tensors_ = false;  ///< Some request under this plan had, so it cannot go over to another.
  Rebalancer rebalancer_{*this, options_.slowdown_patience, peers_.get()};
  std::shared_ptr<const Deployment> installed_;
  std::optional<Statistics> last_statistics_;  ///< Once it has closed.
  SerialQueue retries_{"recovery"};
  std::optional<Engine> engine_;
};

FollowerSetup serving_follower(const std::shared_ptr<const graph::Model>& model,
                               const PipelineOptions& options, const PlannerHints& hints = {});

}  // namespace troupe::pipeline
