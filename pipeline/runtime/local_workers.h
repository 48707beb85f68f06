#pragma once

#include "pipeline/runtime/caller_actor.h"
#include "pipeline/runtime/workers.h"

namespace troupe::pipeline {

/// Enough micro-batches to keep every stage busy while inputs arrive and outputs leave.
inline int in_flight_max(int stage_count) { return stage_count + 3; }

/// A DeviceLost that a worker has met.
class WorkerLost : public DeviceLost {
 public:
  WorkerLost(const DeviceLost& cause, int lost) : DeviceLost(cause), worker(lost) {}

  int worker;
};

/// The actors of this process. It outlasts plans, and holds the stages' state between them.
class LocalWorkers final : public Workers {
 public:
  struct Setup {
    std::shared_ptr<const graph::Model> model;
    actors::Runtime& runtime;
    actors::Supervisor supervisor;
    std::shared_ptr<Observer> observer;
    std::shared_ptr<links::Exchange> exchange;  ///< Null in a single process.
  };

  explicit LocalWorkers(Setup setup) : setup_(std::move(setup)) {}

  void send(WorkerMessage message) override;

  /// Ends the actors' threads, once the devices have closed.
  void stop();

  bool is_started() const { return actors_ != nullptr; }
  const Plan& plan() const { return actors().plan; }
  const WorkerMap& worker_map() const { return actors().worker_map; }
  const Observer& observer() const { return *setup_.observer; }
  bool has_stage(int stage) const { return worker_map().is_here(worker_map().of_stage(stage)); }

  /// Whether the links that are up can carry this.
  bool carries(const Traffic& traffic) const { return network_ && network_->carries(traffic); }

 private:
  struct Actors : troupe::Immovable {
    Actors(const Setup& setup, Plan chosen);

    Plan plan;
    WorkerMap worker_map;
    std::map<int, DeviceActor> devices;  ///< By worker.
    std::map<int, StageActor> stages;
    std::map<int, CallerActor> callers;                              ///< By the stages that they stand as.
    std::map<int, std::unique_ptr<actors::Dispatcher>> dispatchers;  ///< Last, so that they stop first.
  };

  Actors& actors() const;

  template <class Message>
  void broadcast(const Message& message);

  void handle(Signal& signal);
  void handle(worker_messages::Start& start);
  void handle(device_messages::Configure& configure);
  void handle(stage_messages::Load& load);
  void handle(worker_messages::Run& run);
  void handle(stage_messages::Download& download);
  void handle(worker_messages::Migrate& migration);

  Setup setup_;
  std::mutex detached_mutex_;  ///< Stages detach on their own threads.
  std::vector<DetachedState> detached_;
  std::shared_ptr<const Network> network_;
  std::unique_ptr<Actors> actors_;
};

}  // namespace troupe::pipeline
