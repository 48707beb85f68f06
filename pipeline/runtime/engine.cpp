#include "pipeline/runtime/engine.h"

#include "base/log.h"
#include "pipeline/compile/flow/precision.h"
#include "pipeline/runtime/stuck_stages.h"

namespace troupe::pipeline {
namespace {

actors::Supervisor reporting_to(Scheduler* scheduler) {
  return [scheduler](std::exception_ptr error) {
    scheduler->send(scheduler_messages::Failed{std::move(error)});
  };
}

std::unique_ptr<WorkerGroup> workers_of(const Engine::Setup& setup, actors::Supervisor supervisor) {
  const auto exchange = setup.peers ? setup.peers->exchange() : nullptr;
  return std::make_unique<WorkerGroup>(
      LocalWorkers::Setup{setup.model, setup.runtime, std::move(supervisor), setup.observer, exchange},
      setup.peers);
}

}  // namespace

/// All that a stage may use, which outlives the engine if the stage does.
struct Engine::Core : Immovable {
  Core(const Setup& setup, std::unique_ptr<AdmissionPolicy> own, const Statistics& history)
      : policy(*own),
        dispatcher(setup.runtime.open("scheduler")),
        scheduler({"scheduler", *dispatcher, reporting_to(&scheduler), std::size_t{4} * stages_max},
                  workers_of(setup, reporting_to(&scheduler)), setup.plan, std::move(own), setup.timeout,
                  history) {}

  ~Core() { dispatcher.reset(); }

  const AdmissionPolicy& policy;
  std::unique_ptr<actors::Dispatcher> dispatcher;
  Scheduler scheduler;
  bool is_stopped = false;
};

Engine::Engine(Setup setup, std::unique_ptr<AdmissionPolicy> policy)
    : setup_(std::move(setup)), core_(std::make_shared<Core>(setup_, std::move(policy), Statistics{})) {
  if (setup_.peers) setup_.peers->attach(reporting_to(&core_->scheduler), setup_.observer);
}

Engine::~Engine() { stop(); }

std::shared_ptr<Engine::Core> Engine::core() const {
  const std::lock_guard lock{mutex_};
  return core_;
}

void Engine::stop() {
  if (std::exchange(core_->is_stopped, true)) return;
  const scheduler_messages::Stop stop{std::make_shared<std::promise<void>>()};
  const std::shared_future<void> closed = stop.reply->get_future();
  core_->scheduler.send(stop);
  core_->scheduler.ending().wait();
  const bool is_closed = closed.wait_for(device_patience) == std::future_status::ready;
  if (setup_.peers) setup_.peers->detach();
  if (is_closed) return;
  log::warning("a stage has not returned, so the pipeline's threads and memory stay until it does");
  leave_behind([core = core_, closed] { closed.wait(); });
}

void Engine::install(Installation installation) { core()->scheduler.send(std::move(installation)); }

void Engine::submit(std::shared_ptr<Submission> submission) {
  submission->invocation->lifetime = setup_.observer->begin(*submission->invocation->trace_context);
  core()->scheduler.send(scheduler_messages::Submit{std::move(submission)});
}

void Engine::replace(scheduler_messages::Replace replace) {
  if (!replace.trigger.restarts()) return core()->scheduler.send(std::move(replace));
  stop();
  setup_.plan = replace.plan;
  auto next = std::make_shared<Core>(setup_, core_->policy.successor(), statistics());
  next->scheduler.send(std::move(replace));
  const std::lock_guard lock{mutex_};
  core_.swap(next);
}

Statistics Engine::statistics() const { return core()->scheduler.statistics(); }

std::vector<StageReport> Engine::drain() {
  const auto reply = std::make_shared<std::promise<std::vector<StageReport>>>();
  auto reports = reply->get_future();
  const std::shared_ptr<Core> asked = core();
  asked->scheduler.send(scheduler_messages::Drain{reply});
  return reports.get();
}

void Engine::download(const StateTensor& tensor, const memory::ByteSink& sink) {
  struct Outcome {
    std::mutex mutex;
    std::exception_ptr error;
  };
  const auto outcome = std::make_shared<Outcome>();
  core()->scheduler.send(
      stage_messages::Download{tensor, [sink, outcome](std::size_t offset, std::span<const std::byte> part) {
                                 const std::lock_guard lock{outcome->mutex};
                                 try {
                                   if (!outcome->error) sink(offset, part);
                                 } catch (...) {
                                   outcome->error = std::current_exception();
                                 }
                               }});
  try {
    drain();
  } catch (...) {
    // A failed pipeline does not wait for the stage, which must not use the sink once the caller has left.
    const std::lock_guard lock{outcome->mutex};
    outcome->error = std::current_exception();
  }
  if (outcome->error) std::rethrow_exception(outcome->error);
}

StateSource initial_state(std::shared_ptr<const graph::Model> model) {
  return [model = std::move(model)](const StateTensor& tensor) -> memory::ByteSource {
    if (tensor.key.kind != StateKey::Kind::weight) return nullptr;
    return weight_source(model->parameters[tensor.key.parameter], tensor.type.element);
  };
}

}  // namespace troupe::pipeline
