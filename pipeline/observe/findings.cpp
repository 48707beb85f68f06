#include "pipeline/observe/findings.h"

#include "base/text.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

/// A smaller share of the time is not worth anyone's attention.
constexpr double share_min = 0.02;

std::string percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

Finding uneven_stages(const Chart& chart, const Schedule& schedule, std::span<const std::string> names,
                      double mean_busy) {
  const auto busiest = std::ranges::max_element(chart.rows, {}, &Chart::Row::busy);
  const auto idlest = std::ranges::min_element(chart.rows, {}, &Chart::Row::busy);
  const std::string& name = names[busiest - chart.rows.begin()];
  return {
      (busiest->busy() - mean_busy) / chart.length(), fmt::format("{} is the bottleneck", name),
      fmt::format(
          "It works {} longer than the average device, and the others wait for it; {} works only {} as long.",
          percent(busiest->busy() / mean_busy - 1), names[idlest - chart.rows.begin()],
          percent(idlest->busy() / busiest->busy())),
      fmt::format(
          "Measure the nodes with troupe profile and plan with --profile, or give {} fewer nodes with "
          "--cut.{}",
          name, schedule.rank_count() > 2 ? " If one node is to blame, fewer devices may be as fast." : "")};
}

/// Another kind that places the stages in the same way, if it would be clearly faster with these times.
std::string better_schedule(const Schedule& schedule, const Costs& costs, double makespan) {
  if (schedule.replica_count > 1) return "";
  std::string name;
  double best = makespan * (1 - share_min);
  for (const Schedule& other : generate_for_placement(schedule.rank_of_stage, schedule.micro_batch_count)) {
    if (const double own = simulate(other, costs).makespan; own < best)
      std::tie(name, best) = std::tie(other.name, own);
  }
  if (name.empty()) return "";
  return fmt::format(" With these times the schedule {} would take {} less, if its activations fit.", name,
                     percent(1 - best / makespan));
}

}  // namespace

std::vector<Finding> explain_idleness(const Chart& chart, const Schedule& schedule,
                                      std::span<const std::string> device_names) {
  const double length = chart.length();
  double mean_busy = 0;
  double most_busy = 0;
  double longest_update = 0;
  for (const Chart::Row& row : chart.rows) {
    mean_busy += row.busy() / static_cast<double>(chart.rows.size());
    most_busy = std::max(most_busy, row.busy());
    double updating = 0;
    for (const Chart::Bar& bar : row.bars) updating += bar.pass ? 0 : bar.end - bar.start;
    longest_update = std::max(longest_update, updating);
  }
  if (mean_busy <= 0) return {};

  // With mean times and instant hand-overs, only the schedule's own shape keeps the busiest device idle.
  const Costs costs = chart.mean_costs(schedule.stage_count());
  const double makespan = simulate(schedule, costs).makespan;
  const double ideal = std::clamp(makespan + longest_update, most_busy, std::max(length, most_busy));
  std::vector<Finding> findings{
      uneven_stages(chart, schedule, device_names, mean_busy),
      {(ideal - most_busy) / length, "The pipeline takes time to fill and drain",
       fmt::format("With {} on {}, later stages wait at the start, and earlier ones {}.",
                   counted(schedule.micro_batch_count, "micro-batch", "micro-batches"),
                   counted(chart.rows.size(), "device"),
                   schedule.has_backward() ? "wait for their gradients" : "at the end"),
       "Use more micro-batches, of a larger batch if need be." +
           (schedule.has_backward() ? better_schedule(schedule, costs, makespan) : "")},
      {(length - ideal) / length, "Devices wait for data",
       "This time goes to transfers, to inputs that come late, and to actions that take longer than others "
       "of their kind.",
       "Use fewer, larger micro-batches, or cut where less data crosses. Host devices each need cores of "
       "their own."}};
  std::erase_if(findings, [](const Finding& finding) { return finding.share < share_min; });
  std::ranges::sort(findings, std::greater{}, &Finding::share);
  return findings;
}

}  // namespace troupe::pipeline
