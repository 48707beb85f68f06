#pragma once

#include "pipeline/runtime/local_workers.h"

namespace troupe::pipeline {

/// All of a pipeline's workers, wherever they are. It numbers each worker's commands with tickets, which is
/// how the global order reaches the devices.
class WorkerGroup final : public Workers {
 public:
  /// `peers` is null in a single process.
  WorkerGroup(LocalWorkers::Setup setup, std::shared_ptr<Peers> peers)
      : local_(std::move(setup)), peers_(std::move(peers)) {}

  void send(WorkerMessage message) override;

  /// Takes the next item of the global order, and notes the command for each stage that has a part in it.
  void assign(const Item& item, const std::shared_ptr<const Part>& part,
              const std::shared_ptr<const InFlightBatch>& batch);

  /// Sends out what has been assigned.
  void dispatch();

  /// Has every device drop its work, and lets go of whatever waits for another.
  void abort(const std::exception_ptr& error, const actors::Completion& completion);

  void stop() { local_.stop(); }

  const LocalWorkers& local() const { return local_; }
  const Plan& plan() const { return local_.plan(); }
  const WorkerMap& worker_map() const { return local_.worker_map(); }

 private:
  Workers& owner_of(int stage);

  LocalWorkers local_;
  std::shared_ptr<Peers> peers_;
  std::vector<std::uint64_t> next_tickets_;  ///< By worker.
  std::map<int, Commands> assigned_;         ///< By stage.
};

}  // namespace troupe::pipeline
