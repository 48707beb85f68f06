#include "pipeline/runtime/worker_group.h"

namespace troupe::pipeline {

Workers& WorkerGroup::owner_of(int stage) {
  if (local_.has_stage(stage)) return local_;
  return *peers_;
}

void WorkerGroup::send(WorkerMessage message) {
  if (const auto* run = std::get_if<worker_messages::Run>(&message)) {
    owner_of(run->stage).send(std::move(message));
  } else if (const auto* download = std::get_if<stage_messages::Download>(&message)) {
    owner_of(download->tensor.stage).send(std::move(message));
  } else {
    const bool starts = std::holds_alternative<worker_messages::Start>(message);
    // The other ranks first, since this one's share of a migration waits for theirs.
    if (peers_) peers_->send(message);
    local_.send(std::move(message));
    if (starts) next_tickets_.assign(worker_map().count(), 0);
  }
}

void WorkerGroup::assign(const Item& item, const std::shared_ptr<const Part>& part,
                         const std::shared_ptr<const InFlightBatch>& batch) {
  const WorkerMap& map = worker_map();
  const auto give = [&](int stage, Command::Kind kind) {
    assigned_[stage].commands.push_back(
        {next_tickets_[map.of_stage(stage)]++, kind, item.index, part, batch});
  };
  if (item.kind == Item::Kind::task) {
    give(part->program->tasks[item.index].stage, Command::Kind::run);
  } else {
    const auto [from, to] = map.ends_of(part->program->transfers[item.index]);
    give(from, Command::Kind::send);
    give(to, Command::Kind::receive);
  }
}

void WorkerGroup::dispatch() {
  for (auto& [stage, commands] : std::exchange(assigned_, {}))
    send(worker_messages::Run{stage, std::move(commands)});
}

void WorkerGroup::abort(const std::exception_ptr& error, const actors::Completion& completion) {
  if (peers_) peers_->abort(error);
  send(device_messages::Abort{completion});
}

}  // namespace troupe::pipeline
