#include "pipeline/serve/server.h"

#include "pipeline/runtime/capacities.h"
#include "pipeline/serve/wavefront.h"

namespace troupe::pipeline {

Server::Server(std::shared_ptr<const graph::Model> model, PipelineOptions options, actors::Runtime& runtime,
               PlannerHints hints, std::shared_ptr<Peers> peers)
    : model_(std::move(model)),
      options_(std::move(options)),
      runtime_(runtime),
      hints_(std::move(hints)),
      peers_(std::move(peers)) {
  options_.devices = measure_devices(std::move(options_.devices), model_, peers_.get());
  model_->check_weights();
}

std::shared_ptr<const Executable> Server::prepare(const io::StoredTensors& inputs) {
  auto found = compile(inputs);
  drain();
  return found;
}

std::vector<StageReport> Server::drain() {
  int recovery_count = 0;
  const auto wait = [&] {
    recovery_count = recovery_count_;
    return engine_->drain();
  };
  return retrying(wait, [&] { return has_recovered_since(recovery_count); });
}

bool Server::has_recovered_since(int recovery_count) {
  const std::lock_guard lock{mutex_};
  if (engine_ && recovery_count_ == recovery_count && rebalancer_.recover(engine_->statistics()))
    ++recovery_count_;
  return engine_ && recovery_count_ != recovery_count;
}

void Server::retry_after_loss(Request& request) {
  const auto retry = [this, recovery_count = recovery_count_.load()](const Request& again,
                                                                     const std::exception_ptr& error) {
    try {
      if (!has_recovered_since(recovery_count)) std::rethrow_exception(error);
      submit(again);
    } catch (...) {
      again.done(std::current_exception());
    }
  };
  request.done = [this, retry, again = request](const std::exception_ptr& error) mutable {
    if (!is_device_lost(error)) return again.done(error);
    retries_.post([retry, error, own = std::move(again)] { retry(own, error); });
  };
}

std::shared_ptr<const Executable> Server::compile(const io::StoredTensors& inputs) {
  const io::StoredTensors suited = suit_to_model(*model_, inputs);
  std::unique_lock lock{mutex_};
  return executable_for(suited, lock);
}

std::shared_ptr<const Executable> Server::find(const io::StoredTensors& inputs) {
  const std::lock_guard lock{mutex_};
  return engine_ ? planner_->find(inputs) : nullptr;
}

bool Server::may_reorder() const {
  const std::lock_guard lock{mutex_};
  return engine_ && !installed_->programs.front()->calls_routines();
}

void Server::submit(Request request) {
  request.inputs = suit_to_model(*model_, request.inputs);
  std::unique_lock lock{mutex_};
  if (engine_) rebalancer_.review(engine_->statistics());
  const auto found = executable_for(request.inputs, lock);
  if (planner_->plan().devices.size() > 1) retry_after_loss(request);
  enqueue(std::move(request), found);
}

bool Server::compile_joined(const io::StoredTensors& inputs) {
  std::unique_lock lock{mutex_};
  if (!engine_) return false;
  try {
    compile_unlocked(inputs, Requests::joined, lock);
  } catch (const Refusal&) {
    return false;
  }
  return planner_->find(inputs, Requests::joined) != nullptr;
}

bool Server::submit_joined(const io::StoredTensors& inputs,
                           const std::function<Request(const BatchSplit&)>& make) {
  const std::lock_guard lock{mutex_};
  if (!engine_) return false;
  rebalancer_.review(engine_->statistics());
  const auto found = planner_->find(inputs, Requests::joined);
  if (!found) return false;
  if (installed_ != planner_->deployment()) engine_->install(install_latest());
  enqueue(make(found->batch_split), found);
  return true;
}

void Server::enqueue(Request request, const std::shared_ptr<const Executable>& executable) {
  has_gpu_tensors_ |= !request.gpu_inputs.empty() || !request.gpu_outputs.empty();
  auto invocation = make_request_invocation(std::move(request), executable,
                                            peers_ ? nullptr : &planner_->plan(), options_.seed);
  engine_->submit(std::make_shared<RequestSubmission>(std::move(invocation), executable, installed_));
}

void Server::set_devices(std::vector<Device> devices) {
  const std::lock_guard lock{mutex_};
  if (last_statistics_) refuse("the pipeline is closed");
  if (engine_) {
    rebalancer_.set_devices(std::move(devices));
  } else {
    options_.devices = measure_devices(std::move(devices), model_, peers_.get());
    planner_.reset();
  }
}

void Server::review() {
  const std::lock_guard lock{mutex_};
  if (engine_) rebalancer_.review(engine_->statistics());
}

Statistics Server::statistics() const {
  const std::lock_guard lock{mutex_};
  return engine_ ? engine_->statistics() : last_statistics_.value_or(Statistics{});
}

void Server::close() {
  std::unique_lock lock{mutex_};
  if (!last_statistics_) last_statistics_ = engine_ ? engine_->statistics() : Statistics{};
  engine_.reset();
  lock.unlock();
  retries_.flush();
}

bool Server::has_plan() const {
  const std::lock_guard lock{mutex_};
  return installed_ != nullptr;
}

Report Server::report() const {
  const std::lock_guard lock{mutex_};
  return {*model_, planner_->fit(), installed_->state, planner_->latest_executable()};
}

std::map<std::string, Device> Server::output_devices() const {
  const std::lock_guard lock{mutex_};
  std::map<std::string, Device> devices;
  if (!planner_) return devices;
  const Executable& executable = planner_->latest_executable();
  if (executable.batch_split.is_partial) return devices;
  for (const BatchSplit::Output& output : executable.batch_split.outputs) {
    for (const int stage : executable.stages_with(output.name, false))
      devices[output.name] = planner_->plan().device_of(stage);
  }
  return devices;
}

Fit Server::fit() const {
  const std::lock_guard lock{mutex_};
  return planner_->fit();
}

std::shared_ptr<const Deployment> Server::deployment() const {
  const std::lock_guard lock{mutex_};
  return installed_;
}

std::shared_ptr<const Executable> Server::executable_for(const io::StoredTensors& inputs,
                                                         std::unique_lock<std::mutex>& lock) {
  if (engine_ && !planner_->find(inputs)) compile_unlocked(inputs, Requests::one, lock);
  if (last_statistics_) throw Cancelled{"the pipeline is closed"};
  if (!planner_) {
    note_assumptions(*model_, inputs);
    planner_.emplace(model_, options_, inputs, hints_);
  }
  std::shared_ptr<const Executable> found;
  try {
    found = planner_->executable_for(inputs);
  } catch (const Refusal&) {
    if (!engine_) throw;
    recut_for(inputs);  // It refuses in turn if the cuts are not the obstacle.
    found = planner_->executable_for(inputs);
  }
  if (!engine_) {
    engine_.emplace(Engine::Setup{model_, planner_->plan(), options_.timeout, runtime_, observer_, peers_},
                    std::make_unique<Wavefront>());
  }
  if (installed_ != planner_->deployment()) engine_->install(install_latest());
  return found;
}

/// Whatever needs more than a program, or has been overtaken by another plan, is left for the caller to redo.
void Server::compile_unlocked(const io::StoredTensors& inputs, Requests requests,
                              std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  const std::lock_guard compiling{compile_mutex_};
  lock.lock();
  if (planner_->find(inputs, requests)) return;
  const auto compiler = planner_->compiler(requests);
  const int generation = plan_generation_;
  lock.unlock();
  std::optional<ServingPlanner::Entry> entry;
  try {
    entry = compiler(inputs);
  } catch (const DoesNotFit&) {  // NOLINT(bugprone-empty-catch): it needs other cuts.
  }
  lock.lock();
  if (entry && generation == plan_generation_) planner_->deploy(*std::move(entry));
}

Installation Server::install_latest() {
  installed_ = planner_->deployment();
  return {installed_->programs,
          installed_->rings.arenas(),
          initial_state(model_),
          {peers_ ? planner_->compile_requests() : std::vector<CompileRequest>{}}};
}

void Server::recut_for(const io::StoredTensors& inputs) {
  const Trigger trigger{Rebalance::Reason::shape};
  const Plan plan = present().plan;
  rebalancer_.adopt(
      proposal_of(planner_->successor({plan.devices, plan.slowdowns, plan.replica_count()}, &inputs)),
      trigger);
}

Rebalancer::Proposal Server::propose(const Allotment& allotment) {
  return proposal_of(planner_->successor(allotment, nullptr));
}

Rebalancer::Proposal Server::proposal_of(ServingPlanner successor) {
  require_movable(*model_);
  Plan plan = successor.fit().plan;
  return {std::move(plan), [this, successor = std::move(successor)](const Trigger& trigger) {
            if (std::exchange(has_gpu_tensors_, false) && !trigger.restarts()) engine_->drain();
            const auto redirect = redirecting(planner_->redirects_to(successor), successor.deployment());
            planner_ = successor;
            ++plan_generation_;
            engine_->replace({.plan = present().plan,
                              .installation = install_latest(),
                              .trigger = trigger,
                              .redirect = redirect});
          }};
}

FollowerSetup serving_follower(const std::shared_ptr<const graph::Model>& model,
                               const PipelineOptions& options, const PlannerHints& hints) {
  return {model, options.observation, [=](const CompileRequest& request, const Plan& plan) {
            if (request.generation) refuse("rank 0 generates, so this rank must follow a Generator");
            return ServingPlanner::recompile(model, options, hints, request, plan);
          }};
}

}  // namespace troupe::pipeline
