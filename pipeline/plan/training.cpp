#include "pipeline/plan/training.h"

#include <cmath>
#include <limits>
#include <list>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/compile/layout/compiler.h"
#include "pipeline/plan/replicated_training.h"
#include "pipeline/plan/step_layout.h"
#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/replicas.h"
#include "pipeline/schedule/search.h"
#include "pipeline/schedule/simulator.h"

namespace troupe::pipeline {
namespace {

/// A schedule that the planner may choose. A plan's time counts `penalty` times, so that one with more
/// stages, messages or memory wins only by a gain that is worth them.
struct ScheduleCandidate {
  std::string_view kind;
  int chunks = 1;  ///< 0 for any number.
  double penalty = 1;
  int ranks_max = std::numeric_limits<int>::max();
};

/// The first needs the least memory of those with one stage on each device, and zb-h2 about twice the rest.
/// The last needs less than v-min only on few devices.
constexpr std::array candidates{
    ScheduleCandidate{"1f1b", 1, 1},           ScheduleCandidate{"zb-h1", 1, 1.01},
    ScheduleCandidate{"zb-h2", 1, 1.04},       ScheduleCandidate{"v-min", 2, 1.03},
    ScheduleCandidate{"v-half", 2, 1.03},      ScheduleCandidate{"zb-v", 2, 1.03},
    ScheduleCandidate{"interleaved", 0, 1.03}, ScheduleCandidate{"looped-half", 4, 1.04, 3}};

constexpr double searched_penalty = 1.01;

/// What halving or doubling the micro-batches must gain for the next to be tried.
constexpr double gain_min = 1.005;

/// A step with more than these has so little bubble that a second stage on each device is not worth laying
/// out.
constexpr std::int64_t chunked_forwards_max = 1 << 16;

/// In operations and actions that are laid out. Beyond it, only the search for a plan that fits goes on.
constexpr std::size_t comparing_work_max = 100'000;

/// Searching for a schedule simulates it about a hundred times, so larger ones are searched only on request.
constexpr std::int64_t searched_forwards_max = 1024;

/// The number of micro-batches, if the user, the schedule or the model leaves no choice.
std::optional<std::int64_t> settled_count(const Objective& objective, const Batch& batch,
                                          const TrainingChoices& choices) {
  std::optional<std::int64_t> count;
  if (choices.micro_batches > 0) count = std::min<std::int64_t>(choices.micro_batches, choices.batch_size);
  if (const auto* own = std::get_if<Schedule>(&choices.schedule)) {
    if (!own->has_backward()) refuse("the schedule {} has no backward pass to train with", quote(own->name));
    if (own->rank_count() != std::ssize(choices.devices)) {
      refuse("the schedule {} has {}, but there are {}", quote(own->name), counted(own->rank_count(), "rank"),
             counted(choices.devices.size(), "device"));
    }
    if (own->micro_batch_count > choices.batch_size ||
        count.value_or(own->micro_batch_count) != own->micro_batch_count) {
      refuse("the schedule {} has {} micro-batches, but the batch is split into {}", quote(own->name),
             own->micro_batch_count, count.value_or(choices.batch_size));
    }
    count = own->micro_batch_count;
  }
  const std::string& obstacle = objective.step_loss()->obstacle(count.has_value());
  if (batch.fixed_rows) {
    const std::int64_t forced = choices.batch_size / *batch.fixed_rows;
    if (choices.batch_size % *batch.fixed_rows != 0 || count.value_or(forced) != forced) {
      refuse(
          "the model takes exactly {} at a time, so the batch size must be that times the number of "
          "micro-batches",
          counted(*batch.fixed_rows, "row"));
    }
    count = forced;
  }
  if (count > 1 && !obstacle.empty()) {
    if (!batch.fixed_rows) throw UnprovedSplit{obstacle};
    refuse("the model takes exactly {} at a time, and a batch of {} cannot be split, because {}",
           counted(*batch.fixed_rows, "row"), choices.batch_size, obstacle);
  }
  return count;
}

/// Ascending, with about half the rows in each micro-batch from one to the next.
std::vector<std::int64_t> candidate_counts(const TrainingChoices& choices) {
  const std::int64_t stages = std::ssize(choices.devices) * std::max(choices.chunks, 2);
  const std::int64_t count_max = std::min<std::int64_t>(micro_batches_max, forwards_max / stages);
  std::set<std::int64_t> counts{1};
  for (std::int64_t rows = 1; rows < choices.batch_size; rows *= 2) {
    if (const std::int64_t count = divide_up(choices.batch_size, rows); count <= count_max)
      counts.insert(count);
  }
  return {counts.begin(), counts.end()};
}

Schedule with_backwards_split(Schedule schedule) {
  for (std::vector<Action>& actions : schedule.actions) {
    for (const auto [stage, pass, micro_batch] : std::exchange(actions, {})) {
      actions.push_back({stage, pass == Pass::backward ? Pass::input_gradient : pass, micro_batch});
      if (pass == Pass::backward) actions.push_back({stage, Pass::weight_gradient, micro_batch});
    }
  }
  return schedule;
}

/// Of a step under the fitter's latest proposal, without the update. Infinite if it has none.
double estimate_seconds(const Fitter& fitter) {
  const std::optional<Costs> costs = fitter.estimate();
  return costs ? simulate(fitter.draft().schedule, *costs).span : std::numeric_limits<double>::infinity();
}

/// Chooses the number of micro-batches, the schedule, the cuts and the recomputation together. It estimates
/// many combinations, and lays out the most promising.
class TrainingPlanner {
 public:
  TrainingPlanner(const Objective& objective, const Examples& examples, const Examples* evaluation,
                  const TrainingChoices& choices)
      : objective_(objective), examples_(examples), evaluation_(evaluation), choices_(choices) {}

