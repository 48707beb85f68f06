#include "pipeline/schedule/schedule.h"

#include <algorithm>
#include <string_view>

#include "base/errors.h"

namespace troupe::pipeline {
namespace {

void check_count(std::string_view what, std::int64_t count, std::int64_t count_max) {
  if (count < 1 || count > count_max) refuse("a schedule takes 1 to {} {}, not {}", count_max, what, count);
}

}  // namespace

char letter_of(Pass pass) { return "FIWB"[static_cast<int>(pass)]; }

std::string to_string(const Action& action) {
  return fmt::format("{}{}{}", action.stage, letter_of(action.pass), action.micro_batch);
}

bool Schedule::has_backward() const {
  return std::ranges::any_of(actions, [](const std::vector<Action>& row) {
    return std::ranges::any_of(row, [](const Action& action) { return action.pass != Pass::forward; });
  });
}

int count_ranks(const std::vector<int>& rank_of_stage) {
  if (rank_of_stage.empty()) return 0;
  const auto [lowest, highest] = std::ranges::minmax(rank_of_stage);
  ensure(lowest >= 0, "ranks count from 0");
  return highest + 1;
}

void check_size(std::int64_t ranks, std::int64_t stages, std::int64_t micro_batches) {
  check_count("ranks", ranks, ranks_max);
  check_count("stages", stages, stages_max);
  check_count("micro-batches", micro_batches, micro_batches_max);
  if (stages * micro_batches > forwards_max) {
    refuse("a schedule of {} stages takes at most {} micro-batches, not {}", stages, forwards_max / stages,
           micro_batches);
  }
}

}  // namespace troupe::pipeline
