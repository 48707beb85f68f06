#pragma once

#include <string_view>

#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// The name of the input that holds a step's settings for kernels::Update.
inline constexpr std::string_view update_settings_input = "troupe.update_settings";

struct Optimizer {
  kernels::Update rule;
  std::optional<double> clip_norm;

  /// How many tensors of state it keeps for each weight.
  int moment_count() const {
    if (rule.rule == kernels::Update::Rule::adamw) return 2;
    return rule.momentum != 0 ? 1 : 0;
  }
};

/// The optimizer's step over the gradients that `passes` accumulates, with its tasks in the order to run
/// them.
///
/// The stage of a weight's first use owns it. It adds the other uses' gradients in node order, holds the
/// optimizer's state, and sends the new weight to the other stages that read it. Every sum has the same order
/// under any plan.
SharedProgram compile_update(const Program& passes, const Optimizer& optimizer, const Plan& plan);

}  // namespace troupe::pipeline
