#include "pipeline/train/step_runner.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <ranges>

#include "graph/inspect.h"

namespace troupe::pipeline {
namespace {

/// Feeds a round's micro-batches, and adds up their losses.
class RoundInvocation final : public Invocation {
 public:
  struct Feed {
    Examples examples;
    std::int64_t first_row = 0;
    std::vector<std::int64_t> rows;
    LossScales loss_scales;
    std::uint64_t seed = 0;
    std::int64_t step = 0;
    Tensor update_settings;
    double loss_scale = 1;
  };

  explicit RoundInvocation(Feed feed)
      : feed_(std::move(feed)),
        starts_(feed_.rows.size()),
        losses_(feed_.rows.size()),
        accuracies_(feed_.rows.size()) {
    std::exclusive_scan(feed_.rows.begin(), feed_.rows.end(), starts_.begin(), feed_.first_row);
  }

  PendingStep pending() { return {promise_.get_future(), first_idle_.get_future(), spare_thread_}; }

  memory::SpareThread* spare_thread() override { return spare_thread_.get(); }

  void passes_ended() override {
    if (!has_idled_.exchange(true)) first_idle_.set_value();
  }

  Tensor input(std::int64_t micro_batch, const std::string& name) override {
    if (name.starts_with(graph::loss_scale_input))
      return feed_.loss_scales.at(feed_.rows[micro_batch]).at(name);
    if (name == graph::random_key_input) return random_key(feed_.seed, feed_.step, starts_[micro_batch]);
    if (name == update_settings_input) return feed_.update_settings;
    if (name == inverse_loss_scale_input) return Tensor::of<double>({}, {1 / feed_.loss_scale});
    const io::StoredTensor& tensor = feed_.examples.tensors.at(name);
    return feed_.examples.batch.has(name)
               ? io::view_rows(tensor, starts_[micro_batch], feed_.rows[micro_batch])
               : io::load(tensor);
  }

  std::byte* lasting_input(std::int64_t micro_batch, const std::string& name) const override {
    if (!feed_.examples.batch.has(name)) return nullptr;
    const Tensor* whole = io::find_kept(feed_.examples.tensors.at(name));
    return whole != nullptr ? whole->rows(starts_[micro_batch], feed_.rows[micro_batch]).bytes().data()
                            : nullptr;
  }

  void output(std::int64_t micro_batch, const std::string& name, std::span<const std::byte> bytes) override {
    const auto read = [&](auto number) {
      return std::memcpy(&number, bytes.data(), sizeof number), static_cast<double>(number);
    };
    const double number = bytes.size() == sizeof(float) ? read(0.0F) : read(0.0);
    if (name == gradient_factor_output) {
      has_overflowed_ = number < 0;
    } else {
      (name == graph::accuracy_output ? accuracies_ : losses_)[micro_batch] = number;
    }
  }

  void finish(std::exception_ptr error) override {
    passes_ended();
    spare_thread_->dismiss();
    if (error) {
      promise_.set_exception(error);
    } else {
      promise_.set_value({std::accumulate(losses_.begin(), losses_.end(), 0.0) / feed_.loss_scale,
                          std::chrono::steady_clock::now(),
                          std::accumulate(accuracies_.begin(), accuracies_.end(), 0.0), has_overflowed_});
    }
  }

