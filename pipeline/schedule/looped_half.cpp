// A schedule for little memory on few ranks. Each rank repeats a cycle of one F, one I and that I's W, half a
// cycle after its neighbours. A micro-batch then moves on by a stage every half cycle in either direction, so
// one's backward pass frees memory as fast as the next one's forward pass takes it.

#include <map>
#include <set>
#include <utility>

#include "pipeline/schedule/kinds.h"

namespace troupe::pipeline::kinds {

Rows looped_half(const ScheduleSize& size) {
  constexpr int pass_ticks = 2;
  constexpr int cycle_ticks = 3 * pass_ticks;
  const std::int64_t period = std::int64_t{cycle_ticks} * size.chunks;
  std::vector<std::map<std::int64_t, Action>> timetables(size.ranks);
  std::set<std::pair<int, std::int64_t>> taken;  // A rank, and a tick of the period.
  std::int64_t tick = 0;

  // The first micro-batch takes each rank's next free turn, and the others follow a period apart.
  const auto add = [&](int stage, Pass pass) {
    const int rank = stage % size.ranks;
    const int turn = rank % 2 * cycle_ticks / 2 + (pass == Pass::forward ? 0 : pass_ticks);
    while (tick % cycle_ticks != turn || !taken.emplace(rank, tick % period).second) ++tick;
    for (int micro_batch = 0; micro_batch < size.micro_batches; ++micro_batch) {
      const std::int64_t start = tick + micro_batch * period;
      timetables[rank][start] = {stage, pass, micro_batch};
      if (pass != Pass::forward)
        timetables[rank][start + pass_ticks] = {stage, Pass::weight_gradient, micro_batch};
    }
    tick += pass_ticks;
  };
  const int stage_count = size.ranks * size.chunks;
  for (int stage = 0; stage < stage_count; ++stage) add(stage, Pass::forward);
  for (int stage = stage_count; stage-- > 0;) add(stage, Pass::input_gradient);

  Rows rows(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) {
    for (const auto& [start, action] : timetables[rank]) rows[rank].push_back(action);
  }
  return rows;
}

}  // namespace troupe::pipeline::kinds
