#include "pipeline/runtime/scheduler.h"

#include "base/overloaded.h"

namespace troupe::pipeline {

using actors::Completion;

Scheduler::Scheduler(actors::Context context, std::unique_ptr<WorkerGroup> workers, Plan plan,
                     std::unique_ptr<AdmissionPolicy> policy, std::chrono::duration<double> timeout,
                     const Statistics& history)
    : Actor(std::move(context)),
      latest_plan_(std::move(plan)),
      workers_(std::move(workers)),
      policy_(std::move(policy)),
      watchdog_(timeout) {
  snapshot_.write([&](Statistics& own) {
    own = {.finished_count = history.finished_count, .rebalances = history.rebalances};
  });
  workers_->send(worker_messages::Start{latest_plan_});
  publish_plan();
}

void Scheduler::receive(scheduler_messages::Submit& submit) {
  enqueue(std::make_shared<ActiveInvocation>(std::move(submit.submission)));
}

void Scheduler::receive(Installation& installation) {
  if (installed_ && installed_->absorb(installation)) {
    return enqueue(stage_messages::Load{.programs = std::move(installation.programs),
                                        .install_request = std::move(installation.for_peers),
                                        .only_adds = true});
  }
  enqueue(Barrier{[this](const Completion& /*completion*/) { lifecycle_.enter(Lifecycle::State::loading); }});
  load(std::move(installation));
}

void Scheduler::load(Installation installation) {
  installed_.emplace(latest_plan_, installation);
  installation.source = [this, source = std::move(installation.source)](const StateTensor& tensor) {
    has_loaded_ = true;
    return source(tensor);
  };
  enqueue(loading(*workers_, std::move(installation)));
  enqueue(Barrier{[this](const Completion& completion) {
    lifecycle_.enter(Lifecycle::State::running);
    ask_for_reports(completion);
  }});
}

void Scheduler::receive(scheduler_messages::Replace& replace) {
  std::deque<Entry> redirected = take_redirected(replace);
  const auto moved = std::make_shared<Bytes>();
  const auto range = std::make_shared<std::optional<trace::Lifetime>>();
  enqueue(Barrier{[this, range](const Completion& /*completion*/) {
    lifecycle_.enter(Lifecycle::State::moving);
    if (workers_->local().observer().annotates())
      range->emplace(trace::Label{"rebalance", trace::Activity::rebalance});
  }});
  latest_plan_ = replace.plan;
  if (!replace.trigger.restarts()) {
    enqueue(moving(*workers_, std::move(replace.plan), replace.installation.programs, replace.used_pages,
                   [moved](Bytes bytes) { *moved = bytes; }));
  }
  enqueue(Barrier{[this](const Completion& /*completion*/) { publish_plan(); }});
  load(std::move(replace.installation));
  enqueue(Barrier{
      [this, moved, range, trigger = replace.trigger, step = replace.step](const Completion& /*completion*/) {
        range->reset();
        const auto now = std::chrono::steady_clock::now();
        snapshot_.write([&](Statistics& statistics) {
          statistics.rebalances.push_back({step.value_or(statistics.finished_count), trigger.reason, *moved,
                                           now - std::max(trigger.noticed, last_batch_completed_), now,
                                           trigger.lost});
        });
      }});
  for (Entry& invocation : redirected) enqueue(std::move(invocation));
}

/// Takes from the end of the queue the invocations that can go on under the new plan, even half-way.
std::deque<Scheduler::Entry> Scheduler::take_redirected(const scheduler_messages::Replace& replace) {
  std::deque<Entry> redirected;
  for (; replace.redirect && !queue_.empty(); queue_.pop_back()) {
    const auto* invocation = std::get_if<std::shared_ptr<ActiveInvocation>>(&queue_.back());
    if (invocation == nullptr || !replace.redirect(*(*invocation)->submission)) break;
    redirected.push_front(std::move(queue_.back()));
  }
  return redirected;
}

void Scheduler::receive(stage_messages::Download& download) {
  enqueue(Barrier{[this, download](const Completion& completion) {
    workers_->send(stage_messages::Download{download.tensor, download.sink, completion});
  }});
}

void Scheduler::receive(scheduler_messages::Drain& drain) {
  enqueue(Barrier{[this](const Completion& completion) { ask_for_reports(completion); }});
  enqueue(Barrier{
      [this, drain](const Completion& /*completion*/) { drain.reply->set_value(statistics().stages); },
      [drain](const std::exception_ptr& error) { drain.reply->set_exception(error); }});
}

void Scheduler::receive(scheduler_messages::Stop& stop) {
  stopped_ = stop.reply;
  if (lifecycle_.takes_work()) {
    lifecycle_.begin_closing();
    in_flight_.fail_invocations(lifecycle_.error());
    abandon_queue();
  }
  enqueue_closing();
  advance();
}

void Scheduler::enqueue_closing() {
  for (Barrier& barrier : closing(*workers_, !lifecycle_.has_ended()))
    queue_.emplace_back(std::move(barrier));
  queue_.emplace_back(Barrier{[this](const Completion& /*completion*/) {
    lifecycle_.close();
    workers_->stop();
    stopped_->set_value();
  }});
}

void Scheduler::enqueue(Entry entry) {
  if (!lifecycle_.takes_work()) return abandon(entry);
  queue_.push_back(std::move(entry));
  advance();
}

void Scheduler::enqueue(Barriers barriers) {
  for (Barrier& barrier : barriers) enqueue(std::move(barrier));
}

void Scheduler::abandon(Entry& entry) const {
  std::visit(Overloaded{[&](const Barrier& barrier) {
                          if (barrier.abandon) barrier.abandon(lifecycle_.error());
                        },
                        [](const stage_messages::Load& /*load*/) {},
                        [&](const std::shared_ptr<ActiveInvocation>& active) {
                          active->invocation().fail(lifecycle_.error());
                        }},
             entry);
}

void Scheduler::abandon_queue() {
  for (Entry& entry : std::exchange(queue_, {})) abandon(entry);
}

void Scheduler::receive(scheduler_messages::Completed& completed) {
  const bool is_batch = in_flight_.barrier() != completed.number;
  // With an invocation's last batch goes its ActiveInvocation, which finishes it.
  if (!in_flight_.remove(completed.number)) return;
  if (is_batch) {
    snapshot_.write([](Statistics& statistics) { ++statistics.finished_count; });
    last_batch_completed_ = std::chrono::steady_clock::now();
    reports_are_stale_ = true;
  }
  watchdog_.reset();
  advance();
}

void Scheduler::advance() {
  while (!in_flight_.barrier()) {
    if (queue_.empty()) {
      policy_->idle(in_flight_, *workers_);
      break;
    }
    if (!std::visit([this](const auto& entry) { return start(entry); }, queue_.front())) break;
    queue_.pop_front();
  }
  workers_->dispatch();
  watch();
  refresh_reports();
  snapshot_.write([this](Statistics& statistics) {
    const auto is_invocation = [](const Entry& entry) {
      return std::holds_alternative<std::shared_ptr<ActiveInvocation>>(entry);
    };
    statistics.queued_count = static_cast<int>(std::ranges::count_if(queue_, is_invocation));
    statistics.in_flight_count = in_flight_.batch_count();
  });
}

bool Scheduler::start(const std::shared_ptr<ActiveInvocation>& invocation) {
  ensure(lifecycle_.state() == Lifecycle::State::running,
         "programs are loaded before their invocations are admitted");
  return policy_->admit(invocation, in_flight_, *workers_);
}

bool Scheduler::start(const Barrier& barrier) {
  policy_->flush(*workers_);
  if (!in_flight_.empty()) return false;
  const Completion completion = in_flight_.add_barrier();
  try {
    barrier.start(completion);
  } catch (...) {
    send(scheduler_messages::Failed{std::current_exception()});  // Ahead of the completion.
  }
  return true;
}

/// A stage gets it ahead of the commands that need it, since its mailbox keeps the order.
bool Scheduler::start(const stage_messages::Load& load) {
  workers_->dispatch();
  workers_->send(load);
  return true;
}

void Scheduler::publish_plan() {
  watchdog_.forget_workers();
  snapshot_.write([&](Statistics& statistics) {
    statistics.plan = std::make_shared<const Plan>(workers_->plan());
    statistics.stages.clear();
    for (int stage = 0; stage < statistics.plan->stage_count(); ++stage)
      statistics.stages.push_back({.stage = stage});
  });
}

void Scheduler::receive(StageReport& report) {
  snapshot_.write([&](Statistics& statistics) { statistics.stages[report.stage] = report; });
  if (--awaited_report_count_ == 0) refresh_reports();
}

/// One round is under way at a time, so that reports never crowd out work.
void Scheduler::refresh_reports() {
  if (reports_are_stale_ && awaited_report_count_ == 0 && !in_flight_.barrier() && lifecycle_.takes_work())
    ask_for_reports(nullptr);
}

void Scheduler::ask_for_reports(const Completion& completion) {
  reports_are_stale_ = false;
  awaited_report_count_ += workers_->plan().stage_count();
  workers_->send(stage_messages::Report{address<StageReport>(), completion});
}

}  // namespace troupe::pipeline
