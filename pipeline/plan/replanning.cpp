// How a ServingPlanner hands its shapes on to one with other cuts, or on another rank.

#include <ranges>

#include "pipeline/plan/serving.h"

namespace troupe::pipeline {

const ServingPlanner::Entry& ServingPlanner::largest_entry() const {
  return *std::ranges::max_element(cache_.entries(), {}, [this](const Entry& entry) {
    Deployment alone{.rings = SlotRings{*plan_}};
    alone.add(*entry.compiled);
    Bytes total;
    for (const memory::Footprint& arena : alone.rings.arenas()) total += arena.total();
    return std::pair{entry.requests == Requests::one, total};
  });
}

double ServingPlanner::predict_largest(const Plan& plan) const {
  const Entry& largest = largest_entry();
  return predict(plan, largest.signature.stand_ins(), largest.compiled->batch_split.count()).seconds;
}

ServingPlanner ServingPlanner::successor(const Allotment& allotment,
                                         const io::StoredTensors* newcomer) const {
  const Entry& largest = largest_entry();
  PipelineOptions options = options_;
  options.devices = allotment.devices;
  options.replicas = allotment.replicas;
  if (newcomer == nullptr) options.micro_batches = static_cast<int>(largest.compiled->batch_split.count());
  PlannerHints hints = hints_;
  hints.slowdowns = allotment.slowdowns;
  if (allotment.frees_cuts) {
    options.cuts.clear();
    hints.stages.clear();
  }

  ServingPlanner next{model_, std::move(options),
                      newcomer != nullptr ? *newcomer : largest.signature.stand_ins(), std::move(hints)};
  next.options_.micro_batches = options_.micro_batches;
  // Each is compiled again, and requests wait meanwhile.
  constexpr int inherited_max = 32;
  std::vector<const Entry*> recent;
  for (const Entry& entry : cache_.entries() | std::views::take(inherited_max)) {
    if (entry.requests == Requests::one) recent.push_back(&entry);
  }
  for (const Entry* entry : recent | std::views::reverse) next.inherit(*entry);
  if (newcomer != nullptr) next.executable_for(*newcomer);
  return next;
}

void ServingPlanner::inherit(const Entry& entry) {
  const io::StoredTensors inputs = entry.signature.stand_ins();
  if (counterpart(entry)) {
    executable_for(inputs);
    return;
  }
  Candidate candidate = divide_as(inputs, entry.compiled->batch_split.count());
  if (!candidate.fit.fits()) return;
  candidate.entry.signature.types = entry.signature.types;
  deploy(std::move(candidate.entry));
}

std::shared_ptr<const Executable> ServingPlanner::counterpart(const Entry& entry) const {
  const io::StoredTensors inputs = entry.signature.stand_ins();
  const auto found = std::ranges::find_if(cache_.entries(), [&](const Entry& own) {
    return own.compiled->batch_split.count() == entry.compiled->batch_split.count() &&
           own.signature.matches(inputs);
  });
  return found != cache_.entries().end() ? found->compiled : nullptr;
}

Redirects ServingPlanner::redirects_to(const ServingPlanner& next) const {
  Redirects redirects;
  for (const Entry& entry : cache_.entries()) {
    if (auto found = next.counterpart(entry)) redirects[entry.compiled] = std::move(found);
  }
  return redirects;
}

std::vector<CompileRequest> ServingPlanner::compile_requests() const {
  std::vector<CompileRequest> compile_requests;
  for (const auto& [signature, executable, size, requests] : cache_.entries())
    compile_requests.push_back({signature, std::nullopt, executable->batch_split.count(), options_.precision,
                                executable->is_alone, executable->programs});
  return compile_requests;
}

std::vector<SharedProgram> ServingPlanner::recompile(std::shared_ptr<const graph::Model> model,
                                                     PipelineOptions options, PlannerHints hints,
                                                     const CompileRequest& compile_request,
                                                     const Plan& plan) {
  ServingPlanner planner;
  planner.model_ = std::move(model);
  planner.options_ = std::move(options);
  planner.options_.devices = plan.devices;
  planner.options_.precision = compile_request.precision;
  planner.options_.join_requests = false;
  planner.hints_ = std::move(hints);
  planner.hints_.serves_once = compile_request.is_alone;
  planner.plan_ = plan;
  return planner.divide_as(compile_request.inputs.stand_ins(), compile_request.count)
      .entry.compiled->programs;
}

ServingPlanner::Candidate ServingPlanner::divide_as(const io::StoredTensors& inputs,
                                                    std::int64_t count) const {
  return try_count(splitter_for(inputs), count);
}

}  // namespace troupe::pipeline
