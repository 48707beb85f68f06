#pragma once

#include "pipeline/runtime/stage/stage_actor.h"

namespace troupe::pipeline {

/// A message for every device or every stage that carries nothing but a completion or an address to reply to.
/// One that is added here reaches other ranks with no more code.
using Signal = std::variant<device_messages::Connect, device_messages::Disconnect, device_messages::Abort,
                            device_messages::Close, device_messages::Probe, stage_messages::Report,
                            stage_messages::Detach, stage_messages::Unload>;

namespace worker_messages {

/// Replaces the actors with those of a plan.
struct Start {
  Plan plan;
};

/// For one stage, or for a caller; see WorkerMap.
struct Run {
  int stage = 0;
  Commands commands;
};

/// Once the devices have closed, moves the state that the stages have detached to those of the next plan.
struct Migrate {
  std::vector<StateSizes> sizes;  ///< Every stage's answer to Detach.
  Plan after;
  std::set<StateTensor> state;
  actors::Address<Bytes> moved;  ///< If it is set, it gets the bytes that changed device.
  std::int64_t used_pages = 0;
};

}  // namespace worker_messages

using WorkerMessage =
    std::variant<Signal, worker_messages::Start, device_messages::Configure, stage_messages::Load,
                 worker_messages::Run, stage_messages::Download, worker_messages::Migrate>;

/// The device and stage actors of a pipeline, in this process or in others. One thread sends to them.
class Workers : Immovable {
 public:
  virtual ~Workers() = default;

  /// Passes it to those of its actors whom it concerns. One that names a stage names one of these.
  virtual void send(WorkerMessage message) = 0;
};

/// The workers of the other ranks, as rank 0 sees them. Rank n has the n-th device.
class Peers : public Workers {
 public:
  virtual const std::shared_ptr<links::Exchange>& exchange() const = 0;

  /// memory::resolve_devices, with each entry on its own rank's machine. `held` is what a running pipeline
  /// has of each device, or empty.
  virtual std::vector<Device> resolve(std::vector<Device> devices, std::span<const Bytes> held) = 0;

  /// Between these two, the other ranks' errors and spans go to an engine.
  virtual void attach(actors::Supervisor supervisor, std::shared_ptr<Observer> observer) = 0;
  virtual void detach() = 0;

  /// Lets go of whatever waits for another rank, on every rank.
  virtual void abort(const std::exception_ptr& error) = 0;
};

}  // namespace troupe::pipeline
