#pragma once

#include <shared_mutex>

#include "pipeline/compile/compile_request.h"
#include "pipeline/runtime/stage/cuda_graph_cache.h"
#include "pipeline/runtime/stage/detached_state.h"
#include "pipeline/runtime/stage/stopwatch.h"
#include "pipeline/runtime/stage/work_tracer.h"

namespace troupe::pipeline {

/// Gives the first contents of a tensor of state, or an empty function for zeros. Any thread may call it.
using StateSource = std::function<memory::ByteSource(const StateTensor&)>;

namespace stage_messages {

/// Makes these the programs that it can run, and reads in what state they lack.
struct Load {
  std::vector<SharedProgram> programs;
  StateSource source;
  actors::Completion completion;
  InstallRequest install_request;
  bool only_adds = false;  ///< No program goes and no state comes, so work may be under way.
};

struct Download {
  StateTensor tensor;
  memory::ByteSink sink;
  actors::Completion completion;
};

struct Report {
  actors::Address<StageReport> reply;
  actors::Completion completion;
};

/// Hands over its weights and optimizer state, before it is unloaded. Its successors are sent DetachedState.
struct Detach {
  actors::Address<StateSizes> reply;
  actors::Address<DetachedState> keep;  ///< The stage's own process fills it in.
};

struct Unload {
  actors::Completion completion;
};

}  // namespace stage_messages

/// Owns a stage's state and executors, and turns its commands into work for its device, whose thread it
/// shares.
class StageActor final
    : public actors::Actor<Commands, stage_messages::Load, stage_messages::Download, stage_messages::Report,
                           stage_messages::Detach, DetachedState, stage_messages::Unload> {
 public:
  struct Environment {
    const graph::Model& model;
    const Plan& plan;
    const WorkerMap& worker_map;
    int in_flight_max = 0;
    Observer& observer;
  };

  StageActor(const actors::Context& context, const Environment& environment, int stage, DeviceActor& device)
      : Actor(context),
        supervisor_(context.supervisor),
        environment_(environment),
        stage_(stage),
        device_(device),
        tracer_(environment.model, environment.plan, environment.observer, name() + " on " + device.name()) {}

 private:
  void enter() override { device_.enter(); }
  void receive(Commands& commands) override;
  void receive(stage_messages::Load& load) override;
  void receive(stage_messages::Download& download) override;
  void receive(stage_messages::Report& report) override;
  void receive(stage_messages::Detach& detach) override;
  void receive(DetachedState& detached) override;
  void receive(stage_messages::Unload& unload) override;

  std::string category() const;
  void add_executors(const std::vector<SharedProgram>& programs);
  void settle_state(const stage_messages::Load& load);
  void load_state(const StateTensor& tensor, const StateSource& source);
  void prepare_task(Work& work);
  void launch(const Command& command, InstructionRange range);
  Work::LaunchInParts replaying(const Command& command);
  template <class Launches>
  void attempt(const Command& command, const Launches& launches);
  WorkTracer::Launcher launcher(const Command& command);
  void prepare_transfer(Work& work);
  void check(kernels::Fault& fault, const Command& command) const;

  // Streams call these too. What they find goes only while no work is under way.
  const Executor& executor_of(const Command& command) const {
    const std::shared_lock lock{executors_mutex_};
    return *executors_.at(command.part->program);
  }
  bool is_gpu() const { return environment_.plan.device_of(stage_).kind == DeviceKind::cuda; }
  DeviceActor::Share& share() { return device_.resources().shares.at(environment_.plan.rank_of(stage_)); }

  kernels::Fault* fault_of(const Command& command) const {
    return reinterpret_cast<kernels::Fault*>(faults_.get()) + command.batch->fault_index;
  }

  /// Stands for all of the stage's state in Accesses.
  std::span<const std::byte> state_token() const { return std::as_bytes(std::span{&stage_, 1}); }

  actors::Supervisor supervisor_;
  Environment environment_;
  int stage_;
  DeviceActor& device_;
  WorkTracer tracer_;
  StageState state_;
  memory::Footprint state_footprint_;
  mutable std::shared_mutex executors_mutex_;
  std::map<SharedProgram, std::unique_ptr<const Executor>> executors_;
  std::optional<CudaGraphCache> cuda_graphs_;  ///< On a GPU.
  const std::byte* captured_arena_ = nullptr;  ///< Where the arena was for those.
  memory::Allocation faults_;                  ///< One for each batch in flight.
  Stopwatch stopwatch_;
  kernels::CallCounts calls_;
  std::atomic<int> queue_depth_ = 0;
};

}  // namespace troupe::pipeline
