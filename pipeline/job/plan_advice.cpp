#include "pipeline/job/plan_advice.h"

#include <fmt/ranges.h>

#include "base/table.h"

namespace troupe::pipeline {
namespace {

/// The other numbers of replicas that the devices allow, and whose state they could hold.
std::vector<Fit> with_more_replicas(const JobContext& context, const PlanAdvisor& advisor,
                                    const Fit& single) {
  std::vector<Fit> fits;
  const PipelineOptions& options = context.options;
  if (!advisor.with_replicas || options.replicas != 0 || !options.cuts.empty() ||
      !can_replicate(*context.model))
    return fits;
  const auto count = static_cast<int>(single.plan.devices.size());
  for (int replicas = 2; replicas <= count && single.could_hold_its_state(replicas); ++replicas) {
    try {
      if (count % replicas == 0) fits.push_back(advisor.with_replicas(replicas));
    } catch (const PlanDoesNotFit& refusal) {
      fits.push_back(refusal.closest());
    } catch (const Refusal&) {
      break;  // The batch cannot be shared out among so many.
    }
  }
  return fits;
}

std::string comparison_of(const Fit& single, std::vector<Fit> others, const PlanAdvisor& advisor) {
  if (others.empty()) return "";
  others.insert(others.begin(), single);
  std::vector<std::string> headings{"replicas", "devices each", "fullest device"};
  for (const PlanAdvisor::Column& column : advisor.columns) headings.push_back(column.heading);
  Table table{std::string(headings.size(), 'r')};
  table.add(headings);
  for (const Fit& fit : others) {
    const int replicas = fit.plan.replica_count();
    std::vector<std::string> row{std::to_string(replicas), std::to_string(fit.plan.devices.size() / replicas),
                                 fmt::format("{:.0f}%", 100 * fit.load())};
    for (const PlanAdvisor::Column& column : advisor.columns)
      row.push_back(fit.fits() ? column.entry(fit) : "");
    if (!fit.fits()) row.back() = "does not fit";
    table.add(std::move(row));
  }
  return "\nWith --replicas:\n" + table.text();
}

}  // namespace

PlanSummary plan_with_advice(JobContext& context, const std::function<Report()>& plan,
                             const PlanAdvisor& advisor) try {
  const Report report = plan();
  context.observation_files->write(report);
  PlanSummary summary = context.summary_of(report);
  summary.text += comparison_of(report.fit, with_more_replicas(context, advisor, report.fit), advisor);
  return summary;
} catch (const PlanDoesNotFit& refusal) {
  const Fit& closest = refusal.closest();
  context.observation_files->write(Report{*context.model, closest});
  std::vector<std::string> found = advisor.suggest ? advisor.suggest(closest) : std::vector<std::string>{};
  for (const Fit& fit : with_more_replicas(context, advisor, closest)) {
    if (fit.fits())
      found.push_back(
          fmt::format("with --replicas {}, at about {:.3g} s", fit.plan.replica_count(), fit.seconds));
  }
  if (found.empty()) throw;
  throw DoesNotFit{fmt::format("{}\nIt would fit:\n  {}", refusal.what(), fmt::join(found, "\n  ")),
                   refusal.devices()};
}

bool can_replicate(const graph::Model& model) {
  return std::ranges::count(model.nodes, "custom", &graph::ModelNode::operator_type) == 0;
}

}  // namespace troupe::pipeline
