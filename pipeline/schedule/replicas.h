#pragma once

#include <span>

#include "pipeline/schedule/schedule.h"

// Replicas have equally many ranks. Their ranks, stages and micro-batches are numbered on from one to the
// next.
namespace troupe::pipeline {

/// One replica's part of a schedule, with numbers that start at 0. It may have no micro-batch.
struct Chain {
  Schedule schedule;
  int first_rank = 0;
  int first_stage = 0;
  int first_micro_batch = 0;

  Action in_whole(Action own) const {
    return {first_stage + own.stage, own.pass, first_micro_batch + own.micro_batch};
  }
};

std::vector<Chain> chains_of(const Schedule& whole);
Schedule side_by_side(std::span<const Schedule> replicas);

/// Without the micro-batches from `count` on.
Schedule shortened(Schedule schedule, int count);

/// Forwards alone on the same stages, with so many micro-batches for each replica.
Schedule inference_schedule(const Schedule& whole, std::span<const int> counts);

/// One replica's run of a list that has an entry for each rank, or none.
template <class Value>
std::vector<Value> share_of(const std::vector<Value>& list, int replica, int replica_count) {
  const std::ptrdiff_t length = std::ssize(list) / replica_count;
  return {list.begin() + replica * length, list.begin() + (replica + 1) * length};
}

/// Throws Refusal unless the devices can be dealt out.
void check_replicas(std::size_t device_count, int replica_count);

}  // namespace troupe::pipeline
