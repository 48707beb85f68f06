#pragma once

#include "pipeline/plan/cue.h"
#include "pipeline/run/stage/lookout.h"
#include "pipeline/run/stage/luggage.h"
#include "pipeline/run/stage/replays.h"
#include "pipeline/run/stage/stopwatch.h"

namespace troupe::pipeline {

/// Gives the first contents of a tensor of state, or an empty function for zeros. Any thread may call it.
using StateSource = std::function<memory::ByteSource(const StateTensor&)>;

namespace stage_messages {

/// Makes these the programs that it can run, and reads in what state they lack.
struct Load {
  std::vector<SharedProgram> programs;
  StateSource source;
  actors::Receipt receipt;
  Briefing briefing;
};

struct Download {
  StateTensor tensor;
  memory::ByteSink sink;
  actors::Receipt receipt;
};

struct Report {
  actors::Address<StageReport> reply;
  actors::Receipt receipt;
};

/// Hands over its weights and optimizer state, before it is unloaded. Its successors are sent Luggage.
struct Pack {
  actors::Address<Luggage> reply;
};

struct Unload {
  actors::Receipt receipt;
};

}  // namespace stage_messages

/// Owns a stage's state and executors, and turns its orders into work for its device, whose thread it shares.
class StageActor final
    : public actors::Actor<Orders, stage_messages::Load, stage_messages::Download, stage_messages::Report,
                           stage_messages::Pack, Luggage, stage_messages::Unload> {
 public:
  struct Setting {
    const graph::Model& model;
    const Plan& plan;
    const Sites& sites;
    int flights_max = 0;
    Observer& observer;
  };

  StageActor(const actors::Context& context, const Setting& setting, int stage, DeviceActor& device)
      : Actor(context),
        supervisor_(context.supervisor),
        setting_(setting),
        stage_(stage),
        device_(device),
        lookout_(setting.model, setting.plan, setting.observer, name() + " on " + device.name()) {}

 private:
  void enter() override { device_.enter(); }
  void receive(Orders& orders) override;
  void receive(stage_messages::Load& load) override;
  void receive(stage_messages::Download& download) override;
  void receive(stage_messages::Report& report) override;
  void receive(stage_messages::Pack& pack) override;
  void receive(Luggage& luggage) override;
  void receive(stage_messages::Unload& unload) override;

  std::string category() const;
  void settle_state(const stage_messages::Load& load);
  void load_state(const StateTensor& tensor, const StateSource& source);
  void prepare_task(Work& work, Stopwatch::Time ordered);
  void launch(const Order& order, Stretch stretch);
  Work::LaunchInParts replaying(const Order& order);
  template <class Launches>
  void attempt(const Order& order, const Launches& launches);
  Lookout::Launcher launcher(const Order& order);
  void prepare_transfer(Work& work);
  void check(kernels::Fault& fault, const Order& order) const;

  // Streams call these too. What they find changes only while no work is under way.
  const Executor& executor_of(const Order& order) const { return executors_.at(order.part->program); }
  DeviceActor::Share& share() { return device_.workbench().shares.at(setting_.plan.rank_of(stage_)); }

  kernels::Fault* fault_of(const Order& order) const {
    return reinterpret_cast<kernels::Fault*>(faults_.get()) + order.flight->slot;
  }

  /// Stands for all of the stage's state in Accesses.
  std::span<const std::byte> state_token() const { return std::as_bytes(std::span{&stage_, 1}); }

  actors::Supervisor supervisor_;
  Setting setting_;
  int stage_;
  DeviceActor& device_;
  Lookout lookout_;
  StageState state_;
  memory::Footprint state_footprint_;
  std::map<SharedProgram, Executor> executors_;
  std::optional<Replays> replays_;  ///< On a GPU.
  memory::Allocation faults_;       ///< One for each flight's slot.
  Stopwatch stopwatch_;
  kernels::CallCounts calls_;
  std::atomic<int> queue_depth_ = 0;
};

}  // namespace troupe::pipeline
