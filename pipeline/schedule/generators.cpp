#include "pipeline/schedule/generators.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/schedule/kinds.h"
#include "pipeline/schedule/search.h"

namespace troupe::pipeline {
namespace {

enum class Placement { chain, looped, v };

struct Kind {
  std::string_view name;
  Placement placement;
  kinds::Rows (*write)(const ScheduleSize&);
};

constexpr std::array kind_table{
    Kind{"gpipe", Placement::chain, kinds::breadth_first},
    Kind{"1f1b", Placement::chain, kinds::one_forward_one_backward},
    Kind{"interleaved", Placement::looped, kinds::interleaved},
    Kind{"looped-bfs", Placement::looped, kinds::breadth_first},
    Kind{"looped-half", Placement::looped, kinds::looped_half},
    Kind{"zb-h1", Placement::chain, kinds::zero_bubble_h1},
    Kind{"zb-h2", Placement::chain, kinds::zero_bubble_h2},
    Kind{"zb-v", Placement::v, kinds::zero_bubble_v},
    Kind{"v-half", Placement::v, kinds::v_half},
    Kind{"v-min", Placement::v, kinds::v_min},
    Kind{"dualpipe-v", Placement::v, kinds::dual_pipe_v},
};

const Kind& find_kind(std::string_view name) {
  const auto* const kind = std::ranges::find(kind_table, lower_case(name), &Kind::name);
  if (kind == kind_table.end()) {
    refuse("unknown schedule {}; use {}, {} or a .csv file", quote(name), fmt::join(schedule_kinds(), ", "),
           searched_kind);
  }
  return *kind;
}

int own_chunks(const Kind& kind) { return kind.placement == Placement::chain ? 1 : 2; }

bool takes_chunks(const Kind& kind, int chunks) {
  return kind.placement == Placement::looped || chunks == own_chunks(kind);
}

ScheduleSize checked_size(const Kind& kind, ScheduleSize size) {
  if (size.chunks == 0) size.chunks = own_chunks(kind);
  if (size.chunks < 0) refuse("a rank holds at least 1 chunk, not {}", size.chunks);
  if (!takes_chunks(kind, size.chunks)) {
    refuse("{} has {} on each rank, not {}; interleaved and the looped kinds take any number", kind.name,
           counted(own_chunks(kind), "chunk"), size.chunks);
  }
  check_size(size.ranks, std::int64_t{size.ranks} * size.chunks, size.micro_batches);
  return size;
}

std::vector<int> placement_of(const Kind& kind, const ScheduleSize& size) {
  return kind.placement == Placement::v ? kinds::v_placement(size.ranks)
                                        : kinds::looped_placement(size.ranks, size.chunks);
}

}  // namespace

std::vector<int> kinds::looped_placement(int ranks, int chunks) {
  std::vector<int> placement(ranks * chunks);
  for (int stage = 0; stage < ranks * chunks; ++stage) placement[stage] = stage % ranks;
  return placement;
}

std::vector<int> kinds::v_placement(int ranks) {
  std::vector<int> placement = looped_placement(ranks, 2);
  std::reverse(placement.begin() + ranks, placement.end());
  return placement;
}

std::span<const std::string_view> schedule_kinds() {
  static constexpr auto names = [] {
    std::array<std::string_view, kind_table.size()> result;
    std::ranges::transform(kind_table, result.begin(), &Kind::name);
    return result;
  }();
  return names;
}

Schedule generate_schedule(std::string_view kind, const ScheduleSize& size) {
  const Kind& found = find_kind(kind);
  const ScheduleSize checked = checked_size(found, size);
  return {std::string{found.name}, size.micro_batches, placement_of(found, checked), found.write(checked)};
}

std::vector<int> place_stages(std::string_view kind, int ranks, int chunks) {
  const Kind& found = find_kind(kind);
  return placement_of(found, checked_size(found, {.ranks = ranks, .chunks = chunks}));
}

std::vector<Schedule> generate_for_placement(const std::vector<int>& rank_of_stage, int micro_batches) {
  const int ranks = count_ranks(rank_of_stage);
  check_size(ranks, std::ssize(rank_of_stage), micro_batches);
  const ScheduleSize size{ranks, micro_batches, static_cast<int>(rank_of_stage.size()) / ranks};
  std::vector<Schedule> schedules;
  for (const Kind& kind : kind_table) {
    if (takes_chunks(kind, size.chunks) && placement_of(kind, size) == rank_of_stage) {
      schedules.push_back(generate_schedule(kind.name, size));
    }
  }
  return schedules;
}

Schedule inference_schedule(std::vector<int> rank_of_stage, int micro_batches) {
  Schedule schedule{"inference", micro_batches, std::move(rank_of_stage)};
  const int ranks = count_ranks(schedule.rank_of_stage);
  check_size(ranks, schedule.stage_count(), micro_batches);
  schedule.actions.resize(ranks);
  for (int wave = 0; wave < micro_batches + schedule.stage_count() - 1; ++wave) {
    const int newest = std::min(wave, micro_batches - 1);
    for (int micro_batch = std::max(0, wave - schedule.stage_count() + 1); micro_batch <= newest;
         ++micro_batch) {
      const int stage = wave - micro_batch;
      schedule.actions[schedule.rank_of_stage[stage]].push_back({stage, Pass::forward, micro_batch});
    }
  }
  return schedule;
}

}  // namespace troupe::pipeline
