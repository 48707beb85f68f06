#include "memory/placement.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <limits>
#include <memory_resource>
#include <numeric>
#include <optional>
#include <random>
#include <utility>

#include "base/errors.h"
#include "memory/backend.h"

// Largest first, each block takes the lowest addresses that are free throughout its life. Blocks of one size
// go in order of time, which is the best order when they are alone.
namespace troupe::memory {

namespace {

/// A lifetime counted in moments, which are the times when the set of live blocks has grown and is about to
/// shrink. Two blocks overlap exactly if they share a moment.
struct Block {
  std::size_t size = 0;
  std::size_t first = 0;
  std::size_t last = 0;
  std::size_t index = 0;  ///< In the caller's list.
  std::optional<std::size_t> fixed_offset;
};

struct Timeline {
  std::vector<Block> blocks;  ///< In the order in which they begin.
  std::size_t moments = 0;
  std::size_t live_max = 0;
};

Timeline make_timeline(std::span<const Lifetime> lifetimes) {
  using Change = std::pair<std::int64_t, std::size_t>;
  std::vector<Change> beginnings;
  for (std::size_t index = 0; index < lifetimes.size(); ++index) {
    ensure(lifetimes[index].first <= lifetimes[index].last, "a lifetime does not end before it begins");
    if (lifetimes[index].size != Bytes{}) beginnings.emplace_back(lifetimes[index].first, index);
  }
  std::ranges::stable_sort(beginnings, {}, &Change::first);
  std::vector<Change> ends;
  ends.reserve(beginnings.size());
  for (const auto& [time, index] : beginnings) ends.emplace_back(lifetimes[index].last, ends.size());
  std::ranges::stable_sort(ends, {}, &Change::first);

  Timeline timeline;
  std::size_t live = 0;
  auto next = beginnings.begin();
  for (const auto& [time, block] : ends) {
    const auto begins = [&, now = time] { return next != beginnings.end() && next->first <= now; };
    if (begins()) ++timeline.moments;
    for (; begins(); ++next) {
      const std::size_t size = aligned(lifetimes[next->second].size).count();
      timeline.blocks.push_back({.size = size, .first = timeline.moments - 1, .index = next->second});
      live += size;
    }
    timeline.live_max = std::max(timeline.live_max, live);
    timeline.blocks[block].last = timeline.moments - 1;
    live -= timeline.blocks[block].size;
  }
  return timeline;
}

struct Addresses {
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// Ascending, with a gap between any two.
using AddressSet = std::pmr::vector<Addresses>;

/// Returns whether the set grew.
bool add(AddressSet& set, Addresses added) {
  const auto first = std::ranges::lower_bound(set, added.begin, {}, &Addresses::end);
  if (first == set.end() || first->begin > added.end) {
    set.insert(first, added);
    return true;
  }
  if (first->begin <= added.begin && added.end <= first->end) return false;
  auto last = first;
  while (last + 1 != set.end() && last[1].begin <= added.end) ++last;
  *first = {std::min(first->begin, added.begin), std::max(last->end, added.end)};
  set.erase(first + 1, last + 1);
  return true;
}

/// Which addresses are taken when, as a segment tree over the moments in which node n has the children 2n and
/// 2n + 1. Neighbouring blocks merge, so a search steps over many at once.
class Occupancy {
 public:
  explicit Occupancy(std::size_t moments)
      : leaves_(std::bit_ceil(moments)), at_times_(2 * leaves_, &pool_), throughout_(2 * leaves_, &pool_) {}

  /// The lowest addresses that are free throughout the block's life.
  std::size_t find_room(const Block& block) {
    obstacles_.clear();
    for_each_cover(block, [&](std::size_t node) { avoid(at_times_[node]); });
    for (std::size_t left = (leaves_ + block.first) / 2, right = (leaves_ + block.last) / 2; left > 0;
         left /= 2, right /= 2) {
      avoid(throughout_[left]);
      if (right != left) avoid(throughout_[right]);
    }
    return lowest_gap(block.size);
  }

  void take(const Block& block, std::size_t offset) {
    const Addresses taken{offset, offset + block.size};
    for_each_cover(block, [&](std::size_t node) {
      if (node < leaves_) add(throughout_[node], taken);
      while (node > 0 && add(at_times_[node], taken)) node /= 2;
    });
  }

 private:
  /// Visits the fewest nodes that together span the block's life.
  template <class Visit>
  void for_each_cover(const Block& block, const Visit& visit) const {
    for (std::size_t begin = leaves_ + block.first, end = leaves_ + block.last + 1; begin < end;
         begin /= 2, end /= 2) {
      if (begin % 2 == 1) visit(begin++);
      if (end % 2 == 1) visit(--end);
    }
  }

  void avoid(const AddressSet& set) {
    if (!set.empty()) obstacles_.emplace_back(set);
  }

