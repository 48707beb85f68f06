#include "pipeline/train/optimizer_settings.h"

#include <cmath>
#include <numbers>

#include "base/errors.h"

namespace troupe::pipeline {
namespace {

using Rule = kernels::Update::Rule;

/// The job's own numbers, and then each group's, with nothing left out.
std::vector<ParameterGroup> filled_groups(const TrainingOptions& training, Rule rule) {
  std::vector<ParameterGroup> groups(1);
  groups.insert(groups.end(), training.groups.begin(), training.groups.end());
  for (ParameterGroup& group : groups) {
    group.learning_rate = group.learning_rate.value_or(training.learning_rate);
    group.weight_decay = group.weight_decay.value_or(weight_decay_of(training, rule));
    group.momentum = group.momentum.value_or(training.momentum);
    group.betas = group.betas.value_or(training.betas);
    group.epsilon = group.epsilon.value_or(training.epsilon);
  }
  return groups;
}

void check_group(const ParameterGroup& group, Rule rule) {
  const bool is_adaptive = kernels::Update{rule}.is_adaptive();
  if (is_adaptive && *group.momentum != 0) refuse("momentum is SGD's, but the optimizer is AdamW or Adam");
  if (!is_adaptive && (group.betas != TrainingOptions{}.betas || group.epsilon != TrainingOptions{}.epsilon))
    refuse("betas and epsilon are Adam's, but the optimizer is SGD");
  for (const double number : {*group.weight_decay, *group.momentum}) {
    if (!std::isfinite(number) || number < 0) refuse("weight decay and momentum cannot be {}", number);
  }
  for (const double beta : *group.betas) {
    if (std::isnan(beta) || beta < 0 || beta >= 1)
      refuse("a beta must be at least 0 and below 1, not {}", beta);
  }
  if (!std::isfinite(*group.epsilon) || *group.epsilon < 0) refuse("epsilon cannot be {}", *group.epsilon);
}

double scheduled_rate(double rate, const TrainingOptions& training, std::int64_t step,
                      std::optional<std::int64_t> step_count) {
  const auto ratio = [](std::int64_t part, std::int64_t all) {
    return part < all ? static_cast<double>(part) / static_cast<double>(all) : 1;
  };
  const std::int64_t warmup = training.warmup_steps;
  const TrainingOptions::Decay decay = training.learning_rate_decay;
  if (decay != TrainingOptions::Decay::none && !step_count)
    refuse("a learning rate that decays needs `steps`, the number that it decays over");
  if (step < warmup) return rate * ratio(step, warmup);
  if (decay == TrainingOptions::Decay::none) return rate;
  const double progress = ratio(step - warmup, *step_count - warmup);
  return decay == TrainingOptions::Decay::linear ? rate * (1 - progress)
                                                 : rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace

Optimizer optimizer_of(const TrainingOptions& training, Precision precision) {
  constexpr std::array rules{Rule::adamw, Rule::sgd, Rule::adam, Rule::nesterov};
  Optimizer optimizer{.rule = rules.at(static_cast<std::size_t>(training.optimizer)),
                      .clip_norm = training.clip_norm,
                      .scales_loss = precision == Precision::fp16};
  for (const ParameterGroup& group : filled_groups(training, optimizer.rule)) {
    check_group(group, optimizer.rule);
    optimizer.has_momentum |= *group.momentum != 0;
  }
  if (optimizer.rule == Rule::nesterov && !optimizer.has_momentum) refuse("Nesterov's rule needs a momentum");
  if (!(training.clip_norm.value_or(1) > 0)) refuse("the norm to clip to cannot be {}", *training.clip_norm);
  return optimizer;
}

std::string name_of(Rule rule) {
  return std::array{"sgd", "nesterov", "adam", "adamw"}.at(static_cast<std::size_t>(rule));
}

double weight_decay_of(const TrainingOptions& training, Rule rule) {
  return training.weight_decay.value_or(rule == Rule::adamw ? 0.01 : 0);
}

std::vector<kernels::Update::Group> group_settings(const TrainingOptions& training, Rule rule,
                                                   std::int64_t step,
                                                   std::optional<std::int64_t> step_count) {
  const double factor = training.learning_rate_factor ? training.learning_rate_factor(step) : 1;
  std::vector<kernels::Update::Group> settings;
  for (const ParameterGroup& group : filled_groups(training, rule)) {
    const double rate = scheduled_rate(*group.learning_rate, training, step, step_count) * factor;
    if (!std::isfinite(rate) || rate < 0) refuse("the learning rate of step {} cannot be {}", step, rate);
    const auto [beta1, beta2] =
        kernels::Update{rule}.is_adaptive() ? *group.betas : std::array{*group.momentum, 0.0};
    for (const double weight_decay : {*group.weight_decay, 0.0})
      settings.push_back({rate, weight_decay, beta1, beta2, *group.epsilon});
  }
  return settings;
}

}  // namespace troupe::pipeline
