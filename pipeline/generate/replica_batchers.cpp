#include "pipeline/generate/replica_batchers.h"

namespace troupe::pipeline {

/// A host lends memory only as it is touched, so there the prefix cache alone must not take all the pages.
Batcher::Limits ReplicaBatchers::limits_of(const GenerationPlan& plan, int replica) const {
  const bool spares_memory = options_.cache_tokens == 0 &&
                             std::ranges::count(plan.fit.plan.devices, DeviceKind::host, &Device::kind) > 0;
  return {plan.shapes,
          plan.busy_stage_count(replica),
          options_.max_sequences,
          plan.page_count,
          spares_memory ? std::max(plan.context, prefix_tokens_min) / kernels::page_tokens : plan.page_count,
          options_.prefix_cache};
}

void ReplicaBatchers::follow(const GenerationPlan& plan) {
  for (int number = 0; Replica & replica : replicas_) {
    replica.batcher.set_limits(limits_of(plan, number));
    replica.batch_seconds = slowest_stage_seconds(*plan.largest().program_of(0, number++), plan.fit.plan);
  }
}

void ReplicaBatchers::restart(const GenerationPlan& plan) {
  earlier_ = static_cast<const TokenCounts&>(statistics());
  std::vector<Replica> before = std::exchange(replicas_, {});
  replicas_.reserve(plan.fit.plan.replica_count());
  for (int number = 0; number < plan.fit.plan.replica_count(); ++number)
    replicas_.push_back({Batcher{limits_of(plan, number)}});
  follow(plan);
  for (Replica& replica : before) {
    for (const SharedSequence& sequence : replica.batcher.take_all()) add(sequence);
  }
}

void ReplicaBatchers::add(const SharedSequence& sequence) {
  const auto work_with_one_more = [](const Replica& replica) {
    return static_cast<double>(replica.batcher.running_count() + replica.batcher.waiting_count() + 1) *
           replica.batch_seconds;
  };
  const auto least = std::ranges::min_element(replicas_, {}, work_with_one_more);
  sequence->replica = static_cast<int>(least - replicas_.begin());
  least->batcher.add(sequence);
}

void ReplicaBatchers::remove(const SharedSequence& sequence) {
  replicas_[sequence->replica].batcher.remove(sequence);
}

std::optional<std::pair<int, Batcher::Selection>> ReplicaBatchers::next() {
  for (int number = 0; Replica & replica : replicas_) {
    if (std::optional<Batcher::Selection> selection = replica.batcher.next(replica.in_flight)) {
      ++replica.in_flight;
      return std::pair{number, *std::move(selection)};
    }
    ++number;
  }
  return std::nullopt;
}

bool ReplicaBatchers::is_idle() const {
  return std::ranges::all_of(replicas_, [](const Replica& replica) { return replica.in_flight == 0; });
}

std::int64_t ReplicaBatchers::touched_pages() const {
  std::int64_t most = 0;
  for (const Replica& replica : replicas_) most = std::max(most, replica.batcher.pool().touched());
  return most;
}

GeneratorStatistics ReplicaBatchers::statistics() const {
  GeneratorStatistics sum{earlier_};
  for (const Replica& replica : replicas_) {
    const Batcher& batcher = replica.batcher;
    sum.prompt_tokens += batcher.counts().prompt_tokens;
    sum.cached_prompt_tokens += batcher.counts().cached_prompt_tokens;
    sum.preemptions += batcher.counts().preemptions;
    sum.running += batcher.running_count();
    sum.waiting += batcher.waiting_count();
    sum.cache_tokens += batcher.pool().count() * kernels::page_tokens;
    sum.cache_tokens_in_use += batcher.pool().in_use() * kernels::page_tokens;
  }
  return sum;
}

}  // namespace troupe::pipeline