  std::size_t lowest_gap(std::size_t size) {
    std::size_t offset = 0;
    for (bool moved = true; moved;) {
      moved = false;
      for (std::span<const Addresses>& ahead : obstacles_) {
        for (; !ahead.empty() && ahead.front().begin < offset + size; ahead = ahead.subspan(1)) {
          if (ahead.front().end <= offset) continue;
          offset = ahead.front().end;
          moved = true;
        }
      }
    }
    return offset;
  }

  std::pmr::monotonic_buffer_resource pool_;
  std::size_t leaves_;
  std::pmr::vector<AddressSet> at_times_;    ///< Of the blocks that a node or its descendants cover.
  std::pmr::vector<AddressSet> throughout_;  ///< Of the blocks that the node itself covers.
  std::vector<std::span<const Addresses>> obstacles_;
};

Placement place_in_order(const Timeline& timeline, std::size_t count) {
  Placement placement{.offsets = std::vector<Bytes>(count), .live_max = Bytes{timeline.live_max}};
  Occupancy occupancy{timeline.moments};
  for (const Block& block : timeline.blocks) {
    if (block.fixed_offset) occupancy.take(block, *block.fixed_offset);
  }
  for (const Block& block : timeline.blocks) {
    const std::size_t offset = block.fixed_offset ? *block.fixed_offset : occupancy.find_room(block);
    if (!block.fixed_offset) occupancy.take(block, offset);
    placement.offsets[block.index] = Bytes{offset};
    placement.total = std::max(placement.total, Bytes{offset + block.size});
  }
  return placement;
}

/// Turning a layout upside down and letting its blocks fall closes gaps.
Placement place_and_turn(Timeline& timeline, std::size_t count, Bytes good_enough) {
  constexpr int turns_max = 3;
  Placement placement = place_in_order(timeline, count);
  for (int turn = 0; turn < turns_max && placement.total > good_enough; ++turn) {
    std::ranges::stable_sort(timeline.blocks, std::greater{}, [&](const Block& block) {
      return placement.offsets[block.index] + Bytes{block.size};
    });
    if (Placement turned = place_in_order(timeline, count); turned.total <= placement.total)
      placement = std::move(turned);
  }
  return placement;
}

/// Orders the blocks by weights that start as their sizes. One that sticks out above `good_enough` gains
/// weight, and so chooses earlier the next time.
Placement place_by_reweighting(Timeline& timeline, Placement best, Bytes good_enough, std::size_t tries) {
  constexpr std::size_t tries_before_restart = 64;
  std::minstd_rand random;  // Always seeded alike, so that the same blocks get the same offsets.
  const auto fraction = [&] { return static_cast<double>(random() % 1024) / 1024; };
  std::vector<double> weights(best.offsets.size());
  for (std::size_t done = 0; done < tries && best.total > good_enough; ++done) {
    if (done % tries_before_restart == 0) {
      for (const Block& block : timeline.blocks)
        weights[block.index] = static_cast<double>(block.size) * (1 + fraction());
    }
    std::ranges::stable_sort(timeline.blocks, std::greater{},
                             [&](const Block& block) { return weights[block.index]; });
    Placement placement = place_in_order(timeline, weights.size());
    for (const Block& block : timeline.blocks) {
      if (placement.offsets[block.index] + Bytes{block.size} > good_enough)
        weights[block.index] *= 1 + 2 * fraction();
    }
    if (placement.total < best.total) best = std::move(placement);
  }
  return best;
}

/// Builds from the bottom up: the lowest level stretch of the skyline takes the first block that lies within
/// it, or else rises to its lower neighbour. Takes time in the square of the blocks.
Placement place_on_skyline(const Timeline& timeline, std::size_t count) {
  constexpr std::size_t wall = std::numeric_limits<std::size_t>::max();
  Placement placement{.offsets = std::vector<Bytes>(count), .live_max = Bytes{timeline.live_max}};
  std::vector<std::size_t> heights(timeline.moments);
  for (std::vector<Block> left = timeline.blocks; !left.empty();) {
    const auto begin = std::ranges::min_element(heights);
    const std::size_t floor = *begin;
    const auto end = std::find_if(begin, heights.end(), [&](std::size_t height) { return height != floor; });
    const auto block = std::ranges::find_if(left, [&](const Block& one) {
      return heights.begin() + one.first >= begin && heights.begin() + one.last < end;
    });
    if (block == left.end()) {
      std::fill(begin, end,
                std::min(begin != heights.begin() ? begin[-1] : wall, end != heights.end() ? *end : wall));
      continue;
    }
    std::fill(heights.begin() + block->first, heights.begin() + block->last + 1, floor + block->size);
    placement.offsets[block->index] = Bytes{floor};
    placement.total = std::max(placement.total, Bytes{floor + block->size});
    left.erase(block);
  }
  return placement;
}

/// A large block that lives briefly, such as a workspace, needs those that outlive it packed without gaps. So
/// this adds weight to the moments that stick out, and the blocks that live through most of them go lowest.
Placement place_by_pressure(Timeline timeline, Placement best, Bytes good_enough) {
  constexpr std::size_t tries_before_restart = 32;
  const std::size_t blocks = std::max<std::size_t>(timeline.blocks.size(), 192);
  const std::size_t tries = (1U << 27U) / blocks / blocks;
  std::minstd_rand random;
  const auto fraction = [&] { return static_cast<double>(random() % 1024) / 1024; };
  std::vector<double> pressures(timeline.moments);
  std::vector<double> weights(best.offsets.size());
  for (std::size_t done = 0; done < tries && best.total > good_enough; ++done) {
    if (done % tries_before_restart == 0) std::ranges::fill(pressures, 1);
    const bool weighs_size = done / tries_before_restart % 2 == 0;  // Neither way suits all blocks.
    for (const Block& block : timeline.blocks) {
      const double pressure =
          std::accumulate(pressures.begin() + block.first, pressures.begin() + block.last + 1, 0.0);
      weights[block.index] =
          pressure * (weighs_size ? static_cast<double>(block.size) : 1) * (1 + fraction() / 10);
    }
    std::ranges::stable_sort(timeline.blocks, std::greater{},
                             [&](const Block& block) { return weights[block.index]; });
    Placement placement = place_on_skyline(timeline, weights.size());
    std::vector<bool> sticks_out(timeline.moments);
    for (const Block& block : timeline.blocks) {
      if (placement.offsets[block.index] + Bytes{block.size} > good_enough)
        std::fill(sticks_out.begin() + block.first, sticks_out.begin() + block.last + 1, true);
    }
    for (std::size_t moment = 0; moment < timeline.moments; ++moment) {
      if (sticks_out[moment]) pressures[moment] *= 1 + fraction();
    }
    if (placement.total < best.total) best = std::move(placement);
  }
  return best;
}

/// Bounds the blocks that are placed in all, so that a long program takes no longer than a short one.
std::size_t affordable_tries(Search search, std::size_t blocks) {
  return search == Search::thorough ? (1U << 17U) / std::max<std::size_t>(blocks, 128)
                                    : (1U << 12U) / std::max<std::size_t>(blocks, 64);
}

void stack(Timeline& timeline, std::span<const Lifetime> stacked) {
  std::vector<std::size_t> offsets{0};
  for (const Lifetime& lifetime : stacked) offsets.push_back(offsets.back() + aligned(lifetime.size).count());
  for (Block& block : timeline.blocks) {
    if (block.index < stacked.size()) block.fixed_offset = offsets[block.index];
  }
}

}  // namespace

Placement place(std::span<const Lifetime> lifetimes, std::size_t stacked_count, Search search,
                Bytes negligible) {
  // No order is best for all blocks, so a poor layout of few enough gets further tries.
  constexpr std::size_t retried_blocks_max = 4096;
  using Priority = std::size_t (*)(const Block&);
  constexpr std::array<Priority, 4> priorities{
      [](const Block& block) { return block.size; },
      [](const Block& block) { return block.last - block.first; },
      [](const Block& block) { return block.size / alignment * (block.last - block.first + 1); },
      [](const Block& block) { return block.last; }};

  Timeline timeline = make_timeline(lifetimes);
  stack(timeline, lifetimes.first(stacked_count));
  const auto with_waste = [&](std::size_t percent) {
    return Bytes{timeline.live_max} + std::max(negligible, Bytes{timeline.live_max / 100 * percent});
  };
  std::optional<Placement> best;
  for (const Priority priority : priorities) {
    std::ranges::stable_sort(timeline.blocks, std::greater{}, priority);
    Placement placement = place_and_turn(timeline, lifetimes.size(), with_waste(3));
    if (!best || placement.total < best->total) best = std::move(placement);
    if (best->total <= with_waste(7) || timeline.blocks.size() > retried_blocks_max) break;
  }
  if (best->total <= with_waste(7)) return *std::move(best);
  const Bytes good_enough = with_waste(5);
  const std::size_t blocks = timeline.blocks.size();
  best =
      place_by_reweighting(timeline, *std::move(best), good_enough, affordable_tries(Search::quick, blocks));
  if (search == Search::quick) return *std::move(best);
  // A skyline has no place for blocks whose offsets are fixed.
  if (stacked_count == 0) best = place_by_pressure(timeline, *std::move(best), good_enough);
  return place_by_reweighting(timeline, *std::move(best), good_enough, affordable_tries(search, blocks));
}

}  // namespace troupe::memory
