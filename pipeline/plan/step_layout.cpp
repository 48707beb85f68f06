#include "pipeline/plan/step_layout.h"

#include "base/errors.h"
#include "base/lists.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/compile/layout/step_estimate.h"

namespace troupe::pipeline {
namespace {

/// The rows of each round's micro-batches, which are no larger and no more than a step's.
std::vector<std::vector<std::int64_t>> evaluation_rows(std::int64_t total,
                                                       const std::vector<std::int64_t>& step) {
  std::vector<std::vector<std::int64_t>> rounds;
  for (std::int64_t left = total; left > 0; left -= rounds.back().back()) {
    if (rounds.empty() || rounds.back().size() == step.size()) rounds.emplace_back();
    rounds.back().push_back(std::min(left, step.front()));
  }
  return rounds;
}

}  // namespace

StepLayout::StepLayout(const Objective& objective, const Examples& examples, const Examples* evaluation,
                       const TrainingChoices& choices, std::int64_t count)
    : choices_(choices), rows_(split_rows(choices.batch_size, count)), step_loss_(objective.step_loss()) {
  for (const std::int64_t rows : std::set(rows_.begin(), rows_.end())) {
    flows_[rows] = objective.training_flow(examples, rows);
    choices.hints.inform(flows_[rows], rows, choices.batch_size, choices.devices.front());
    flows_[rows].note_workspaces(choices.devices.front());
  }
  if (evaluation == nullptr) return;
  if (evaluation->batch.rows % evaluation->batch.fixed_rows.value_or(1) != 0) {
    refuse("the model takes exactly {} rows at a time, but the evaluation set has {}",
           *evaluation->batch.fixed_rows, evaluation->batch.rows);
  }
  evaluation_rows_ = evaluation_rows(evaluation->batch.rows, rows_);
  const auto evaluate_by = [&](std::shared_ptr<const BatchLoss> loss) {
    for (const std::int64_t rows : std::set{evaluation_rows_.front().front(), evaluation_rows_.back().back()})
      evaluation_flows_[rows] = objective.evaluation_flow(*loss, *evaluation, rows);
    evaluation_loss_ = std::move(loss);
  };
  try {
    evaluate_by(objective.evaluation_loss(*evaluation));
  } catch (const UnprovedSplit&) {
    // What cannot take the whole set as one batch is scored a batch at a time, which micro-batches are not.
    if (rows_.size() > 1) throw;
    evaluate_by(objective.average_loss(*evaluation));
  }
}

std::size_t StepLayout::size(const Schedule& schedule) const {
  std::size_t size = 0;
  for (const FlowsByRows* flows : {&flows_, &evaluation_flows_}) {
    for (const auto& [rows, flow] : *flows) size += flow.operations.size();
  }
  for (const std::vector<Action>& actions : schedule.actions) size += actions.size();
  return size;
}

TrainingPlan StepLayout::lay_out(const Plan& plan) const {
  if (plan.replica_count() > 1) {
    TrainingPlan overlapped = lay_out(plan, Granularity::fine, Exchange::in_buckets);
    if (overlapped.fit.fits()) return overlapped;
  }
  TrainingPlan fine = lay_out(plan, Granularity::fine);
  if (fine.fit.fits()) return fine;
  // Placing is greedy, so fewer blocks now and then do better.
  TrainingPlan coarse = lay_out(plan, Granularity::coarse);
  return coarse.fit.is_better_than(fine.fit) ? std::move(coarse) : std::move(fine);
}

Fit StepLayout::measure(const Plan& plan) const {
  Fit coarse = lay_out(plan, Granularity::coarse).fit;
  if (coarse.fits() || coarse.load() > load_within_reach) return coarse;
  Fit fine = lay_out(plan, Granularity::fine).fit;
  return coarse.is_better_than(fine) ? std::move(coarse) : std::move(fine);
}

TrainingPlan StepLayout::lay_out(Plan plan, Granularity granularity, Exchange exchange) const {
  TrainingPlan result{.step_loss = step_loss_, .evaluation_loss = evaluation_loss_};
  const memory::Search search =
      granularity == Granularity::fine ? memory::Search::thorough : memory::Search::quick;
  const std::vector<Replica> replicas = replicas_of(plan);
  std::map<std::pair<const Dataflow*, int>, SharedProgram> compiled;
  const auto program_of = [&](const Dataflow& flow, const Replica& replica) {
    SharedProgram& program = compiled[{&flow, replica.number}];
    if (!program)
      result.programs.push_back(program = replica.in_whole(compile(flow, replica.plan, granularity)));
    return program;
  };
  const auto forwards_of = [&](const std::vector<std::int64_t>& rows) {
    std::vector<SharedProgram> programs;
    for (auto replica = replicas.begin(); const std::int64_t count : rows) {
      if (std::ssize(programs) == replica->first_micro_batch + replica->plan.schedule.micro_batch_count)
        ++replica;
      programs.push_back(program_of(evaluation_flows_.at(count), *replica));
    }
    return programs;
  };
  const auto make_round = [&](const std::vector<SharedProgram>& by_micro_batch,
                              const std::vector<std::int64_t>& rows, const Schedule& schedule,
                              const SharedProgram& update) {
    const auto global_order = std::make_shared<const GlobalOrder>(
        make_global_order(plan, schedule, by_micro_batch, update, search));
    result.arenas.resize(plan.devices.size());
    std::ranges::transform(result.arenas, global_order->arenas, result.arenas.begin(),
                           [](const auto& one, const auto& other) {
                             return std::ranges::max(one, other, {}, &memory::Footprint::total);
                           });
    return Round{rows, global_order};
  };

  const auto gather_state = [&](std::set<StateTensor>& state) {
    for (const SharedProgram& program : result.programs)
      state.insert(program->state.begin(), program->state.end());
  };

  const auto last_program_of = [&](const Dataflow& flow, const Replica& replica) {
    const SharedProgram divided =
        exchange == Exchange::in_buckets ? compile_in_buckets(flow, replica.plan, granularity) : nullptr;
    return divided ? result.programs.emplace_back(replica.in_whole(divided)) : program_of(flow, replica);
  };
  std::vector<SharedProgram> passes;
  std::vector<SharedProgram> last_passes;
  for (const Replica& replica : replicas) {
    const int count = replica.plan.schedule.micro_batch_count;
    for (int left = count; left > 0; --left) {
      const Dataflow& own = flows_.at(rows_[passes.size()]);
      passes.push_back(left > 1 ? program_of(own, replica) : last_program_of(own, replica));
    }
    // A replica that a short batch leaves idle still takes part in the update.
    last_passes.push_back(count > 0 ? passes.back() : program_of(flow(), replica));
  }
  result.programs.push_back(compile_update(last_passes, choices_.optimizer, plan));
  result.step = make_round(passes, rows_, plan.schedule, result.programs.back());
  gather_state(result.step_state);
  for (const std::vector<std::int64_t>& rows : evaluation_rows_) {
    if (!result.evaluation.empty() && result.evaluation.back().rows == rows) {
      result.evaluation.push_back(result.evaluation.back());
      continue;
    }
    const std::vector<SharedProgram> forwards = forwards_of(rows);
    result.evaluation.push_back(make_round(forwards, rows, inference_schedule(plan, forwards), nullptr));
  }
  gather_state(result.state);
  result.fit.memory = footprints_of(result.state, result.arenas, plan);
  StepEstimate timing = step_estimate(*result.step.global_order, plan);
  result.fit.seconds = timing.seconds;
  result.fit.busy_seconds = std::move(timing.busy_seconds);
  result.fit.plan = std::move(plan);
  return result;
}

}  // namespace troupe::pipeline
