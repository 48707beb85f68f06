#include "pipeline/serve/wavefront.h"

namespace troupe::pipeline {
namespace {

/// The most stages that a transfer goes forward by. The caller is taken to be at both ends.
int longest_skip(const Program& program) {
  const int last = static_cast<int>(program.tasks_of_stage.size()) - 1;
  int longest = 0;
  for (const Transfer& transfer : program.transfers) {
    const int from = transfer.from == caller ? 0 : transfer.from;
    longest = std::max(longest, (transfer.to == caller ? last : transfer.to) - from);
  }
  return longest;
}

}  // namespace

std::function<bool(Submission&)> redirecting(Redirects redirects,
                                             std::shared_ptr<const Deployment> deployment) {
  return [redirects = std::move(redirects), deployment = std::move(deployment)](Submission& submission) {
    auto& request = dynamic_cast<RequestSubmission&>(submission);
    const auto found = redirects.find(request.executable);
    if (found == redirects.end()) return false;
    request.executable = found->second;
    request.deployment = deployment;
    return true;
  };
}

bool Wavefront::admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
                      WorkerGroup& workers) {
  auto& request = dynamic_cast<RequestSubmission&>(*invocation->submission);
  const Executable& executable = *request.executable;
  const int slot_count = in_flight_max(workers.plan());
  for (std::int64_t& index = request.admitted_count;
       index < executable.batch_split.count() && !request.invocation->has_failed(); ++index) {
    if (in_flight.batch_count() == slot_count) return false;
    auto part = std::make_shared<const Part>(
        request.deployment->rings.part(executable.program_of(index), index, in_flight.next_number()));
    micro_batches_.push_front({std::move(part), in_flight.add_batch(invocation, slot_count)});
    tick(workers);
  }
  return true;
}

void Wavefront::flush(WorkerGroup& workers) {
  while (!micro_batches_.empty()) tick(workers);
}

// A value that skips stages is received only after all that its receiver was told to send before. So of the
// micro-batches that went on alone, at most two are within any `skip + 1` stages, and 2 * stages / (skip + 1)
// fill the pipeline. Any more gain by waiting for later requests to join them.
void Wavefront::idle(const InFlight& in_flight, WorkerGroup& workers) {
  while (!micro_batches_.empty()) {
    const int skip = longest_skip(*micro_batches_.back().part->program);
    const int ahead = in_flight.batch_count() - static_cast<int>(micro_batches_.size());
    if (skip > 1 && ahead * (skip + 1) >= 2 * workers.plan().stage_count()) return;
    tick(workers);
  }
}

void Wavefront::tick(WorkerGroup& workers) {
  for (const MicroBatch& one : micro_batches_) {
    if (one.stage >= 0) workers.assign({Item::Kind::task, one.forward_task()}, one.part, one.batch);
  }
  const int stage_count = workers.plan().stage_count();
  for (MicroBatch& one : micro_batches_) {
    const std::vector<Task>& tasks = one.part->program->tasks;
    std::vector<int> transfers = one.stage >= 0 ? tasks[one.forward_task()].sends : std::vector<int>{};
    if (++one.stage < stage_count) {
      if (const std::optional<int> feed = tasks[one.forward_task()].feed)
        transfers.insert(transfers.begin(), *feed);
    }
    for (const int transfer : transfers)
      workers.assign({Item::Kind::transfer, transfer}, one.part, one.batch);
  }
  if (micro_batches_.back().stage == stage_count) micro_batches_.pop_back();
}

}  // namespace troupe::pipeline
