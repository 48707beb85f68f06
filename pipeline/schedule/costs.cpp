#include "pipeline/schedule/costs.h"

#include <cmath>
#include <string_view>

#include "base/errors.h"

namespace troupe::pipeline {
namespace {

void check_cost(std::string_view what, double cost) {
  constexpr double cost_max = 1e30;  // Far beyond any real cost, and no sum of such overflows.
  if (std::isnan(cost) || cost < 0 || cost > cost_max)
    refuse("{} must be from 0 to {}, not {}", what, cost_max, cost);
}

}  // namespace

double StageCosts::time_of(Pass pass) const {
  switch (pass) {
    case Pass::forward: return forward;
    case Pass::input_gradient: return input_gradient;
    case Pass::weight_gradient: return weight_gradient;
    case Pass::backward: return input_gradient + weight_gradient;
  }
  broken("a pass is one of four");
}

double StageCosts::growth_of(Pass pass) const {
  switch (pass) {
    case Pass::forward: return activations;
    case Pass::input_gradient: return kept_for_weights - activations;
    case Pass::weight_gradient: return -kept_for_weights;
    case Pass::backward: return -activations;
  }
  broken("a pass is one of four");
}

void check_costs(const Costs& costs, int stage_count) {
  if (std::ssize(costs.stages) != stage_count) {
    refuse("the schedule has {} stages, but there are costs for {}", stage_count, costs.stages.size());
  }
  check_cost("the hop time", costs.hop);
  for (const StageCosts& stage : costs.stages) {
    check_cost("a forward time", stage.forward);
    check_cost("an input gradient time", stage.input_gradient);
    check_cost("a weight gradient time", stage.weight_gradient);
    check_cost("the size of activations", stage.activations);
    check_cost("the size kept for weight gradients", stage.kept_for_weights);
  }
}

Costs even_costs(const std::vector<int>& rank_of_stage, const StageCosts& of_rank, double hop) {
  std::vector<int> chunks(count_ranks(rank_of_stage));
  for (const int rank : rank_of_stage) ++chunks[rank];
  Costs costs{.hop = hop};
  for (const int rank : rank_of_stage) {
    const double parts = chunks[rank];
    costs.stages.push_back({of_rank.forward / parts, of_rank.input_gradient / parts,
                            of_rank.weight_gradient / parts, of_rank.activations / parts,
                            of_rank.kept_for_weights / parts});
  }
  return costs;
}

}  // namespace troupe::pipeline
