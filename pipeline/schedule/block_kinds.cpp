// V-Half and V-Min, after Qi et al., "Pipeline Parallelism with Controllable Memory". One micro-batch's
// passes form a building block, whose lifespan on a rank decides the rank's memory. The block is repeated,
// and the bubbles of warm-up and cool-down are then squeezed out within that memory.

#include <deque>
#include <optional>

#include "base/errors.h"
#include "pipeline/schedule/kinds.h"
#include "pipeline/schedule/patterns.h"
#include "pipeline/schedule/simulator.h"
#include "pipeline/schedule/squeeze.h"

namespace troupe::pipeline::kinds {
namespace {

/// A rank has six passes for each micro-batch, and each takes one tick.
constexpr int block_period = 6;

struct Block {
  int down_ticks;        ///< From one rank to the next on the way down. The way up takes one.
  int pause_ticks;       ///< Before the first input gradient, so that repeats of the block do not collide.
  int activation_limit;  ///< In whole micro-batches of a rank.
};

/// One rank's forwards and input gradients, by tick.
std::vector<std::optional<Action>> repeat_block(const Block& block, const ScheduleSize& size, int rank) {
  const int down_start = block.down_ticks * rank;
  const int up_start = block.down_ticks * (size.ranks - 1) + size.ranks - rank;
  const int backward_start = (block.down_ticks + 1) * (size.ranks - 1) + 2 + block.pause_ticks;
  const int backward_up_start = backward_start + up_start + block.down_ticks - 1;
  const int up_stage = 2 * size.ranks - 1 - rank;

  std::vector<std::optional<Action>> ticks(backward_up_start + block_period * size.micro_batches);
  for (int micro_batch = 0; micro_batch < size.micro_batches; ++micro_batch) {
    const auto put = [&](int start, int stage, Pass pass) {
      std::optional<Action>& tick = ticks[block_period * micro_batch + start];
      ensure(!tick, "repeats of a block do not collide");
      tick = {stage, pass, micro_batch};
    };
    put(down_start, rank, Pass::forward);
    put(up_start, up_stage, Pass::forward);
    put(backward_start + down_start, up_stage, Pass::input_gradient);
    put(backward_up_start, rank, Pass::input_gradient);
  }
  return ticks;
}

/// Gives the free ticks to weight gradients. After the last forward nothing needs their memory, so they go
/// last.
std::vector<Action> add_weight_gradients(const std::vector<std::optional<Action>>& ticks, int forwards) {
  std::vector<Action> row;
  std::deque<Action> pending;
  for (const std::optional<Action>& action : ticks) {
    if (action) {
      row.push_back(*action);
      if (action->pass == Pass::forward) {
        --forwards;
      } else {
        pending.push_back({action->stage, Pass::weight_gradient, action->micro_batch});
      }
    } else if (forwards > 0 && !pending.empty()) {
      row.push_back(pending.front());
      pending.pop_front();
    }
  }
  row.insert(row.end(), pending.begin(), pending.end());
  return row;
}

Rows rows_of(const Block& block, const ScheduleSize& size) {
  Schedule pattern{.micro_batch_count = size.micro_batches, .rank_of_stage = v_placement(size.ranks)};
  for (int rank = 0; rank < size.ranks; ++rank) {
    pattern.actions.push_back(add_weight_gradients(repeat_block(block, size, rank), 2 * size.micro_batches));
  }
  const SearchProblem problem{pattern.rank_of_stage, size.micro_batches, even_costs(pattern.rank_of_stage),
                              std::vector<double>(size.ranks, block.activation_limit)};
  const Schedule once = squeeze(pattern, problem.costs, problem.activation_limits);
  // Putting off weight gradients can shorten the cool-down. It also leaves less slack for uneven times.
  const Schedule twice =
      squeeze(with_late_weight_gradients(once, problem).value(), problem.costs, problem.activation_limits);
  return simulate(twice, problem.costs).span < simulate(once, problem.costs).span ? twice.actions
                                                                                  : once.actions;
}

}  // namespace

Rows v_half(const ScheduleSize& size) {
  return rows_of(
      {.down_ticks = 2, .pause_ticks = size.ranks % 2 == 0 ? 3 : 0, .activation_limit = (size.ranks + 2) / 2},
      size);
}

Rows v_min(const ScheduleSize& size) {
  return rows_of(
      {.down_ticks = 1, .pause_ticks = size.ranks % 3 == 0 ? 2 : 0, .activation_limit = (size.ranks + 4) / 3},
      size);
}

}  // namespace troupe::pipeline::kinds
