#include "pipeline/generate/generation_job.h"

#include <cmath>
#include <future>

#include "base/copy_bytes.h"
#include "base/text.h"
#include "pipeline/job/stage_statistics.h"
#include "pipeline/runtime/capacities.h"
#include "pipeline/serve/wavefront.h"

namespace troupe::pipeline {
namespace {

GenerationJob::Setup with_measured_devices(GenerationJob::Setup setup) {
  setup.options.devices = measure_devices(std::move(setup.options.devices), setup.model, setup.peers.get());
  setup.model->check_weights();
  return setup;
}

Token token_of(const kernels::SampledToken& sampled, int alternative_count) {
  Token token{static_cast<TokenId>(sampled.chosen.token), sampled.chosen.log_probability};
  for (const auto [id, log_probability] : std::span{sampled.alternatives}.first(alternative_count))
    token.alternatives.push_back({static_cast<TokenId>(id), log_probability});
  return token;
}

}  // namespace

class GenerationJob::BatchInvocation final : public Invocation {
 public:
  BatchInvocation(GenerationJob& job, int replica, TokenBatch batch, std::int64_t number)
      : job_(job),
        replica_(replica),
        batch_(std::make_shared<const TokenBatch>(std::move(batch))),
        chosen_({ElementType::float64, {batch_->shape.sampled, kernels::fields_in<kernels::SampledToken>}}) {
    trace_context->kind = batch_->prompt_tokens > 0 ? TraceContext::Kind::prompt : TraceContext::Kind::decode;
    trace_context->number = number;
    trace_context->tag = fmt::format("{}: {} of prompts, {} decoded", trace_context->title(),
                                     batch_->prompt_tokens, batch_->decodes);
  }

  Tensor input(std::int64_t /*micro_batch*/, const std::string& name) override {
    return batch_->inputs.at(name);
  }

  void output(std::int64_t /*micro_batch*/, const std::string& /*name*/,
              std::span<const std::byte> bytes) override {
    copy_bytes(bytes, chosen_.bytes());
  }

  void finish(std::exception_ptr error) override {
    job_.post([&job = job_, replica = replica_, batch = batch_, chosen = chosen_, error] {
      job.finish_batch(replica, *batch, chosen, error);
    });
  }