  /// With no `settled` number of micro-batches, it chooses among those that are proved to change nothing.
  TrainingPlan plan(std::optional<std::int64_t> settled) {
    if (!settled) obstacle_ = objective_.step_loss()->obstacle();
    std::vector<std::int64_t> counts =
        settled || !obstacle_.empty() ? std::vector{settled.value_or(1)} : candidate_counts(choices_);
    auto next = screen_around_usual(counts);
    for (compare(); !fits() && next != counts.end(); compare()) screen(*next++);
    if (!fits()) try_leanest();
    if (!fits()) try_short_stages();
    if (!best_->fit.fits() || best_->option->split.layout.count() > 1)
      best_->fit = best_->option->fitter.polish(std::move(best_->fit));
    if (fits() && searches_schedule()) search_for_schedule();
    if (!fits() && best_->fit.load() <= StepLayout::load_within_reach) refuse_training(best_->fit);
    TrainingPlan result = best_->option->split.layout.lay_out(best_->fit.plan);
    if (!result.fit.fits()) refuse_training(result.fit);
    if (stays_whole() && choices_.devices.size() > 1) note_unsplit(obstacle_);
    return result;
  }

 private:
  struct Split {
    StepLayout layout;
    std::optional<CutSearch> search;
  };

  struct Option {
    const Split& split;
    Fitter fitter;
    double penalty = 1;
    double estimate = std::numeric_limits<double>::infinity();  ///< Seconds, without the update.
    bool is_laid_out = false;
  };

  struct Trial {
    const Option* option = nullptr;
    Fit fit;
  };

  bool fits() const { return best_ && best_->fit.fits(); }

  bool stays_whole() const {
    const auto is_whole = [](const Split& split) { return split.layout.count() == 1; };
    return !obstacle_.empty() && choices_.batch_size > 1 && std::ranges::all_of(splits_, is_whole);
  }

  /// Empty if it is the planner's choice.
  std::string kind() const {
    const auto* name = std::get_if<std::string>(&choices_.schedule);
    return name != nullptr ? lower_case(*name) : "a file's";
  }

