#pragma once

#include "pipeline/generate/batcher.h"
#include "pipeline/plan/generation.h"

namespace troupe::pipeline {

/// A Batcher for each replica. A sequence goes to the one with the least work, and stays with its pages.
class ReplicaBatchers {
 public:
  ReplicaBatchers(const GenerationPlan& plan, const GeneratorOptions& options) : options_(options) {
    restart(plan);
  }

  /// For a plan to which the pages move.
  void follow(const GenerationPlan& plan);

  /// For one that starts with none. The sequences are dealt out and computed anew.
  void restart(const GenerationPlan& plan);

  void add(const SharedSequence& sequence);
  void remove(const SharedSequence& sequence);

  /// With its replica, where it counts as in flight until `finished`.
  std::optional<std::pair<int, Batcher::Selection>> next();
  void finished(int replica) { --replicas_[replica].in_flight; }
  bool is_idle() const;

  /// The most of any replica's.
  std::int64_t touched_pages() const;

  /// All but the generated tokens and the stages.
  GeneratorStatistics statistics() const;

 private:
  struct Replica {
    Batcher batcher;
    double batch_seconds = 0;  ///< Predicted, for a full micro-batch.
    std::int64_t in_flight = 0;
  };

  Batcher::Limits limits_of(const GenerationPlan& plan, int replica) const;

  GeneratorOptions options_;
  std::vector<Replica> replicas_;
  TokenCounts earlier_;  ///< Of the batchers before the last restart.
};

}  // namespace troupe::pipeline
