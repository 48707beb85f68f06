#include "cli/schedule_command.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>
#include <limits>
#include <string_view>
#include <vector>

#include "base/errors.h"
#include "base/text.h"
#include "io/file.h"
#include "pipeline/report/page.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/schedule/drawing.h"
#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/search.h"
#include "pipeline/schedule/simulator.h"
#include "pipeline/train/job_files.h"

namespace troupe::cli {
namespace {

using pipeline::Schedule;

std::vector<double> parse_amounts(std::string_view flag, std::string_view list) {
  std::vector<double> amounts;
  for (const std::string_view padded : split(list, ',')) {
    const std::string_view text = trim(padded);
    double amount = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), amount);
    if (error != std::errc{} || end != text.data() + text.size() || !std::isfinite(amount) || amount < 0) {
      refuse("{}: {} is not a number of 0 or more", flag, quote(text));
    }
    amounts.push_back(amount);
  }
  return amounts;
}

pipeline::Costs flagged_costs(const ScheduleFlags& flags, const std::vector<int>& rank_of_stage) {
  const std::vector<double> times = parse_amounts("--costs", flags.costs);
  if (times.size() != 4) refuse("--costs takes F,I,W,HOP, as in 1,1,1,0, not {}", quote(flags.costs));
  if (std::isnan(flags.kept_for_w) || flags.kept_for_w < 0 || flags.kept_for_w > 1) {
    refuse("--kept-for-w is a share from 0 to 1, not {}", flags.kept_for_w);
  }
  return pipeline::even_costs(rank_of_stage, {times[0], times[1], times[2], 1, flags.kept_for_w}, times[3]);
}

std::vector<double> flagged_limits(const ScheduleFlags& flags, int ranks) {
  std::vector<double> limits{std::numeric_limits<double>::infinity()};
  if (!flags.activation_limit.empty()) limits = parse_amounts("--activation-limit", flags.activation_limit);
  if (limits.size() != 1 && std::ssize(limits) != ranks) {
    refuse("--activation-limit takes one number, or one for each of the {} ranks, not {}", ranks,
           limits.size());
  }
  limits.resize(ranks, limits.back());
  return limits;
}

Schedule read_flagged_schedule(const ScheduleFlags& flags) {
  Schedule schedule = pipeline::read_schedule_csv(flags.kind);
  const auto agree = [&](std::string_view flag, std::optional<int> given, double in_file) {
    if (given && *given != in_file) {
      refuse("{} is {}, but {} has {:g}; leave the flag out", flag, *given, schedule.name, in_file);
    }
  };
  agree("--ranks", flags.ranks, schedule.rank_count());
  agree("--micro-batches", flags.micro_batches, schedule.micro_batch_count);
  agree("--chunks", flags.chunks, static_cast<double>(schedule.stage_count()) / schedule.rank_count());
  return schedule;
}

Schedule flagged_schedule(const ScheduleFlags& flags) {
  if (pipeline::names_schedule_file(flags.kind)) return read_flagged_schedule(flags);
  if (flags.chunks.value_or(1) < 1) refuse("--chunks is at least 1, not {}", *flags.chunks);
  const int ranks = flags.ranks.value_or(4);
  pipeline::check_size(ranks, ranks, 1);
  const int micro_batches = flags.micro_batches.value_or(2 * ranks);
  if (lower_case(flags.kind) != pipeline::searched_kind) {
    return pipeline::generate_schedule(flags.kind, {ranks, micro_batches, flags.chunks.value_or(0)});
  }
  const int chunks = flags.chunks.value_or(1);
  const auto placement = pipeline::place_stages(chunks == 2 ? "zb-v" : "interleaved", ranks, chunks);
  return pipeline::search_schedule(placement, micro_batches, flagged_costs(flags, placement),
                                   flagged_limits(flags, ranks));
}

void check_peaks(const Schedule& schedule, const std::vector<double>& peaks,
                 const std::vector<double>& limits) {
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    if (!pipeline::fits(peaks[rank], limits[rank])) {
      refuse("{} holds {:g} activations on rank {}, over the limit of {:g}; auto searches within a limit",
             schedule.name, peaks[rank], rank, limits[rank]);
    }
  }
}

std::string timeline_json(const pipeline::Timeline& timeline) {
  return fmt::format(
      R"({{"makespan": {:.12g}, "span": {:.12g}, "bubble_rate": {:.12f}, "peak_activations": [{:.10g}]}})"
      "\n",
      timeline.makespan, timeline.span, timeline.bubble_rate, fmt::join(timeline.peak_activations, ", "));
}

std::string timeline_text(const Schedule& schedule, const pipeline::Timeline& timeline) {
  return fmt::format(
      "{}: {}, {}, {}\n\n{}\n"
      "makespan          {:.10g}\n"
      "span              {:.10g}\n"
      "bubble rate       {:.4f}\n"
      "peak activations  {:g}\n",
      schedule.name, counted(schedule.rank_count(), "rank"), counted(schedule.stage_count(), "stage"),
      counted(schedule.micro_batch_count, "micro-batch", "micro-batches"), pipeline::draw(timeline),
      timeline.makespan, timeline.span, timeline.bubble_rate, fmt::join(timeline.peak_activations, ", "));
}

}  // namespace

void run_schedule(const ScheduleFlags& flags) {
  pipeline::JobFiles files;
  if (pipeline::names_schedule_file(flags.kind)) files.reads("schedule", flags.kind);
  files.writes("--export", flags.export_path).writes("--html", flags.html).check();
  const Schedule schedule = flagged_schedule(flags);
  const pipeline::Costs costs = flagged_costs(flags, schedule.rank_of_stage);
  const auto timeline = pipeline::simulate(schedule, costs);
  check_peaks(schedule, timeline.peak_activations, flagged_limits(flags, schedule.rank_count()));
  if (!flags.export_path.empty()) io::write_file(flags.export_path, pipeline::to_csv(schedule));
  if (!flags.html.empty()) io::write_file(flags.html, pipeline::to_html(schedule, costs));
  fmt::print("{}", flags.json ? timeline_json(timeline) : timeline_text(schedule, timeline));
}

}  // namespace troupe::cli
