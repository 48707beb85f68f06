#include "pipeline/job/stage_statistics.h"

namespace troupe::pipeline {

std::string first_node_of(int stage, const Plan& plan, const graph::Model& model) {
  const graph::Origin first = plan.stages[stage].first_node;
  return first == plan.end_of(stage, model.nodes.size()) ? "" : model.nodes[first].name;
}

std::vector<StageStatistics> stage_statistics(const Statistics& statistics, const graph::Model& model) {
  std::vector<StageStatistics> stages;
  for (const StageReport& report : statistics.stages) {
    const Plan& plan = *statistics.plan;
    stages.push_back({.first_node = first_node_of(report.stage, plan, model),
                      .device = plan.rank_of(report.stage),
                      .state = report.state.total(),
                      .device_memory = report.device_memory.total(),
                      .device_peak = report.device_peak.total(),
                      .busy = report.busy,
                      .queue_depth = report.queue_depth});
  }
  return stages;
}

}  // namespace troupe::pipeline
