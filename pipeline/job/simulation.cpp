#include <fmt/ranges.h>

#include <cmath>
#include <limits>

#include "base/errors.h"
#include "base/text.h"
#include "io/file.h"
#include "model/file_guard.h"
#include "pipeline/observe/page.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/schedule/drawing.h"
#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/search.h"
#include "pipeline/schedule/simulator.h"
#include "troupe/schedule.h"

namespace troupe {
namespace {

using pipeline::Schedule;

pipeline::Costs costs_in(const SimulationOptions& options, const std::vector<int>& rank_of_stage) {
  if (std::isnan(options.kept_for_w) || options.kept_for_w < 0 || options.kept_for_w > 1)
    refuse("--kept-for-w is a share from 0 to 1, not {}", options.kept_for_w);
  const auto [forward, input_gradient, weight_gradient, hop] = options.costs;
  return pipeline::even_costs(rank_of_stage,
                              {forward, input_gradient, weight_gradient, 1, options.kept_for_w}, hop);
}

std::vector<double> limits_in(const SimulationOptions& options, int ranks) {
  std::vector<double> limits = options.activation_limits;
  if (limits.empty()) limits = {std::numeric_limits<double>::infinity()};
  if (limits.size() != 1 && std::ssize(limits) != ranks)
    refuse("--activation-limit takes one number, or one for each of the {} ranks, not {}", ranks,
           limits.size());
  limits.resize(ranks, limits.back());
  return limits;
}

Schedule schedule_in_file(const SimulationOptions& options) {
  Schedule schedule = pipeline::read_schedule_csv(options.kind);
  const auto agree = [&](std::string_view flag, std::optional<int> given, double in_file) {
    if (given && *given != in_file) {
      refuse("{} is {}, but {} has {:g}; leave the flag out", flag, *given, schedule.name, in_file);
    }
  };
  agree("--ranks", options.ranks, schedule.rank_count());
  agree("--micro-batches", options.micro_batches, schedule.micro_batch_count);
  agree("--chunks", options.chunks, static_cast<double>(schedule.stage_count()) / schedule.rank_count());
  return schedule;
}

Schedule schedule_in(const SimulationOptions& options) {
  if (pipeline::names_schedule_file(options.kind)) return schedule_in_file(options);
  if (options.chunks.value_or(1) < 1) refuse("--chunks is at least 1, not {}", *options.chunks);
  const int ranks = options.ranks.value_or(4);
  pipeline::check_size(ranks, ranks, 1);
  const int micro_batches = options.micro_batches.value_or(2 * ranks);
  if (lower_case(options.kind) != pipeline::searched_kind) {
    return pipeline::generate_schedule(options.kind, {ranks, micro_batches, options.chunks.value_or(0)});
  }
  const int chunks = options.chunks.value_or(1);
  const auto placement = pipeline::place_stages(chunks == 2 ? "zb-v" : "interleaved", ranks, chunks);
  return pipeline::search_schedule(placement, micro_batches, costs_in(options, placement),
                                   limits_in(options, ranks));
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

SimulationResult simulate_schedule(const SimulationOptions& options) {
  modeling::FileGuard files;
  if (pipeline::names_schedule_file(options.kind)) files.reads("schedule", options.kind);
  files.writes("--export", options.csv).writes("--html", options.html).check();
  const Schedule schedule = schedule_in(options);
  const pipeline::Costs costs = costs_in(options, schedule.rank_of_stage);
  const pipeline::Timeline timeline = simulate(schedule, costs);
  check_peaks(schedule, timeline.peak_activations, limits_in(options, schedule.rank_count()));
  if (!options.csv.empty()) io::write_file(options.csv, to_csv(schedule));
  if (!options.html.empty()) io::write_file(options.html, to_html(schedule, costs));
  return {timeline.makespan, timeline.span, timeline.bubble_rate, timeline.peak_activations,
          timeline_text(schedule, timeline)};
}

}  // namespace troupe
