#pragma once

#include <string_view>

#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// The name of the input that holds a step's settings for kernels::Update.
inline constexpr std::string_view update_settings_input = "troupe.update_settings";

/// With loss scaling, the input that holds the inverse of the scale, and the output that is negative if the
/// gradient has overflowed, so that the step was skipped. Both are float64.
inline constexpr std::string_view inverse_loss_scale_input = "troupe.inverse_loss_scale";
inline constexpr std::string_view gradient_factor_output = "troupe.gradient_factor";

/// What is fixed of it for a whole job. Its numbers come with each step.
struct Optimizer {
  kernels::Update::Rule rule = kernels::Update::Rule::sgd;
  bool has_momentum = false;
  std::optional<double> clip_norm;
  bool scales_loss = false;
  int group_count = 1;
  std::vector<int> groups;  ///< By parameter. If it is empty, all are in the first.

  /// Above 1, a plan is laid out as the first of so many replicas, but with nothing to exchange.
  int sharers = 1;

  /// How many tensors of state it keeps for each weight.
  int moment_count() const { return kernels::Update{rule}.is_adaptive() ? 2 : has_momentum ? 1 : 0; }
};

/// The value of `update_settings_input`.
Tensor update_settings(const kernels::Update::Step& step, std::span<const kernels::Update::Group> groups);

/// The optimizer's step over the gradients that `passes` accumulate, each the last of its replica, with its
/// tasks in the order to run them.
///
/// The stage of a weight's first use owns it. It adds the other uses' gradients in node order, holds the
/// optimizer's state, and sends the new weight to the other stages that read it. Every sum has the same order
/// under any cuts. Replicas add up their gradients shard by shard, and each updates its own shards for all.
SharedProgram compile_update(std::span<const SharedProgram> passes, const Optimizer& optimizer,
                             const Plan& plan);

}  // namespace troupe::pipeline