  /// Goes both ways from four micro-batches for each device, or the nearest count that is proved, while that
  /// gains time. Gives the next larger count.
  std::vector<std::int64_t>::iterator screen_around_usual(std::vector<std::int64_t>& counts) {
    const auto devices = std::ssize(choices_.devices);
    auto usual = counts.end();
    double at_usual = 0;
    while (splits_.empty()) {
      if (usual != counts.end()) counts.erase(usual);
      usual = std::min(std::ranges::lower_bound(counts, devices > 1 ? 4 * devices : 1), counts.end() - 1);
      at_usual = screen(*usual, counts.size() == 1);
    }
    double least = at_usual;
    const auto gains = [&](std::int64_t count) {
      const double seconds = screen(count);
      const double before = std::exchange(least, std::min(least, seconds));
      return seconds * gain_min < before || std::isinf(before);
    };
    auto above = usual + 1;
    for (bool gained = true; gained && above != counts.end(); ++above) gained = gains(*above);
    if (least < at_usual || std::isinf(at_usual)) return above;
    for (auto below = usual; below != counts.begin() && gains(*std::prev(below));) --below;
    return above;
  }

  /// Adds the options with this many micro-batches, and gives their least estimate.
  double screen(std::int64_t count, bool is_required = false) {
    double least = std::numeric_limits<double>::infinity();
    try {
      splits_.push_back({StepLayout{objective_, examples_, evaluation_, choices_, count}});
    } catch (const UnprovedSplit& unproved) {
      if (is_required || count == 1) throw;
      obstacle_ = unproved.cause();
      return least;
    }
    Split& split = splits_.back();
    for (auto& [schedule, penalty] : schedules_for(split.layout.count())) {
      if (!split.search) split.search.emplace(split.layout.flow(), search_options(split, schedule));
      const std::size_t size = split.layout.size(schedule);
      const auto measure = [&split](const Plan& plan) { return split.layout.measure(plan); };
      Option& option = options_.emplace_back(
          Option{split,
                 {*split.search, choices_.hints.draft(choices_.devices, std::move(schedule)),
                  choices_.recomputation, measure, size},
                 penalty});
      option.estimate = estimate_seconds(option.fitter);
      least = std::min(least, option.estimate * penalty);
    }
    return least;
  }

  CutSearch::Options search_options(const Split& split, const Schedule& schedule) {
    const graph::Model& model = objective_.model();
    if (!cuts_) cuts_ = find_cuts(model, split.layout.flow(), choices_.cuts, schedule.stage_count());
    return {
        .node_count = static_cast<graph::Origin>(model.nodes.size()),
        .required = *cuts_,
        .moment_count = static_cast<double>(choices_.optimizer.moment_count()) / choices_.optimizer.sharers,
        .device = choices_.devices.front(),
        .nodes = model.nodes};
  }

  std::vector<std::pair<Schedule, double>> schedules_for(int count) const {
    const auto ranks = static_cast<int>(choices_.devices.size());
    if (const auto* own = std::get_if<Schedule>(&choices_.schedule)) return {{*own, 1}};
    if (!kind().empty() && kind() != searched_kind)
      return {{generate_schedule(kind(), {ranks, count, choices_.chunks}), 1}};

    // Whoever gives cuts means a stage on each device.
    const bool has_cuts = !choices_.cuts.empty() || !objective_.model().cuts.empty();
    const bool is_long = std::int64_t{2} * ranks * count > chunked_forwards_max;
    const int chunks =
        choices_.chunks == 0 && (has_cuts || is_long || ranks == 1 || !kind().empty()) ? 1 : choices_.chunks;
    std::vector<std::pair<Schedule, double>> schedules;
    for (const ScheduleCandidate& candidate : candidates) {
      if (chunks != 0 && candidate.chunks != chunks && (candidate.chunks != 0 || chunks == 1)) continue;
      if (ranks > candidate.ranks_max) continue;
      schedules.emplace_back(
          generate_schedule(candidate.kind, {ranks, count, std::max(chunks, candidate.chunks)}),
          candidate.penalty);
      if (ranks == 1) break;  // Nothing can overlap.
    }
    return schedules;
  }

