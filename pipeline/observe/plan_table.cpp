#include "base/table.h"
#include "base/text.h"
#include "pipeline/observe/report.h"

namespace troupe::pipeline {
namespace {

std::string stages_table(const Report& report) {
  const Plan& plan = report.fit.plan;
  Table table{"rlrrl"};
  table.add({"stage", "device", "nodes", "weights", "from"});
  for (int stage = 0; stage < plan.stage_count(); ++stage) {
    const std::span<const graph::ModelNode> nodes = report.nodes_of(plan, stage);
    std::string start = nodes.empty() ? "(empty)" : printable(nodes.front().name);
    if (!nodes.empty() && !nodes.front().module_path.empty())
      start += " in " + printable(nodes.front().module_path);
    if (plan.stages[stage].recomputation == Recomputation::cheap) start += ", cheap values recomputed";
    if (plan.stages[stage].recomputation == Recomputation::all) start += ", recomputed";
    table.add({std::to_string(stage),
               fmt::format("{} {}", plan.rank_of(stage), to_string(plan.device_of(stage))),
               std::to_string(nodes.size()), to_string(report.weight_bytes[stage]), start});
  }
  return table.text();
}

/// In generation, how long a device waits depends on how many sequences run.
std::string memory_table(const Fit& fit, bool has_bubble) {
  std::vector<memory::Use> uses;
  std::ranges::copy_if(memory::all_uses, std::back_inserter(uses), [&](memory::Use use) {
    return std::ranges::any_of(fit.memory,
                               [&](const memory::Footprint& device) { return device[use] != Bytes{}; });
  });
  Table table{"l" + std::string(uses.size() + (has_bubble ? 4 : 3), 'r')};
  std::vector<std::string> heading{"device"};
  for (const memory::Use use : uses) heading.push_back(to_string(use));
  heading.insert(heading.end(), {"planned", "capacity", "headroom"});
  if (has_bubble) heading.emplace_back("bubble");
  table.add(std::move(heading));
  for (std::size_t rank = 0; rank < fit.memory.size(); ++rank) {
    const Device& device = fit.plan.devices[rank];
    const Bytes planned = fit.memory[rank].total();
    std::vector row{fmt::format("{} {}", rank, to_string(device))};
    for (const memory::Use use : uses) row.push_back(to_string(fit.memory[rank][use]));
    row.insert(row.end(),
               {to_string(planned), to_string(*device.capacity), to_string(*device.capacity - planned)});
    if (has_bubble) row.push_back(fmt::format("{:.0f}%", 100 * fit.bubble(static_cast<int>(rank))));
    table.add(std::move(row));
  }
  return table.text();
}

}  // namespace

std::string plan_table(const Report& report) {
  if (const auto& generation = report.generation) {
    return fmt::format("The pages hold {}, for up to {} of up to {} each\n\n{}\n{}",
                       counted(generation->cache_tokens, "token"), counted(generation->sequences, "sequence"),
                       generation->context, stages_table(report), memory_table(report.fit, false));
  }
  const int replicas = report.fit.plan.replica_count();
  return fmt::format(
      "{}{}{}, about {:.3g} s {}\n\n{}\n{}",
      report.training ? fmt::format("Schedule {}, ", printable(report.fit.plan.schedule.name)) : "",
      counted(report.micro_batches, "micro-batch", "micro-batches"),
      replicas > 1 ? fmt::format(" over {} replicas", replicas) : "", report.fit.seconds,
      report.training ? "a step" : "in all", stages_table(report), memory_table(report.fit, true));
}

}  // namespace troupe::pipeline
