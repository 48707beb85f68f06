#pragma once

#include <fmt/core.h>

#include "pipeline/job/job_context.h"

// What `troupe plan` says beyond the plan itself.
namespace troupe::pipeline {

struct PlanAdvisor {
  struct Column {
    std::string heading;
    std::function<std::string(const Fit&)> entry;
  };

  /// The changes that would make it fit, given the closest plan.
  std::function<std::vector<std::string>(const Fit&)> suggest;

  /// The plan for so many replicas, whether it fits or not. It may throw Refusal.
  std::function<Fit(int replicas)> with_replicas;

  /// What the plans that fit are compared by.
  std::vector<Column> columns{{"seconds", [](const Fit& fit) { return fmt::format("{:.3g}", fit.seconds); }}};
};

/// Writes the report and the page, of the closest plan if `plan` throws PlanDoesNotFit, and then adds the
/// advice to that error. Unless the options give their number, it compares the replicas that the devices
/// allow.
PlanSummary plan_with_advice(JobContext& context, const std::function<Report()>& plan,
                             const PlanAdvisor& advisor);

bool can_replicate(const graph::Model& model);

}  // namespace troupe::pipeline
