#pragma once

#include "pipeline/observe/chart.h"

namespace troupe::pipeline {

/// One reason why devices are idle, in plain words.
struct Finding {
  double share = 0;  ///< Of all the devices' time.
  std::string headline;
  std::string detail;
  std::string suggestion;
};

/// Divides a chart's idle time among uneven stages, the schedule's bubble and hand-overs, the largest first.
std::vector<Finding> explain_idleness(const Chart& chart, const Schedule& schedule,
                                      std::span<const std::string> device_names);

}  // namespace troupe::pipeline
