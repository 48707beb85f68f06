#include "pipeline/plan/replicated_training.h"

#include <numeric>

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/plan/step_layout.h"

namespace troupe::pipeline {
namespace {

/// Plans each replica as a pipeline for its own rows.
class ReplicaPlanner {
 public:
  ReplicaPlanner(const Objective& objective, const Examples& examples, const Examples* evaluation,
                 const TrainingChoices& choices)
      : objective_(objective), examples_(examples), evaluation_(evaluation), choices_(choices) {
    check_replicas(choices.devices.size(), choices.replicas);
    const std::int64_t unit = examples.batch.fixed_rows.value_or(1);
    if (choices.batch_size < unit * choices.replicas)
      refuse("a batch of {} is too small for {} replicas; give a larger --batch-size",
             counted(choices.batch_size, "row"), choices.replicas);
    if (const std::string& obstacle = objective.step_loss()->obstacle(true); !obstacle.empty())
      refuse("replicas share out the batch, and it cannot be split, because {}", obstacle);
    rows_ = split_rows(choices.batch_size, micro_batch_count());
  }

  std::int64_t count() const { return std::ssize(rows_); }

  /// For these capacities.
  Fit plan(const std::vector<Device>& devices) {
    std::vector<Fit> fits;
    for (auto rows = rows_.begin(); const int share : shares()) {
      const std::int64_t own_rows = std::reduce(rows, rows + share);
      rows += share;
      fits.push_back(plan_one(devices, static_cast<int>(fits.size()), own_rows, share));
    }
    return side_by_side(fits);
  }

 private:
  /// All that tells one replica's plan from another's.
  struct Question {
    std::vector<Device> devices;  ///< With no ordinals.
    std::vector<double> slowdowns;
    std::int64_t rows = 0;
    int micro_batches = 0;

    friend bool operator==(const Question&, const Question&) = default;
  };

  std::int64_t micro_batch_count() {
    const std::int64_t replicas = choices_.replicas;
    if (const auto* own = std::get_if<Schedule>(&choices_.schedule))
      return std::min(replicas * own->micro_batch_count, choices_.batch_size);
    if (const std::optional<std::int64_t> rows = examples_.batch.fixed_rows)
      return choices_.batch_size / *rows;
    if (choices_.micro_batches > 0)
      return std::clamp<std::int64_t>(choices_.micro_batches, replicas, choices_.batch_size);
    const int each =
        plan_one(choices_.devices, 0, choices_.batch_size / replicas, 0).plan.schedule.micro_batch_count;
    answers_.back().first.micro_batches = each;
    return replicas * each;
  }

  /// By the devices' nominal speeds, since the shares decide the last bits. A schedule's file says them
  /// itself.
  std::vector<int> shares() const {
    std::vector<double> speeds(choices_.replicas, 1);
    for (int replica = 0; replica < choices_.replicas && !std::holds_alternative<Schedule>(choices_.schedule);
         ++replica) {
      for (const Device& device : share_of(choices_.devices, replica, choices_.replicas))
        speeds[replica] += Speed::of(device).matrix_operations_per_second;
    }
    std::vector<int> shares(speeds.size(), 1);
    for (std::int64_t dealt = choices_.replicas; dealt < count(); ++dealt) {
      const auto time_with_more = [&](std::size_t replica) {
        return (shares[replica] + 1) / speeds[replica];
      };
      std::size_t best = 0;
      for (std::size_t replica = 1; replica < shares.size(); ++replica)
        best = std::ranges::min(best, replica, {}, time_with_more);
      ++shares[best];
    }
    return shares;
  }

  Fit plan_one(const std::vector<Device>& devices, int replica, std::int64_t rows, int micro_batches) {
    TrainingChoices own = choices_;
    own.devices = share_of(devices, replica, choices_.replicas);
    own.hints = choices_.hints.of_replica(replica, choices_.replicas);
    own.batch_size = rows;
    own.micro_batches = micro_batches;
    own.optimizer.sharers = std::exchange(own.replicas, 1);
    Question question{own.devices, own.hints.slowdowns, rows, micro_batches};
    for (Device& device : question.devices) device.ordinal = 0;
    auto known = std::ranges::find(answers_, question, &std::pair<Question, Fit>::first);
    if (known == answers_.end()) known = answers_.emplace(known, std::move(question), closest_for(own));
    Fit fit = known->second;
    fit.plan.devices = std::move(own.devices);
    return fit;
  }

  Fit closest_for(const TrainingChoices& own) const try {
    return plan_training(objective_, examples_, evaluation_, own).fit;
  } catch (const PlanDoesNotFit& refusal) {
    return refusal.closest();
  }

  const Objective& objective_;
  const Examples& examples_;
  const Examples* evaluation_;
  const TrainingChoices& choices_;
  std::vector<std::pair<Question, Fit>> answers_;
  std::vector<std::int64_t> rows_;  ///< Of each micro-batch.
};

}  // namespace

TrainingPlan plan_replicas(const Objective& objective, const Examples& examples, const Examples* evaluation,
                           const TrainingChoices& choices) {
  ReplicaPlanner planner{objective, examples, evaluation, choices};
  Fit fit = planner.plan(choices.devices);
  // What the messages between the replicas take shows only in the whole layout.
  constexpr int attempts_max = 4;
  std::vector<Device> reduced = choices.devices;
  std::optional<StepLayout> layout;
  for (int attempt = 0; attempt < attempts_max && fit.fits(); ++attempt) {
    if (!layout) layout.emplace(objective, examples, evaluation, choices, planner.count());
    fit.plan.devices = choices.devices;
    TrainingPlan whole = layout->lay_out(fit.plan);
    if (whole.fit.fits()) return whole;
    for (std::size_t rank = 0; rank < reduced.size(); ++rank) {
      const Bytes needed = whole.fit.memory[rank].total();
      const Bytes missed = needed - std::min(needed, fit.memory[rank].total());
      Bytes& capacity = *reduced[rank].capacity;
      if (needed > *choices.devices[rank].capacity) capacity -= std::min(missed, Bytes{capacity.count() / 2});
    }
    fit = planner.plan(reduced);
    if (!fit.fits() || attempt + 1 == attempts_max) fit = std::move(whole.fit);
  }
  refuse_as_too_large(fit, "training", "use fewer replicas, or freeze some weights");
}

Fit estimate_replicas(const Objective& objective, const Examples& examples, const TrainingChoices& choices) {
  Fit fit = ReplicaPlanner{objective, examples, nullptr, choices}.plan(choices.devices);
  // A device sends and receives the others' shards, of the gradients and then of the weights, both ways
  // at once.
  const double traffic = 2 * (1 - 1.0 / choices.replicas);
  double longest = 0;
  for (int stage = 0; stage < fit.plan.stage_count(); ++stage)
    longest = std::max(longest, fit.plan.speed_of(stage).transfer_seconds(
                                    fit.memory[fit.plan.rank_of(stage)][memory::Use::gradients]));
  fit.seconds += traffic * longest;
  return fit;
}

}  // namespace troupe::pipeline
