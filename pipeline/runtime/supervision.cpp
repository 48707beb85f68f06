// How the scheduler notices a failure or a stall, and winds the pipeline down.

#include "base/log.h"
#include "pipeline/runtime/scheduler.h"

namespace troupe::pipeline {

void Scheduler::watch() {
  if (lifecycle_.has_ended() || in_flight_.empty()) return;
  if (!std::exchange(is_watching_devices_, true))
    remind(watchdog_.period(), scheduler_messages::WatchDevices{});
  if (policy_->fails_with_its_invocations() && in_flight_.batch_count() > 0 &&
      !std::exchange(is_watching_invocations_, true))
    remind(std::chrono::milliseconds{500}, scheduler_messages::WatchInvocations{});
}

void Scheduler::receive(scheduler_messages::WatchDevices& /*watch*/) {
  is_watching_devices_ = false;
  if (in_flight_.empty() || lifecycle_.has_ended()) return;
  if (has_loaded_.exchange(false)) watchdog_.reset();
  if (auto stall =
          watchdog_.check(workers_->plan(), workers_->worker_map(), in_flight_.barrier().has_value()))
    return fail_pipeline(std::move(stall), false);
  if (watchdog_.begin_probe(workers_->worker_map()))
    workers_->send(device_messages::Probe{address<Progress>()});
  watch();
}

void Scheduler::receive(scheduler_messages::WatchInvocations& /*watch*/) {
  is_watching_invocations_ = false;
  if (lifecycle_.has_ended()) return;
  if (std::exception_ptr error = in_flight_.lasting_failure()) return fail_pipeline(std::move(error), true);
  watch();
}

void Scheduler::receive(scheduler_messages::Failed& failed) {
  if (lifecycle_.has_ended()) return;
  note_loss(failed.error);
  fail_pipeline(failed.error, in_flight_.batch_count() > 0);
}

void Scheduler::note_loss(const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const DeviceLost& lost) {
  const auto* met = dynamic_cast<const WorkerLost*>(&lost);
  std::vector<int> ranks;
  for (int rank = 0; met != nullptr && rank < std::ssize(workers_->plan().devices); ++rank) {
    if (workers_->worker_map().of_rank(rank) == met->worker) ranks.push_back(rank);
  }
  snapshot_.write([&](Statistics& statistics) { statistics.failed_ranks = std::move(ranks); });
} catch (...) {  // NOLINT(bugprone-empty-catch): other devices would meet it again.
}

void Scheduler::fail_pipeline(std::exception_ptr error, bool logs_waits) {
  lifecycle_.fail(std::move(error));
  in_flight_.abandon(lifecycle_.error());
  abandon_queue();
  policy_->reset();
  if (logs_waits) enqueue_logging_waits();
  queue_.emplace_back(Barrier{
      [this](const actors::Completion& completion) { workers_->abort(lifecycle_.error(), completion); }});
  if (stopped_) enqueue_closing();
  advance();
}

/// Asks the workers what they wait for, before the links let go of them. One that is stuck never answers.
void Scheduler::enqueue_logging_waits() {
  queue_.emplace_back(Barrier{[this](const actors::Completion& completion) {
    remind(std::chrono::milliseconds{250}, scheduler_messages::Completed{*in_flight_.barrier()});
    if (watchdog_.begin_probe(workers_->worker_map()))
      workers_->send(
          device_messages::Probe{[this, completion](Progress progress) { send(std::move(progress)); }});
  }});
  queue_.emplace_back(Barrier{[this](const actors::Completion& /*completion*/) {
    log::warning("when the pipeline failed:{}",
                 watchdog_.describe_waits(workers_->plan(), workers_->worker_map()));
  }});
}

}  // namespace troupe::pipeline