  /// Lays out options in the order of their estimates, until the rest cannot win.
  void compare() {
    std::vector<Option*> open;
    for (Option& option : options_) {
      if (!std::exchange(option.is_laid_out, true) && std::isfinite(option.estimate)) open.push_back(&option);
    }
    std::ranges::stable_sort(open, {},
                             [](const Option* option) { return option->estimate * option->penalty; });
    double missed_seconds = std::numeric_limits<double>::infinity();
    for (Option* option : open) {
      const bool is_hopeless =
          fits() && (option->estimate + missed_seconds) * option->penalty >= score(*best_);
      const bool is_plain = option->penalty == 1;
      if (is_hopeless || (work_ > comparing_work_max && (fits() || !is_plain))) continue;
      Fit fit = *option->fitter.propose();
      work_ += option->fitter.work();
      // By the cuts that fit in the end: what it cost to get there says nothing of the other options.
      if (fit.fits())
        missed_seconds =
            std::min({missed_seconds, fit.seconds - estimate_seconds(option->fitter), fit.seconds / 10});
      consider({option, std::move(fit)});
    }
  }

  static double score(const Trial& trial) { return trial.fit.seconds * trial.option->penalty; }

  void consider(Trial trial) {
    const bool both_fit = fits() && trial.fit.fits();
    if (!best_ || (both_fit ? score(trial) < score(*best_) : trial.fit.is_better_than(best_->fit)))
      best_ = std::move(trial);
  }

  /// The smallest micro-batches, under the first schedule of each number of stages.
  void try_leanest() {
    const int count = std::ranges::max_element(splits_, {}, [](const Split& split) {
                        return split.layout.count();
                      })->layout.count();
    std::set<int> stage_counts;
    for (const Option& option : options_) {
      if (option.split.layout.count() == count &&
          stage_counts.insert(option.fitter.draft().stage_count()).second)
        consider({&option, option.fitter.polish(option.fitter.tightest())});
    }
  }

  /// A stage that recomputes all holds its activations only while its backward pass runs, so many short
  /// stages on each device need little more than one layer's. It is what other trainers call gradient
  /// checkpointing.
  void try_short_stages() {
    const auto ranks = static_cast<int>(choices_.devices.size());
    if (!kind().empty() || choices_.chunks != 0 || !cuts_->empty() ||
        choices_.recomputation.value_or(Recomputation::all) != Recomputation::all ||
        !best_->fit.could_hold_its_state())
      return;
    const Split& split = best_->option->split;
    const auto measure = [&split](const Plan& plan) { return split.layout.measure(plan); };
    const auto stages_most = std::min<std::int64_t>(
        {std::ssize(split.search->places()) / 8, chunked_forwards_max / split.layout.count(), 256});
    double load = std::numeric_limits<double>::infinity();
    for (int chunks = 4; std::int64_t{chunks} * ranks <= stages_most && !fits(); chunks *= 2) {
      Schedule schedule = generate_schedule("interleaved", {ranks, split.layout.count(), chunks});
      const std::size_t size = split.layout.size(schedule);
      const Option& option = options_.emplace_back(
          Option{split,
                 {*split.search, choices_.hints.draft(choices_.devices, std::move(schedule)),
                  Recomputation::all, measure, size}});
      Fit fit = option.fitter.tightest();
      if (fit.load() >= load) return;
      load = fit.load();
      consider({&option, std::move(fit)});
    }
  }

  bool searches_schedule() const {
    const Schedule& schedule = best_->fit.plan.schedule;
    const bool is_worthwhile =
        schedule.rank_count() > 1 && schedule.micro_batch_count > 1 &&
        std::int64_t{schedule.stage_count()} * schedule.micro_batch_count <= searched_forwards_max;
    return kind() == searched_kind || (kind().empty() && is_worthwhile);
  }

  /// Spends each device's headroom on activations, or less of it if the layout needs more than they do.
  void search_for_schedule() {
    const StepLayout& layout = best_->option->split.layout;
    Fit& fit = best_->fit;
    if (!kind().empty()) fit.plan.schedule.name = searched_kind;
    Plan plan = fit.plan;
    plan.schedule = with_backwards_split(std::move(plan.schedule));
    const Costs costs = costs_of(*compile(layout.flow(), plan), plan);
    const std::vector<double> peaks = simulate(plan.schedule, costs).peak_activations;
    for (const double share : {1.0, 0.5, 0.0}) {
      std::vector<double> limits = peaks;
      for (std::size_t rank = 0; rank < limits.size(); ++rank)
        limits[rank] +=
            share * static_cast<double>((*plan.devices[rank].capacity - fit.memory[rank].total()).count());
      try {
        plan.schedule = search_schedule(plan.schedule.rank_of_stage, layout.count(), costs, limits);
      } catch (const Refusal&) {
        return;  // There is no room to put off even one weight gradient.
      }
      Fit searched = layout.measure(plan);
      if (!searched.fits()) continue;
      if (searched.seconds * (kind().empty() ? searched_penalty : 1) < fit.seconds) fit = std::move(searched);
      return;
    }
  }