 private:
  GenerationJob& job_;
  int replica_;
  std::shared_ptr<const TokenBatch> batch_;
  Tensor chosen_;
};

GenerationJob::GenerationJob(Setup setup)
    : setup_(with_measured_devices(std::move(setup))),
      planner_(setup_.model, setup_.options, setup_.limits, setup_.need, setup_.hints),
      plan_(std::make_shared<const GenerationPlan>(planner_.plan(setup_.options.devices))) {
  publish();
}

GenerationJob::~GenerationJob() {
  post([this] { fail(std::make_exception_ptr(Cancelled{"the generator is shutting down"})); });
  finish();
  close();
}

void GenerationJob::load() {
  in_turn([this] {
    const auto engine =
        std::make_shared<Engine>(Engine::Setup{setup_.model, plan_->fit.plan, setup_.options.timeout,
                                               actors::threads(), observer_, setup_.peers},
                                 std::make_unique<Wavefront>());
    {
      const std::lock_guard lock{mutex_};
      engine_ = engine;
    }
    engine->install(installation());
    rebalancer_.drain(*engine);
  });
}

void GenerationJob::submit(std::vector<TokenId> prompt, GenerationOptions options,
                           Generator::TokenCallback on_token, Generator::EndCallback on_end) {
  const auto sequence =
      std::make_shared<Sequence>(std::move(prompt), std::move(options), context_, vocabulary());
  const auto caller = std::make_shared<Caller>();
  caller->on_token = std::move(on_token);
  caller->on_end = std::move(on_end);
  const std::lock_guard lock{mutex_};
  if (is_closing_) throw Cancelled{"the generator is shutting down"};
  if (unfinished_count_ >=
      setup_.limits.max_sequences * std::max(setup_.options.replicas, 1) + setup_.limits.max_waiting)
    throw QueueFull{fmt::format("the queue is full: {} sequences are running or waiting", unfinished_count_)};
  ++unfinished_count_;
  post([this, sequence, caller] { start(sequence, caller); });
}

void GenerationJob::finish() {
  std::unique_lock lock{mutex_};
  is_closing_ = true;
  finished_.wait(lock, [&] { return unfinished_count_ == 0; });
  lock.unlock();
  callbacks_.flush();
}

void GenerationJob::close() {
  in_turn([this] {
    if (!engine_) return;
    if (!failure_) rebalancer_.drain(*engine_);
    const std::shared_ptr<Engine> engine = engine_;  // It stops here, outside the lock.
    const std::lock_guard lock{mutex_};
    last_statistics_ = std::exchange(engine_, nullptr)->statistics();
  });
  events_.flush();  // For the micro-batches that ended with the engine.
}

void GenerationJob::set_devices(std::vector<Device> devices) {
  in_turn([&] {
    if (failure_) std::rethrow_exception(failure_);
    if (!engine_) refuse("the generator is closed");
    rebalancer_.set_devices(std::move(devices));
  });
}

std::exception_ptr GenerationJob::failure() {
  std::exception_ptr error;
  in_turn([&] { error = failure_; });
  return error;
}

std::shared_ptr<const GenerationPlan> GenerationJob::plan() const {
  const std::lock_guard lock{mutex_};
  return plan_;
}

Statistics GenerationJob::engine_statistics() const {
  const std::lock_guard lock{mutex_};
  return engine_ ? engine_->statistics() : last_statistics_;
}

GeneratorStatistics GenerationJob::statistics() const {
  std::vector<StageStatistics> stages = stage_statistics(engine_statistics(), *setup_.model);
  const std::lock_guard lock{mutex_};
  GeneratorStatistics statistics = published_;
  statistics.stages = std::move(stages);
  return statistics;
}

Report GenerationJob::report(std::optional<double> seconds) const {
  Report report = generation_report(*setup_.model, *plan(), setup_.limits);
  if (!seconds) return report;
  report.generation->counts = static_cast<const TokenCounts&>(statistics());
  // After a failure, the last plan may not have come into force.
  if (const Statistics measured = engine_statistics(); *measured.plan == report.fit.plan)
    report.measure(*seconds, measured.stages, measured.rebalances);
  return report;
}

void GenerationJob::post(std::function<void()> event) {
  events_.post([this, event = std::move(event)] {
    try {
      event();
      advance();
    } catch (...) {
      fail(std::current_exception());
    }
    publish();
  });
}

/// Waits for the job's thread to do it, and throws what it throws.
void GenerationJob::in_turn(const std::function<void()>& action) {
  const auto task = std::make_shared<std::packaged_task<void()>>(action);
  std::future<void> done = task->get_future();
  post([task] { (*task)(); });
  done.get();
}

Installation GenerationJob::installation() const {
  return {plan_->deployment->programs,
          plan_->deployment->rings.arenas(),
          initial_state(setup_.model),
          {setup_.peers ? planner_.compile_requests(*plan_) : std::vector<CompileRequest>{}}};
}

Rebalancer::Proposal GenerationJob::propose(const Allotment& allotment) {
  const auto next = std::make_shared<const GenerationPlan>(planner_.successor(*plan_, allotment));
  return {next->fit.plan, [this, next](const Trigger& trigger) {
            {
              const std::lock_guard lock{mutex_};
              plan_ = next;
            }
            trigger.restarts() ? batchers_.restart(*next) : batchers_.follow(*next);
            publish();
            engine_->replace({.plan = next->fit.plan,
                              .installation = installation(),
                              .trigger = trigger,
                              .used_pages = batchers_.touched_pages()});
          }};
}

void GenerationJob::start(const SharedSequence& sequence, std::shared_ptr<Caller> caller) {
  Caller& own = *(callers_[sequence] = std::move(caller));
  batchers_.add(sequence);
  if (failure_) return end(sequence, failure_);
  const auto cancel = [this, weak = std::weak_ptr{sequence}] {
    post(
        [this, weak] { end(weak.lock(), std::make_exception_ptr(Cancelled{"the sequence was cancelled"})); });
  };
  own.on_cancellation.emplace(sequence->options.cancellation, cancel);
}

void GenerationJob::advance() {
  if (failure_ || !engine_) return;
  if (loss_ && !batchers_.is_idle()) return;
  if (const std::exception_ptr loss = std::exchange(loss_, nullptr);
      loss && !rebalancer_.recover(engine_->statistics()))
    return fail(loss);
  while (const auto next = batchers_.next()) {
    const auto& [replica, selection] = *next;
    TokenBatch batch{selection.chunks, selection.shape, planner_.decoder().context(), vocabulary()};
    const auto submission = std::make_shared<RequestSubmission>(
        std::make_shared<BatchInvocation>(*this, replica, std::move(batch), batch_count_++),
        plan_->executables.at(selection.shape), plan_->deployment);
    submission->replica = replica;
    engine_->submit(submission);
  }
  if (!batchers_.is_idle() && plan_->fit.plan.stage_count() > 1) rebalancer_.review(engine_->statistics());
}

/// A micro-batch that fails leaves pages unwritten that later ones read, so it ends them all.
void GenerationJob::finish_batch(int replica, const TokenBatch& batch, const Tensor& chosen,
                                 const std::exception_ptr& error) {
  batchers_.finished(replica);
  if (loss_) return;
  if (is_device_lost(error)) {
    loss_ = error;
  } else {
    error ? fail(error) : take_tokens(batch, chosen);
  }
}

void GenerationJob::take_tokens(const TokenBatch& batch, const Tensor& chosen) {
  const auto* rows = reinterpret_cast<const kernels::SampledToken*>(chosen.bytes().data());
  for (const auto& [sequence, row] : batch.sampled) {
    if (callers_.contains(sequence)) take_token(sequence, rows[row]);
  }
}

void GenerationJob::take_token(const SharedSequence& sequence, const kernels::SampledToken& sampled) {
  if (!std::isfinite(sampled.chosen.log_probability)) {
    return end(sequence, std::make_exception_ptr(Error{
                             fmt::format("the logits after {} are not finite; --check-finite finds the node",
                                         counted(sequence->tokens.size(), "token"))}));
  }
  const std::shared_ptr<Caller> caller = callers_.at(sequence);
  if (sequence->length() == sequence->prompt_length)
    caller->first_token_seconds =
        std::chrono::duration<double>{std::chrono::steady_clock::now() - caller->submitted}.count();
  Token token = token_of(sampled, sequence->options.alternatives);
  sequence->tokens.push_back(token.id);
  sequence->awaits_token = false;
  ++generated_count_;
  if (caller->on_token) {
    callbacks_.post([this, caller, sequence, token = std::move(token)] {
      try {
        if (!caller->thrown) caller->on_token(token);
      } catch (...) {
        post([this, sequence, error = caller->thrown = std::current_exception()] { end(sequence, error); });
      }
    });
  }
  if (const std::optional<Generation::Ending> ending = sequence->ending()) end(sequence, nullptr, *ending);
}

/// It may have ended already.
void GenerationJob::end(const SharedSequence& sequence, std::exception_ptr error, Generation::Ending ending) {
  const auto entry = callers_.extract(sequence);
  if (!entry) return;
  const std::shared_ptr<Caller>& caller = entry.mapped();
  caller->on_cancellation.reset();
  batchers_.remove(sequence);
  publish();
  Generation generation{{sequence->tokens.begin() + sequence->prompt_length, sequence->tokens.end()},
                        ending,
                        sequence->cached_prompt_tokens.value_or(0),
                        caller->first_token_seconds};
  callbacks_.post([this, caller, error = std::move(error), generation = std::move(generation)]() mutable {
    {
      const std::lock_guard lock{mutex_};
      --unfinished_count_;
      finished_.notify_all();
    }
    caller->on_end(caller->thrown ? caller->thrown : error, std::move(generation));
  });
}

void GenerationJob::fail(const std::exception_ptr& error) {
  if (!failure_) failure_ = error;
  while (!callers_.empty()) end(SharedSequence{callers_.begin()->first}, failure_);
}

void GenerationJob::publish() {
  const std::lock_guard lock{mutex_};
  published_ = batchers_.statistics();
  published_.generated_tokens = generated_count_;
}

Report generation_report(const graph::Model& model, const GenerationPlan& plan,
                         const GeneratorOptions& limits) {
  Report report{model, plan.fit, plan.deployment->state, 0};
  const std::int64_t decodes = plan.shapes.largest().sampled;
  const int replicas = plan.fit.plan.replica_count();
  for (int replica = 0; replica < replicas; ++replica) {
    report.programs.insert(report.programs.end(), plan.busy_stage_count(replica),
                           plan.executables.at({decodes, decodes})->program_of(0, replica));
  }
  report.micro_batches = std::ssize(report.programs);
  report.generation = {plan.context, replicas * plan.page_count * kernels::page_tokens,
                       replicas * limits.max_sequences};
  return report;
}

FollowerSetup generation_follower(const std::shared_ptr<const graph::Model>& model,
                                  const PipelineOptions& options, const PlannerHints& hints) {
  const auto planner = std::make_shared<std::optional<GenerationPlanner>>();
  return {model, options.observation, [=](const CompileRequest& request, const Plan& plan) {
            if (!request.generation)
              refuse("rank 0 does not generate, so this rank must not follow a Generator");
            const auto [shape, context, page_count] = *request.generation;
            if (!*planner)
              planner->emplace(model, options, GeneratorOptions{.max_context = context}, ContextNeed::exact,
                               hints);
            return (*planner)->compile(shape, page_count, plan).programs;
          }};
}

}  // namespace troupe::pipeline
