#include "pipeline/runtime/in_flight.h"

namespace troupe::pipeline {

actors::Completion InFlight::next_completion() {
  return actors::make_completion([completed = completed_, number = next_number_++] { completed(number); });
}

std::shared_ptr<const InFlightBatch> InFlight::add_batch(std::shared_ptr<ActiveInvocation> invocation,
                                                         int fault_index) {
  const ActiveInvocation& active = *(batches_[next_number_] = std::move(invocation));
  return std::make_shared<const InFlightBatch>(
      InFlightBatch{active.submission->invocation, fault_index, next_completion()});
}

actors::Completion InFlight::add_barrier() {
  barrier_ = next_number_;
  return next_completion();
}

bool InFlight::remove(std::uint64_t number) {
  if (barrier_ != number) return batches_.erase(number) > 0;
  barrier_.reset();
  return true;
}

void InFlight::fail_invocations(const std::exception_ptr& error) const {
  for (const auto& [number, active] : batches_) active->invocation().fail(error);
}

void InFlight::abandon(const std::exception_ptr& cause) {
  for (const auto& [number, active] : batches_) active->cause = cause;
  fail_invocations(cause);
  batches_.clear();
  barrier_.reset();
}

std::exception_ptr InFlight::lasting_failure() const {
  for (const auto& [number, active] : batches_) {
    if (active->invocation().has_failed() && std::exchange(active->was_seen_failed, true))
      return active->invocation().error();
  }
  return nullptr;
}

}  // namespace troupe::pipeline
