#include "pipeline/compile/layout/shards.h"

#include <algorithm>
#include <numeric>

#include "base/shapes.h"
#include "memory/backend.h"

namespace troupe::pipeline {

std::vector<Shard> ShardDealer::deal(std::int64_t element_count) {
  // Each shard is a message from every other replica, so very many replicas take turns instead.
  constexpr std::int64_t shards_max = 16;
  constexpr std::int64_t unit = memory::alignment / sizeof(float);  // As a kernel's output must be.
  std::vector<int> emptiest_first(totals_.size());
  std::iota(emptiest_first.begin(), emptiest_first.end(), 0);
  std::ranges::stable_sort(emptiest_first, {}, [&](int replica) { return totals_[replica]; });
  const std::int64_t count = std::min(std::ssize(totals_), shards_max);
  std::vector<Shard> shards;
  for (std::int64_t first = 0; first < element_count; first += shards.back().count) {
    const std::int64_t left = element_count - first;
    const std::int64_t size = std::min(divide_up(left, unit * (count - std::ssize(shards))) * unit, left);
    shards.push_back({emptiest_first[shards.size()], first, size});
    totals_[shards.back().replica] += size;
  }
  return shards;
}

}  // namespace troupe::pipeline
