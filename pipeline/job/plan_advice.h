#pragma once

#include "pipeline/job/job_context.h"

// What `troupe plan` says beyond the plan itself.
namespace troupe::pipeline {

struct PlanAdvisor {
  /// The changes that would make it fit, given the closest plan.
  std::function<std::vector<std::string>(const Fit&)> suggest;

  /// The plan for so many replicas, whether it fits or not. It may throw Refusal.
  std::function<Fit(int replicas)> with_replicas;

  /// What the plans are compared by.
  std::string_view unit = "seconds";
  std::function<double(const Fit&)> figure = &Fit::seconds;
};

/// Writes the report and the page, of the closest plan if `plan` throws PlanDoesNotFit, and then adds the
/// advice to that error. Unless the options give their number, it compares the replicas that the devices
/// allow.
PlanSummary plan_with_advice(JobContext& context, const std::function<Report()>& plan,
                             const PlanAdvisor& advisor);

bool can_replicate(const graph::Model& model);

}  // namespace troupe::pipeline