 private:
  Feed feed_;
  std::vector<std::int64_t> starts_;
  std::vector<double> losses_;
  std::vector<double> accuracies_;
  bool has_overflowed_ = false;
  std::promise<StepResult> promise_;
  std::atomic<bool> has_idled_ = false;
  std::promise<void> first_idle_;
  std::shared_ptr<memory::SpareThread> spare_thread_ = std::make_shared<memory::SpareThread>();
};

PendingStep perform(Engine& engine, const Round& round, const TraceContext& trace_context,
                    const std::shared_ptr<RoundInvocation>& invocation) {
  *invocation->trace_context = trace_context;
  PendingStep pending = invocation->pending();
  engine.submit(std::make_shared<StepSubmission>(invocation, round.global_order));
  return pending;
}

CompileRequest request_for(const TrainingProblem& problem, const TrainingPlan& plan) {
  CompileRequest request{.inputs = signature_of(problem.examples),
                         .count = problem.choices.batch_size,
                         .precision = problem.objective.precision(),
                         .programs = plan.programs};
  if (problem.evaluation) request.evaluation = signature_of(*problem.evaluation);
  return request;
}

void widen(std::vector<memory::Footprint>& arenas, const std::vector<memory::Footprint>& others) {
  for (auto other = others.begin(); memory::Footprint & arena : arenas)
    arena = std::ranges::max(arena, *other++, {}, &memory::Footprint::total);
}

Engine::Setup with_plan(Engine::Setup setup, Plan plan) {
  setup.plan = std::move(plan);
  return setup;
}

}  // namespace

StepRunner::StepRunner(Setup setup)
    : setup_(std::move(setup)),
      engine_(with_plan(setup_.engine, plan().fit.plan), std::make_unique<StepAdmission>()) {
  engine_.install(installation(setup_.initial_state, setup_.resumes));
  rebalancer_.drain(engine_);
}

bool StepRunner::recover(StateSource state, std::int64_t next_step) {
  setup_.initial_state = std::move(state);
  setup_.next_step = next_step;
  return rebalancer_.recover(statistics());
}

Installation StepRunner::installation(StateSource source, bool resumes) const {
  Installation result{plan().programs, plan().arenas, std::move(source)};
  std::vector<CompileRequest>& requests = result.for_peers.compile_requests;
  if (setup_.engine.peers) requests.push_back(request_for(setup_.problem, plan()));
  if (resumes) result.for_peers.restored = setup_.problem.objective.changed();
  for (const auto& entry : other_shapes_.entries()) {
    const auto& [request, other] = *entry.compiled;
    result.programs.insert(result.programs.end(), other.programs.begin(), other.programs.end());
    widen(result.arenas, other.arenas);
    if (setup_.engine.peers) requests.push_back(request);
  }
  return result;
}

void StepRunner::install() { engine_.install(installation(initial_state(setup_.engine.model), false)); }

bool StepRunner::takes(const Examples& batch) {
  rebalancer_.review(statistics());  // Now, since a new plan forgets the other shapes.
  return planned_signature_.matches(batch.tensors) || other_shapes_.find(batch.tensors);
}

void StepRunner::prepare(const TrainingProblem& problem) {
  TrainingPlan next = problem.lay_out(plan().fit.plan);
  // Otherwise a copy of a weight could go stale, or a moment of the optimizer's.
  if (next.step_state != plan().step_state)
    refuse("with a batch of these shapes the model uses its weights in other ways than with the first batch");
  const Fit beside{plan().fit.plan, footprints_of(plan().state, next.arenas, plan().fit.plan)};
  if (beside.fits()) {
    const Bytes size = host_bytes_of(next.programs);
    CompileRequest request = request_for(problem, next);
    other_shapes_.insert({problem.signature(),
                          std::make_shared<const OtherShape>(OtherShape{std::move(request), std::move(next)}),
                          size});
    return install();
  }
  // A plan for fewer micro-batches would split the batches to come in another way.
  if (next.step.rows.size() < plan().step.rows.size())
    refuse_as_too_large(beside, "a batch of these shapes", "or start with such a batch");
  TrainingProblem larger = problem;
  larger.evaluation = setup_.problem.evaluation;
  larger.choices = setup_.problem.choices;
  larger.choices.batch_size = problem.choices.batch_size;
  rebalancer_.adopt(proposal_for(std::move(larger)), {Rebalance::Reason::shape});
}

PendingStep StepRunner::step(Examples batch, std::int64_t number, const StepSettings& settings) {
  setup_.next_step = number + 1;
  const auto other = other_shapes_.find(batch.tensors);
  const TrainingPlan& compiled = other ? other->plan : plan();
  const Round& round = compiled.step;
  LossScales scales = compiled.step_loss->scales(batch, round.rows);
  for (auto& [rows, inputs] : scales) {
    for (auto& [name, scale] : inputs) scale.values<double>()[0] *= settings.loss_scale;
  }
  Tensor update =
      update_settings({static_cast<double>(number + 1 - settings.skipped_steps)}, settings.groups);
  const auto invocation = std::make_shared<RoundInvocation>(
      RoundInvocation::Feed{std::move(batch), 0, round.rows, std::move(scales), setup_.seed, number,
                            std::move(update), settings.loss_scale});
  return perform(engine_, round, {TraceContext::Kind::step, number}, invocation);
}

Rebalancer::Proposal StepRunner::propose(const Allotment& allotment) {
  TrainingProblem problem = setup_.problem;
  problem.choices.adopt(allotment);
  return proposal_for(std::move(problem));
}

Rebalancer::Proposal StepRunner::proposal_for(TrainingProblem problem) {
  require_movable(*setup_.engine.model);
  problem.choices.micro_batches = static_cast<int>(plan().step.rows.size());
  const auto next = std::make_shared<TrainingPlan>(problem.plan());
  return {
      next->fit.plan, [this, next, problem = std::move(problem)](const Trigger& trigger) {
        setup_.plan = std::move(*next);
        setup_.problem = problem;
        planned_signature_ = problem.signature();
        by_evaluation_ = {};
        other_shapes_ = {};
        StateSource source = trigger.restarts() ? setup_.initial_state : initial_state(setup_.engine.model);
        engine_.replace({plan().fit.plan, installation(std::move(source), false), trigger, setup_.next_step});
      }};
}

void StepRunner::prepare_evaluation(const Examples& examples) {
  if (setup_.problem.evaluation && signature_of(*setup_.problem.evaluation).matches(examples.tensors)) return;
  TrainingProblem problem = setup_.problem;
  problem.evaluation = examples;
  std::shared_ptr<const TrainingPlan> next = by_evaluation_.find(examples.tensors);
  if (!next) {
    next = std::make_shared<const TrainingPlan>(problem.lay_out(plan().fit.plan));
    if (!next->fit.fits())
      return rebalancer_.adopt(proposal_for(std::move(problem)), {Rebalance::Reason::shape});
    by_evaluation_.insert({signature_of(examples), next, host_bytes_of(next->programs)});
  }
  setup_.plan = *next;
  setup_.problem = std::move(problem);
  install();
}

Evaluation StepRunner::evaluate(const Examples& examples) {
  prepare_evaluation(examples);
  std::vector<std::int64_t> all_rows;
  for (const Round& round : plan().evaluation)
    all_rows.insert(all_rows.end(), round.rows.begin(), round.rows.end());
  const LossScales scales = plan().evaluation_loss->scales(examples, all_rows);

  StepResult total;
  const auto add = [&](const StepResult& part) {
    total.loss += part.loss;
    total.accuracy += part.accuracy;
  };
  std::int64_t first_row = 0;
  std::optional<PendingStep> previous;
  for (const Round& round : plan().evaluation) {
    auto next = perform(engine_, round, {TraceContext::Kind::evaluation},
                        std::make_shared<RoundInvocation>(
                            RoundInvocation::Feed{examples, first_row, round.rows, scales, setup_.seed}));
    if (previous) add(previous->get());
    previous = std::move(next);
    first_row = std::reduce(round.rows.begin(), round.rows.end(), first_row);
  }
  add(previous.value().get());

  const graph::Loss& loss = setup_.problem.objective.loss();
  Evaluation evaluation{total.loss};
  if (loss.has_accuracy()) evaluation.accuracy = total.accuracy;
  if (loss.kind == graph::Loss::Kind::cross_entropy && loss.label_smoothing == 0 &&
      graph::without_unit_axes(examples.labels()->type.shape).size() == (examples.batch.rows > 1 ? 2 : 1))
    evaluation.perplexity = std::exp(total.loss);
  return evaluation;
}

void StepRunner::read_shards(const StateKey& key, const memory::ByteSink& sink) {
  std::map<std::int64_t, StateTensor> shards;
  for (const StateTensor& tensor : plan().state) {
    if (StateKey{tensor.key.kind, tensor.key.parameter, tensor.key.number} == key)
      shards[tensor.key.part] = tensor;
  }
  for (const auto& [first, shard] : shards) {
    engine_.download(
        shard, [&sink, start = first * byte_width(shard.type.element)](
                   std::size_t offset, std::span<const std::byte> part) { sink(start + offset, part); });
  }
}

void StepRunner::read(const StateKey& key, const memory::ByteSink& sink) {
  if (key.kind == StateKey::Kind::moment) return read_shards(key, sink);
  // Copies agree, but for a statistic that several nodes store, where the last store counts.
  const auto last_first = plan().state | std::views::reverse;
  const auto found = std::ranges::find(last_first, key, &StateTensor::key);
  ensure(found != last_first.end(), "the state that is asked for is on a device");
  engine_.download(*found, sink);
}

}  // namespace troupe::pipeline
