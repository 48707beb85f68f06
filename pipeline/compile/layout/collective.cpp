#include "pipeline/compile/layout/collective.h"

#include <utility>

#include "pipeline/compile/layout/shards.h"

namespace troupe::pipeline {

/// A host adds up what is still in its cache, and a GPU's link wants long messages.
Bytes Collective::message_size(int stage) const {
  const Device& device = builder_.plan().device_of(stage);
  const Bytes affordable{device.capacity.value_or(1_GiB).count() / 256};
  return std::clamp(affordable, 16_KiB, device.kind == DeviceKind::host ? 1_MiB : 256_MiB);
}

Bytes Collective::backlog_limit(int stage) const {
  if (builder_.bucket() == 0) return {};
  return Bytes{builder_.plan().device_of(stage).capacity.value_or(1_GiB).count() / 64};
}

void Collective::move(int from, const Run& source, int to, const Run& destination) {
  const Schedule& schedule = builder_.plan().schedule;
  const int round = round_of(schedule.replica_of(from), schedule.replica_of(to), schedule.replica_count);
  std::vector<Message>& messages =
      messages_[{round, std::min(from, to), std::max(from, to)}][from < to ? 0 : 1];
  const Bytes limit = message_size(to);
  const auto elements_max = static_cast<std::int64_t>(limit.count() / memory::alignment * memory::alignment /
                                                      byte_width(source.element));
  for (std::int64_t first = 0; const Run& part : source.parts(elements_max)) {
    const Bytes size = memory::aligned(part.type().bytes());
    if (messages.empty() || messages.back().size + size > limit) messages.emplace_back();
    messages.back().pieces.emplace_back(part, destination.slice(first, part.count));
    messages.back().size += size;
    first += part.count;
  }
}

void Collective::exchange() {
  for (const auto& [meeting, by_sender] : std::exchange(messages_, {})) {
    const std::array stages{meeting[1], meeting[2]};
    const bool can_swap =
        builder_.plan().device_of(stages[0]).kind == builder_.plan().device_of(stages[1]).kind;
    for (std::size_t turn = 0; turn < std::max(by_sender[0].size(), by_sender[1].size()); ++turn) {
      // Both send before either adds, so that the two add at the same time.
      for (const std::size_t side : {0, 1}) {
        if (turn >= by_sender[side].size()) continue;
        send(stages[side], stages[1 - side], by_sender[side][turn]);
        builder_.latest_transfer().starts_swap = can_swap && side == 0 && turn < by_sender[1].size();
      }
      for (const int stage : stages) {
        while (backlogs_[stage].size > backlog_limit(stage)) add_oldest(stage);
      }
    }
  }
  for (const auto& [stage, backlog] : backlogs_) {
    while (!backlog.messages.empty() && backlog.messages.front().bucket > builder_.bucket())
      add_oldest(stage);
  }
}

void Collective::send(int from, int to, const Message& message) {
  const int task = builder_.add_task(from);
  const Location block = kind_ == Kind::add ? builder_.add_block({to, from, memory::Use::links}) : Location{};
  for (const auto& [source, destination] : message.pieces) {
    const Bytes size = source.type().bytes();
    builder_.send(task, to,
                  {source.location,
                   kind_ == Kind::add ? builder_.extend(block.index, size) : destination.location, size});
  }
  if (kind_ == Kind::copy) return;
  backlogs_[to].messages.push_back({message, block, builder_.bucket()});
  backlogs_[to].size += message.size;
}

void Collective::add_oldest(int stage) {
  Backlog& backlog = backlogs_.at(stage);
  const Received& oldest = backlog.messages.front();
  const int task = builder_.add_task(stage);
  for (Location received = oldest.block; const auto& [source, sum] : oldest.message.pieces) {
    builder_.launch(task, kernels::Binary{kernels::BinaryFunction::add},
                    {sum, {received, sum.element, sum.count}}, sum);
    received = received + memory::aligned(sum.type().bytes()).count();
  }
  backlog.size -= oldest.message.size;
  backlog.messages.pop_front();
}

}  // namespace troupe::pipeline
