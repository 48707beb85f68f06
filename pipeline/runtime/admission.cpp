#include "pipeline/runtime/admission.h"

namespace troupe::pipeline {

bool StepAdmission::admit(const std::shared_ptr<ActiveInvocation>& invocation, InFlight& in_flight,
                          WorkerGroup& workers) {
  constexpr int steps_in_flight_max = 2;
  if (in_flight.batch_count() == steps_in_flight_max) return false;
  const auto& order = dynamic_cast<const StepSubmission&>(*invocation->submission).global_order;
  const auto batch =
      in_flight.add_batch(invocation, static_cast<int>(admitted_count_++ % steps_in_flight_max));
  for (const auto& [part, item] : order->entries) workers.assign(item, {order, &order->parts[part]}, batch);
  return true;
}

}  // namespace troupe::pipeline
