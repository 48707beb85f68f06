#include "pipeline/schedule/replicas.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {

std::vector<Chain> chains_of(const Schedule& whole) {
  if (whole.replica_count == 1) return {{whole}};
  std::vector<Chain> chains;
  for (int replica = 0, stage = 0, micro_batch = 0; replica < whole.replica_count; ++replica) {
    Chain chain{{.name = whole.name, .actions = share_of(whole.actions, replica, whole.replica_count)},
                whole.rank_count() / whole.replica_count * replica,
                stage,
                micro_batch};
    Schedule& own = chain.schedule;
    for (; stage < whole.stage_count() && whole.replica_of(stage) == replica; ++stage)
      own.rank_of_stage.push_back(whole.rank_of_stage[stage] - chain.first_rank);
    for (std::vector<Action>& actions : own.actions) {
      for (Action& action : actions) {
        action = {action.stage - chain.first_stage, action.pass, action.micro_batch - micro_batch};
        own.micro_batch_count = std::max(own.micro_batch_count, action.micro_batch + 1);
      }
    }
    micro_batch += own.micro_batch_count;
    chains.push_back(std::move(chain));
  }
  return chains;
}

Schedule side_by_side(std::span<const Schedule> replicas) {
  Schedule whole{.name = replicas.front().name, .replica_count = static_cast<int>(replicas.size())};
  for (const Schedule& own : replicas) {
    const Chain place{{}, whole.rank_count(), whole.stage_count(), whole.micro_batch_count};
    for (const int rank : own.rank_of_stage) whole.rank_of_stage.push_back(place.first_rank + rank);
    for (const std::vector<Action>& actions : own.actions) {
      for (Action& action : whole.actions.emplace_back(actions)) action = place.in_whole(action);
    }
    whole.micro_batch_count += own.micro_batch_count;
  }
  return whole;
}

Schedule shortened(Schedule schedule, int count) {
  schedule.micro_batch_count = count;
  for (std::vector<Action>& actions : schedule.actions)
    std::erase_if(actions, [&](const Action& action) { return action.micro_batch >= count; });
  return schedule;
}

Schedule inference_schedule(const Schedule& whole, std::span<const int> counts) {
  std::vector<Schedule> replicas;
  for (const Chain& chain : chains_of(whole)) {
    const int count = counts[replicas.size()];
    replicas.push_back(
        shortened(inference_schedule(chain.schedule.rank_of_stage, std::max(count, 1)), count));
  }
  return side_by_side(replicas);
}

void check_replicas(std::size_t device_count, int replica_count) {
  if (replica_count < 1) refuse("the number of replicas cannot be {}", replica_count);
  if (device_count % replica_count != 0)
    refuse("{} cannot be dealt out evenly to {} replicas", counted(device_count, "device"), replica_count);
}

}  // namespace troupe::pipeline
