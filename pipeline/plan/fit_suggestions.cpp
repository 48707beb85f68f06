#include "pipeline/plan/fit_suggestions.h"

#include <fmt/ranges.h>

#include "base/text.h"

namespace troupe::pipeline {
namespace {

/// Each trial plans anew, which beyond this would keep the user from the refusal for more than a few seconds.
bool is_slow_to_plan(const graph::Model& model, const Fit& closest) {
  return model.nodes.size() * closest.plan.devices.size() > 30'000;
}

/// For such a job: what the closest plan itself shows.
std::vector<std::string> untried_suggestions(const Fit& closest) {
  Bytes needed;
  for (const memory::Footprint& own : closest.memory) needed += own.total();
  const Bytes fullest = std::ranges::max(closest.memory, {}, &memory::Footprint::total).total();
  const Bytes largest =
      std::max(*std::ranges::max(closest.plan.devices, {}, &Device::capacity).capacity, Bytes{1});
  std::vector found{fmt::format("with {}MiB on each device", divide_up(fullest.count(), (1_MiB).count()))};
  if (const std::size_t count = divide_up(needed.count(), largest.count()); count > closest.memory.size())
    found.push_back(
        fmt::format("perhaps on {} devices of {}, which have that much in all", count, to_string(largest)));
  return found;
}

/// Tries changes to `Choices`, which has devices, micro-batches and cuts.
template <class Choices>
class SuggestionFinder {
 public:
  /// Plans, and gives the number of micro-batches, or throws Refusal.
  using Planner = std::function<std::int64_t(const Choices&)>;

  SuggestionFinder(const Choices& given, Planner planner) : given_(given), planner_(std::move(planner)) {}

  std::vector<std::string> suggestions() && { return std::move(suggestions_); }

  void try_common_changes(const Fit& closest) {
    if (given_.micro_batches > 0) {
      if (const auto found = attempt([](Choices& choices) { choices.micro_batches = 0; }))
        suggestions_.push_back(fmt::format("with --micro-batches {}", *found));
    }
    if (!given_.cuts.empty()) try_change("without --cut", [](Choices& choices) { choices.cuts.clear(); });
    try_larger_caps(closest);
    try_more_devices(closest);
  }

  void try_change(std::string suggestion, const std::function<void(Choices&)>& change) {
    if (attempt(change)) suggestions_.push_back(std::move(suggestion));
  }

 private:
  std::optional<std::int64_t> attempt(const std::function<void(Choices&)>& change) const {
    Choices choices = given_;
    change(choices);
    try {
      return planner_(choices);
    } catch (const Refusal&) {
      return std::nullopt;
    }
  }

  void try_larger_caps(const Fit& closest) {
    std::vector<Device> devices = given_.devices;
    std::vector<std::string> caps;
    for (std::size_t rank = 0; rank < devices.size(); ++rank) {
      const Bytes needed = closest.memory[rank].total();
      if (needed <= *devices[rank].capacity) continue;
      const bool is_large = needed >= 64_MiB;
      const std::size_t units = divide_up(needed.count(), (is_large ? 1_MiB : 1_KiB).count());
      devices[rank].capacity = (is_large ? 1_MiB : 1_KiB) * units;
      caps.push_back(fmt::format("{}{} on device {}", units, is_large ? "MiB" : "KiB", rank));
    }
    try_change(fmt::format("with {} of {}", caps.size() > 1 ? "caps" : "a cap", fmt::join(caps, ", ")),
               [&](Choices& choices) { choices.devices = devices; });
  }

  /// Starts with as many as would hold what is missing.
  void try_more_devices(const Fit& closest) {
    constexpr int attempts_max = 4;
    const auto largest = std::ranges::max_element(given_.devices, {}, &Device::capacity);
    const auto unit = static_cast<std::size_t>(closest.plan.replica_count());
    std::size_t added =
        divide_up(closest.missing().count(), std::max<std::size_t>(largest->capacity->count(), 1));
    for (int tried = 0; tried < attempts_max && added <= 16 * given_.devices.size();
         ++tried, added += added / 2 + 1) {
      added = divide_up(added, unit) * unit;
      if (!attempt([&](Choices& choices) { choices.devices.insert(choices.devices.end(), added, *largest); }))
        continue;
      suggestions_.push_back(fmt::format("with {} like device {}", counted(added, "more device"),
                                         largest - given_.devices.begin()));
      return;
    }
  }

  const Choices& given_;
  Planner planner_;
  std::vector<std::string> suggestions_;
};

}  // namespace

std::vector<std::string> training_suggestions(const Objective& objective, const Examples& examples,
                                              const TrainingChoices& choices, const Fit& closest) {
  if (is_slow_to_plan(objective.model(), closest)) return untried_suggestions(closest);
  SuggestionFinder<TrainingChoices> finder{
      choices, [&](const TrainingChoices& changed) {
        return std::ssize(plan_training(objective, examples, nullptr, changed).step.rows);
      }};
  if (choices.recomputation)
    finder.try_change("with --recompute auto",
                      [](TrainingChoices& changed) { changed.recomputation.reset(); });
  if (choices.schedule != TrainingChoices{}.schedule && choices.hints.stages.empty())
    finder.try_change("without --schedule", [](TrainingChoices& changed) { changed.schedule = ""; });
  finder.try_common_changes(closest);
  if (choices.optimizer.moment_count() > 0) {
    finder.try_change("with --optimizer sgd and no momentum, which keeps no state",
                      [](TrainingChoices& changed) {
                        changed.optimizer.rule = kernels::Update::Rule::sgd;
                        changed.optimizer.has_momentum = false;
                      });
  }
  return std::move(finder).suggestions();
}

std::vector<std::string> serving_suggestions(const std::shared_ptr<const graph::Model>& model,
                                             const PipelineOptions& options, const io::StoredTensors& example,
                                             const PlannerHints& hints, const Fit& closest) {
  if (is_slow_to_plan(*model, closest)) return untried_suggestions(closest);
  SuggestionFinder<PipelineOptions> finder{
      options, [&](const PipelineOptions& changed) {
        return ServingPlanner{model, changed, example, hints}.latest_executable().batch_split.count();
      }};
  finder.try_common_changes(closest);
  return std::move(finder).suggestions();
}

}  // namespace troupe::pipeline