  [[noreturn]] void refuse_training(const Fit& fit) const {
    if (stays_whole()) refuse_as_too_large(fit, "training", unsplit_suggestion(obstacle_));
    refuse_as_too_large(fit, "training",
                        splits_.size() == 1 && fit.plan.schedule.micro_batch_count < choices_.batch_size
                            ? "use more micro-batches, or freeze some weights"
                            : "use shorter rows, or freeze some weights");
  }

  const Objective& objective_;
  const Examples& examples_;
  const Examples* evaluation_;
  const TrainingChoices& choices_;
  std::optional<std::vector<graph::Origin>> cuts_;
  std::string obstacle_;  ///< Why some or all splits were not tried.
  std::list<Split> splits_;
  std::list<Option> options_;
  std::optional<Trial> best_;
  std::size_t work_ = 0;
};

/// `choices` has the saved plan's own schedule.
TrainingPlan follow_saved_plan(const Objective& objective, const StepLayout& layout,
                               const TrainingChoices& choices) {
  Plan draft = choices.hints.draft(choices.devices, std::get<Schedule>(choices.schedule));
  TrainingPlan plan =
      layout.lay_out(choices.hints.with_saved_stages(std::move(draft), objective.model(), layout.flow()));
  if (!plan.fit.fits()) refuse_as_too_large(plan.fit, "the saved plan", "or plan anew");
  return plan;
}

}  // namespace

void TrainingChoices::adopt(const Allotment& allotment) {
  devices = allotment.devices;
  hints.slowdowns = allotment.slowdowns;
  replicas = allotment.replicas;
  if (!allotment.frees_cuts) return;
  cuts.clear();
  hints.stages.clear();
  if (std::holds_alternative<Schedule>(schedule)) schedule = "";
}

TrainingPlan plan_training(const Objective& objective, const Examples& examples, const Examples* evaluation,
                           const TrainingChoices& choices) {
  if (choices.replicas > 1 && choices.hints.stages.empty())
    return plan_replicas(objective, examples, evaluation, choices);
  const std::optional<std::int64_t> settled = settled_count(objective, examples.batch, choices);
  if (!choices.hints.stages.empty())
    return follow_saved_plan(objective, {objective, examples, evaluation, choices, settled.value()}, choices);
  return TrainingPlanner{objective, examples, evaluation, choices}.plan(settled);
}

TrainingPlan lay_out_training(const Objective& objective, const Examples& examples,
                              const Examples* evaluation, const TrainingChoices& choices, const Plan& plan) {
  const auto lay_out_in = [&](std::int64_t count) {
    Plan shorter = plan;
    shorter.schedule = shortened(std::move(shorter.schedule), static_cast<int>(count));
    return StepLayout{objective, examples, evaluation, choices, count}.lay_out(shorter);
  };
  const std::int64_t planned = plan.schedule.micro_batch_count;
  if (const std::optional<std::int64_t> rows = examples.batch.fixed_rows) {
    if (choices.batch_size % *rows != 0 || choices.batch_size > planned * *rows) {
      refuse("the model takes exactly {} at a time, so a batch has a multiple of that up to {}, not {}",
             counted(*rows, "row"), planned * *rows, choices.batch_size);
    }
    return lay_out_in(choices.batch_size / *rows);
  }
  try {
    return lay_out_in(std::min(planned, choices.batch_size));
  } catch (const UnprovedSplit&) {
    if (evaluation != nullptr) throw;
    return lay_out_in(1);
  }
}

}  // namespace troupe::pipeline
