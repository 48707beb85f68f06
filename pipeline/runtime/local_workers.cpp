#include "pipeline/runtime/local_workers.h"

namespace troupe::pipeline {
namespace {

actors::Supervisor supervising(int worker, actors::Supervisor supervisor) {
  return [worker, supervisor = std::move(supervisor)](const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const DeviceLost& lost) {
      supervisor(std::make_exception_ptr(WorkerLost{lost, worker}));
    } catch (...) {
      supervisor(error);
    }
  };
}

}  // namespace

LocalWorkers::Actors::Actors(const Setup& setup, Plan chosen)
    : plan(std::move(chosen)), worker_map(plan, setup.exchange) {
  // A batch gives each stage commands in fewer ticks than there are slots, and all stages may share a worker.
  const int slot_count = in_flight_max(plan.stage_count());
  const std::size_t mailbox_size_max = 1024 + std::size_t{1} * slot_count * slot_count * plan.stage_count();
  const auto context = [&](std::string name, int worker) {
    return actors::Context{std::move(name), *dispatchers[worker], supervising(worker, setup.supervisor),
                           mailbox_size_max};
  };
  for (int worker = 0; worker < worker_map.count(); ++worker) {
    if (!worker_map.is_here(worker)) continue;
    dispatchers[worker] = setup.runtime.open(worker_map.name(worker));
    devices.try_emplace(worker, context(worker_map.name(worker), worker), plan, worker_map, worker);
  }
  for (int stage = 0; stage < plan.stage_count(); ++stage) {
    const int worker = worker_map.of_stage(stage);
    if (!worker_map.is_here(worker)) continue;
    stages.try_emplace(stage, context(fmt::format("stage {}", stage), worker),
                       StageActor::Environment{*setup.model, plan, worker_map, slot_count, *setup.observer},
                       stage, devices.at(worker));
  }
  for (int replica = 0; replica < plan.replica_count(); ++replica) {
    if (const int worker = worker_map.of_stage(caller - replica); worker_map.is_here(worker))
      callers.try_emplace(caller - replica, context(worker_map.name(worker), worker), worker_map,
                          devices.at(worker));
  }
}

LocalWorkers::Actors& LocalWorkers::actors() const {
  ensure(is_started(), "the workers have started before they get work");
  return *actors_;
}

void LocalWorkers::stop() {
  actors_.reset();
  detached_.clear();
}

void LocalWorkers::send(WorkerMessage message) {
  std::visit([this](auto& one) { handle(one); }, message);
}

template <class Message>
void LocalWorkers::broadcast(const Message& message) {
  if constexpr (std::is_constructible_v<DeviceActor::Message, Message>) {
    for (auto& [worker, device] : actors().devices) device.send(message);
  } else {
    for (auto& [index, stage] : actors().stages) stage.send(message);
  }
}

void LocalWorkers::handle(Signal& signal) {
  if (std::holds_alternative<device_messages::Abort>(signal) && network_) network_->abort();
  if (auto* detach = std::get_if<stage_messages::Detach>(&signal)) {
    detach->keep = [this](DetachedState state) {
      const std::lock_guard lock{detached_mutex_};
      detached_.push_back(std::move(state));
    };
  }
  std::visit([this](const auto& one) { broadcast(one); }, signal);
}

void LocalWorkers::handle(worker_messages::Start& start) {
  network_.reset();
  actors_ = std::make_unique<Actors>(setup_, std::move(start.plan));
}

void LocalWorkers::handle(device_messages::Configure& configure) {
  if (!carries(configure.traffic))
    network_ = std::make_shared<const Network>(worker_map(), configure.traffic);
  configure.network = network_;
  broadcast(configure);
}

void LocalWorkers::handle(stage_messages::Load& load) {
  for (DetachedState& state : std::exchange(detached_, {})) {
    StageActor& stage = actors().stages.at(state.stage);
    stage.send(std::move(state));
  }
  broadcast(load);
}

void LocalWorkers::handle(worker_messages::Run& run) {
  if (run.stage <= caller) {
    actors().callers.at(run.stage).send(std::move(run.commands));
  } else {
    actors().stages.at(run.stage).send(std::move(run.commands));
  }
}

void LocalWorkers::handle(stage_messages::Download& download) {
  actors().stages.at(download.tensor.stage).send(download);
}

void LocalWorkers::handle(worker_messages::Migrate& migration) {
  network_.reset();
  const std::lock_guard lock{detached_mutex_};
  for (const auto& [stage, sizes] : migration.sizes) {
    if (has_stage(stage)) continue;
    DetachedState& elsewhere = detached_.emplace_back(DetachedState{stage});
    for (const auto& [key, size] : sizes) elsewhere.pieces[key].size = size;
  }
  const Bytes moved = migrate(detached_, plan(), migration.after, migration.state, migration.used_pages,
                              setup_.exchange.get());
  const WorkerMap next{migration.after, setup_.exchange};
  std::erase_if(detached_,
                [&](const DetachedState& state) { return !next.is_here(next.of_stage(state.stage)); });
  if (migration.moved) migration.moved(moved);
}

}  // namespace troupe::pipeline
