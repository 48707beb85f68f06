#include "pipeline/runtime/transitions.h"

namespace troupe::pipeline {
namespace {

using actors::Completion;

template <class Message>
Barrier sending(WorkerGroup& workers) {
  return {[&workers](const Completion& completion) { workers.send(Message{completion}); }};
}

}  // namespace

Barriers loading(WorkerGroup& workers, Installation installation) {
  struct Loading : Installation {
    Traffic traffic;
    bool reconnects = false;
  };
  const auto load = std::make_shared<Loading>(Loading{std::move(installation)});
  return {{[&workers, load](const Completion& completion) {
            load->traffic = traffic_of(load->programs, workers.worker_map());
            load->reconnects = !workers.local().carries(load->traffic);
            if (load->reconnects) workers.send(device_messages::Disconnect{completion});
          }},
          {[&workers, load](const Completion& completion) {
            workers.send(device_messages::Configure{load->arenas, nullptr, load->traffic, completion});
          }},
          {[&workers, load](const Completion& completion) {
            workers.send(stage_messages::Load{load->programs, load->source, completion, load->for_peers});
          }},
          // Last, since no GPU may allocate while another's first message to it is on its way.
          {[&workers, load](const Completion& completion) {
            if (load->reconnects) workers.send(device_messages::Connect{completion});
          }}};
}

/// The old workers leave nothing behind but their state, so the move has all the room that there is.
Barriers moving(WorkerGroup& workers, Plan plan, const std::vector<SharedProgram>& programs,
                std::int64_t used_pages, actors::Address<Bytes> moved) {
  const auto migration = std::make_shared<worker_messages::Migrate>(
      worker_messages::Migrate{{}, std::move(plan), {}, std::move(moved), used_pages});
  for (const SharedProgram& program : programs)
    migration->state.insert(program->state.begin(), program->state.end());
  const auto note = [migration, mutex = std::make_shared<std::mutex>()](StateSizes sizes) {
    const std::lock_guard lock{*mutex};
    migration->sizes.push_back(std::move(sizes));
  };
  return {sending<device_messages::Disconnect>(workers),
          {[&workers, note](const Completion& completion) {
            workers.send(stage_messages::Detach{note});
            workers.send(stage_messages::Unload{completion});
          }},
          sending<device_messages::Close>(workers),
          {[&workers, migration](const Completion& /*completion*/) {
            workers.send(*migration);
            workers.send(worker_messages::Start{migration->after});
          }}};
}

Barriers closing(WorkerGroup& workers, bool disconnects) {
  Barriers barriers{sending<stage_messages::Unload>(workers), sending<device_messages::Close>(workers)};
  if (disconnects) barriers.insert(barriers.begin(), sending<device_messages::Disconnect>(workers));
  return barriers;
}

}  // namespace troupe::pipeline
