#pragma once

#include "pipeline/runtime/worker_group.h"

// What the workers are told, and in which order, as a pipeline goes from one state to the next.
namespace troupe::pipeline {

/// Starts with nothing else in flight, and holds all back until its completion has been let go.
struct Barrier {
  std::function<void(const actors::Completion&)> start;
  std::function<void(const std::exception_ptr&)> abandon;  ///< If it is set, it is called in place of that.
};

using Barriers = std::vector<Barrier>;

/// Programs for the devices to be ready for, and no others.
struct Installation {
  std::vector<SharedProgram> programs;
  std::vector<memory::Footprint> arenas;  ///< By device.
  StateSource source;
  InstallRequest for_peers;
};

Barriers loading(WorkerGroup& workers, Installation installation);

/// Starts the workers of another plan, with the state that `programs` need. Loading must follow.
Barriers moving(WorkerGroup& workers, Plan plan, const std::vector<SharedProgram>& programs,
                std::int64_t used_pages, actors::Address<Bytes> moved);

/// Has every device give back what it holds. Devices that have been aborted need no disconnecting.
Barriers closing(WorkerGroup& workers, bool disconnects);

}  // namespace troupe::pipeline
