#pragma once

#include "pipeline/runtime/device/command.h"
#include "pipeline/runtime/device/device_actor.h"

namespace troupe::pipeline {

/// The caller's end of transfers. It fetches inputs from invocations and hands them their outputs, over the
/// same links that stages use.
class CallerActor final : public actors::Actor<Commands> {
 public:
  CallerActor(actors::Context context, const WorkerMap& worker_map, DeviceActor& device)
      : Actor(std::move(context)), worker_map_(worker_map), device_(device) {}

 private:
  void receive(Commands& commands) override;

  void collect(Work& work) const;

  const WorkerMap& worker_map_;
  DeviceActor& device_;
};

}  // namespace troupe::pipeline
