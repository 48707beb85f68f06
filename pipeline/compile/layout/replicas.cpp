#include "pipeline/compile/layout/replicas.h"

#include "base/lists.h"

namespace troupe::pipeline {

SharedProgram Replica::in_whole(SharedProgram program) const {
  if (plan.stage_count() == whole_stage_count) return program;
  const auto whole = std::make_shared<Program>(*program);
  const auto shift = [&](auto&... stages) { ((stages += stages == caller ? 0 : first_stage), ...); };
  for (Block& block : whole->blocks) shift(block.stage, block.source);
  for (Task& task : whole->tasks) shift(task.stage);
  for (Transfer& transfer : whole->transfers) shift(transfer.from, transfer.to);
  for (StateTensor& tensor : whole->state) {
    shift(tensor.stage);
    if (tensor.key.kind == StateKey::Kind::pages) tensor.key.part = number;
  }
  whole->tasks_of_stage.insert(whole->tasks_of_stage.begin(), first_stage, {});
  whole->tasks_of_stage.resize(whole_stage_count);
  return whole;
}

std::vector<Replica> replicas_of(const Plan& whole) {
  std::vector<Replica> replicas;
  for (Chain& chain : chains_of(whole.schedule)) {
    const auto number = static_cast<int>(replicas.size());
    const auto first = whole.stages.begin() + chain.first_stage;
    const auto end = first + chain.schedule.stage_count();
    replicas.push_back({{share_of(whole.devices, number, whole.replica_count()),
                         std::move(chain.schedule),
                         {first, end},
                         share_of(whole.slowdowns, number, whole.replica_count()),
                         whole.link,
                         whole.update_factor,
                         whole.gpu},
                        number,
                        chain.first_stage,
                        chain.first_micro_batch,
                        whole.stage_count()});
  }
  return replicas;
}

Plan side_by_side(std::span<const Plan> replicas) {
  Plan whole = replicas.front();
  whole.schedule = side_by_side(transformed(replicas, &Plan::schedule));
  for (const Plan& own : replicas.subspan(1)) {
    whole.devices.insert(whole.devices.end(), own.devices.begin(), own.devices.end());
    whole.stages.insert(whole.stages.end(), own.stages.begin(), own.stages.end());
    whole.slowdowns.insert(whole.slowdowns.end(), own.slowdowns.begin(), own.slowdowns.end());
  }
  return whole;
}

Schedule inference_schedule(const Plan& plan, std::span<const SharedProgram> programs) {
  std::vector<int> counts(plan.replica_count());
  for (const SharedProgram& program : programs) ++counts[plan.schedule.replica_of(program->first_stage())];
  return inference_schedule(plan.schedule, counts);
}

}  // namespace troupe::pipeline
