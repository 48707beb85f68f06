#include "pipeline/runtime/admission.h"

namespace troupe::pipeline {

bool StepAdmission::admit(const std::shared_ptr<ActiveJob>& job, InFlight& in_flight, WorkerGroup& workers) {
  constexpr int steps_in_flight_max = 2;
  if (in_flight.batch_count() == steps_in_flight_max) return false;
  const auto& order = dynamic_cast<const StepSubmission&>(*job->submission).global_order;
  const auto batch = in_flight.add_batch(job, in_flight_max(workers.plan()));
  for (const auto& [part, item] : order->entries) workers.assign(item, {order, &order->parts[part]}, batch);
  return true;
}

}  // namespace troupe::pipeline
