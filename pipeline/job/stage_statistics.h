#pragma once

#include "graph/model.h"
#include "pipeline/runtime/stage/statistics.h"
#include "troupe/statistics.h"

namespace troupe::pipeline {

/// Its name, or nothing for a stage that has no node.
std::string first_node_of(int stage, const Plan& plan, const graph::Model& model);

std::vector<StageStatistics> stage_statistics(const Statistics& statistics, const graph::Model& model);

}  // namespace troupe::pipeline
