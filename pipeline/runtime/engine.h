#pragma once

#include "pipeline/runtime/scheduler.h"

namespace troupe::pipeline {

/// The running actors of a pipeline. Any thread may call it, and its calls take effect in their order.
class Engine : Immovable {
 public:
  struct Setup {
    std::shared_ptr<const graph::Model> model;
    Plan plan;
    std::chrono::duration<double> timeout = std::chrono::minutes{10};
    actors::Runtime& runtime = actors::threads();
    std::shared_ptr<Observer> observer = std::make_shared<Observer>();
    std::shared_ptr<Peers> peers;
  };

  Engine(Setup setup, std::unique_ptr<AdmissionPolicy> policy);

  /// Cancels unfinished invocations, and waits for the devices to let go. Once the pipeline has failed, or
  /// stalls meanwhile, it waits only for `device_patience`, and leaves behind what is still in use.
  ~Engine();

  // These return at once.
  void install(Installation installation);
  void submit(std::shared_ptr<Submission> submission);

  /// So does this, unless its trigger restarts: then it first closes the actors that have failed, and no
  /// other thread may submit meanwhile.
  void replace(scheduler_messages::Replace replace);

  Statistics statistics() const;

  /// Waits for all that was asked before. Throws if the pipeline has failed.
  std::vector<StageReport> drain();

  /// Drains, and streams a tensor into `sink`, on its device's thread. If that throws, the pipeline goes on.
  void download(const StateTensor& tensor, const memory::ByteSink& sink);

 private:
  struct Core;

  std::shared_ptr<Core> core() const;
  void stop();

  Setup setup_;
  mutable std::mutex mutex_;
  std::shared_ptr<Core> core_;
};

/// Reads weights from the model's files, as the type that they are held in, and starts all other state at
/// zero.
StateSource initial_state(std::shared_ptr<const graph::Model> model);

}  // namespace troupe::pipeline
