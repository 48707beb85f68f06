#include "pipeline/serve/wavefront.h"

namespace troupe::pipeline {
namespace {

/// The most stages that a transfer goes forward by. The caller is taken to be at both ends.
int longest_skip(const Program& program) {
  int longest = 0;
  for (const Transfer& transfer : program.transfers) {
    const int from = transfer.from == caller ? program.first_stage() : transfer.from;
    longest = std::max(longest, (transfer.to == caller ? program.last_stage() : transfer.to) - from);
  }
  return longest;
}

int stage_count_of(const Program& program) { return program.last_stage() + 1 - program.first_stage(); }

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
  for (std::int64_t& index = request.admitted_count;
       index < executable.batch_split.count() && !request.invocation->has_failed(); ++index) {
    const std::optional<int> replica = choose_replica(request, in_flight, workers.plan());
    if (!replica) return false;
    Lane& lane = lanes_[*replica];
    const SharedProgram& program = executable.program_of(index, *replica);
    const std::uint64_t turn = lane.admitted_count++;
    auto part = std::make_shared<const Part>(
        request.deployment->rings.part(program, index, {turn, request.admitted_by_replica[*replica]++}));
    lane.seconds[in_flight.next_number()] = slowest_stage_seconds(*program, workers.plan());
    const auto fault_index = static_cast<int>(turn % in_flight_max(stage_count_of(*program)));
    lane.micro_batches.push_front(
        {std::move(part), in_flight.add_batch(invocation, fault_index), program->first_stage() - 1});
    lane.tick(workers);
  }
  return true;
}

/// Of those with room, the one that would have finished it first.
std::optional<int> Wavefront::choose_replica(const RequestSubmission& request, const InFlight& in_flight,
                                             const Plan& plan) {
  std::optional<std::pair<double, int>> best;
  for (int replica = 0; replica < plan.replica_count(); ++replica) {
    if (request.replica.value_or(replica) != replica) continue;
    Lane& lane = lanes_[replica];
    lane.forget_finished(in_flight);
    const Program& program = *request.executable->program_of(request.admitted_count, replica);
    if (std::ssize(lane.seconds) == in_flight_max(stage_count_of(program))) continue;
    std::pair own{slowest_stage_seconds(program, plan), replica};
    for (const auto& [number, seconds] : lane.seconds) own.first += seconds;
    best = std::min(best.value_or(own), own);
  }
  return best ? std::optional{best->second} : std::nullopt;
}

void Wavefront::flush(WorkerGroup& workers) {
  for (auto& [replica, lane] : lanes_) {
    while (!lane.micro_batches.empty()) lane.tick(workers);
  }
}

// A value that skips stages is received only after all that its receiver was told to send before. So of the
// micro-batches that went on alone, at most two are within any `skip + 1` stages, and 2 * stages / (skip + 1)
// fill the pipeline. Any more gain by waiting for later requests to join them.
void Wavefront::idle(const InFlight& in_flight, WorkerGroup& workers) {
  for (auto& [replica, lane] : lanes_) {
    for (lane.forget_finished(in_flight); !lane.micro_batches.empty(); lane.tick(workers)) {
      const Program& oldest = *lane.micro_batches.back().part->program;
      const int skip = longest_skip(oldest);
      const std::int64_t ahead = std::ssize(lane.seconds) - std::ssize(lane.micro_batches);
      if (skip > 1 && ahead * (skip + 1) >= std::int64_t{2} * stage_count_of(oldest)) break;
    }
  }
}

void Wavefront::Lane::forget_finished(const InFlight& in_flight) {
  std::erase_if(seconds, [&](const auto& entry) { return !in_flight.has(entry.first); });
}

void Wavefront::Lane::tick(WorkerGroup& workers) {
  const int first = micro_batches.front().part->program->first_stage();
  const int last = micro_batches.front().part->program->last_stage();
  for (const MicroBatch& one : micro_batches) {
    if (one.stage >= first) workers.assign({Item::Kind::task, one.forward_task()}, one.part, one.batch);
  }
  for (MicroBatch& one : micro_batches) {
    const std::vector<Task>& tasks = one.part->program->tasks;
    std::vector<int> transfers = one.stage >= first ? tasks[one.forward_task()].sends : std::vector<int>{};
    if (++one.stage <= last) {
      if (const std::optional<int> feed = tasks[one.forward_task()].feed)
        transfers.insert(transfers.begin(), *feed);
    }
    for (const int transfer : transfers)
      workers.assign({Item::Kind::transfer, transfer}, one.part, one.batch);
  }
  if (micro_batches.back().stage > last) micro_batches.pop_back();
}

}  // namespace troupe::pipeline
