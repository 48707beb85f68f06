#pragma once

#include <cstdint>
#include <vector>

namespace troupe::pipeline {

/// The part of a weight that one replica updates, and has the optimizer's state for.
struct Shard {
  int replica = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// Divides the trained weights, one after another, so that the replicas stay even. The shards depend on no
/// cuts, so they outlast a rebalance.
class ShardDealer {
 public:
  explicit ShardDealer(int replica_count) : totals_(replica_count) {}

  /// None is empty.
  std::vector<Shard> deal(std::int64_t element_count);

 private:
  std::vector<std::int64_t> totals_;  ///< By replica.
};

/// Replicas meet in rounds, and in each of them every replica has at most one partner.
inline int round_of(int one, int other, int replica_count) { return (one + other) % replica_count; }

}  // namespace troupe::pipeline
