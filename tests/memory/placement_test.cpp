#include "memory/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>

#include "memory/backend.h"
#include "troupe/error.h"

namespace troupe::memory {
namespace {

/// Checks a placement against the definitions, pair by pair.
void expect_sound(const std::vector<Lifetime>& blocks, const Placement& placement) {
  ASSERT_EQ(placement.offsets.size(), blocks.size());
  const auto end_of = [&](std::size_t block) {
    return placement.offsets[block] + aligned(blocks[block].size);
  };
  Bytes live_max;
  Bytes top;
  for (std::size_t one = 0; one < blocks.size(); ++one) {
    ASSERT_EQ(placement.offsets[one].count() % alignment, 0);
    Bytes live;
    for (std::size_t other = 0; other < blocks.size(); ++other) {
      if (blocks[other].first > blocks[one].first || blocks[other].last < blocks[one].first) continue;
      live += aligned(blocks[other].size);
      const bool apart =
          std::min(end_of(one), end_of(other)) <= std::max(placement.offsets[one], placement.offsets[other]);
      ASSERT_TRUE(apart || one == other) << "blocks " << one << " and " << other << " share bytes";
    }
    live_max = std::max(live_max, live);
    top = std::max(top, end_of(one));
  }
  EXPECT_EQ(placement.live_max.count(), live_max.count());
  EXPECT_EQ(placement.total.count(), top.count());
}

/// One stage under 1F1B: a forward keeps about half of its values for its backward, among short-lived ones.
std::vector<Lifetime> training_blocks(unsigned seed, int nodes, int micro_batches, int in_flight) {
  std::mt19937 random{seed};
  constexpr std::array sizes{1_KiB,  3_KiB,   96_KiB,  96_KiB,  96_KiB,
                             96_KiB, 192_KiB, 288_KiB, 384_KiB, 384_KiB};
  struct Value {
    Bytes size;
    bool kept;
    std::int64_t reach;
  };
  std::vector<Value> values(nodes);
  for (Value& value : values) {
    value = {sizes.at(random() % sizes.size()), random() % 2 == 0, random() % 4 == 0 ? 6 : 1};
  }

  std::vector<Lifetime> blocks;
  std::vector<std::size_t> forwards;
  std::int64_t time = 0;
  const auto make = [&](const Value& value) {
    blocks.push_back({value.size, time, time + value.reach}), ++time;
  };
  for (int turn = 0; turn < micro_batches + in_flight - 1; ++turn) {
    forwards.push_back(blocks.size());
    if (turn < micro_batches) std::ranges::for_each(values, make);
    if (turn < in_flight - 1) continue;
    for (int node = nodes; node-- > 0; make(values[node])) {
      if (values[node].kept) blocks[forwards[turn - in_flight + 1] + node].last = time;
    }
  }
  return blocks;
}

double overhead(const Placement& placement) {
  return static_cast<double>(placement.total.count()) / static_cast<double>(placement.live_max.count()) - 1;
}

TEST(Placement, ReusesMemoryOnlyAfterTheLastUse) {
  EXPECT_EQ(place(std::vector<Lifetime>{{1_KiB, 0, 1}, {1_KiB, 2, 3}}).total, 1_KiB);
  EXPECT_EQ(place(std::vector<Lifetime>{{1_KiB, 0, 2}, {1_KiB, 2, 3}}).total, 2_KiB);
}

TEST(Placement, TakesNoBlocksEmptyBlocksAndEndlessLifetimes) {
  using Limits = std::numeric_limits<std::int64_t>;
  for (const auto& blocks : std::vector<std::vector<Lifetime>>{{},
                                                               {{Bytes{}, 0, 5}},
                                                               {{Bytes{1}, Limits::min(), Limits::max()},
                                                                {Bytes{257}, Limits::min(), -1},
                                                                {1_KiB, 0, Limits::max()}}}) {
    expect_sound(blocks, place(blocks));
  }
  EXPECT_THROW(place(std::vector<Lifetime>{{1_KiB, 2, 1}}), Error);
}

TEST(Placement, KeepsRandomLiveBlocksApart) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random{seed};
    const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
    std::vector<Lifetime> blocks(1 + seed);
    for (Lifetime& block : blocks) {
      block.size = Bytes{random() % (seed % 2 == 0 ? 600 : 100'000)};
      block.first = below(50) - 10;
      block.last = block.first + below(below(5) == 0 ? 50 : 3);
    }
    const Placement placement = place(blocks);
    expect_sound(blocks, placement);
    EXPECT_EQ(placement.offsets, place(blocks).offsets);

    const std::size_t stacked_count = std::min<std::size_t>(seed % 5, blocks.size());
    const Placement stacked = place(blocks, stacked_count);
    expect_sound(blocks, stacked);
    Bytes end;
    for (std::size_t index = 0; index < stacked_count; end += aligned(blocks[index++].size))
      EXPECT_EQ(stacked.offsets[index], blocks[index].size == Bytes{} ? Bytes{} : end);
  }
}

TEST(Placement, WastesLittleOnTraining) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const std::vector<Lifetime> blocks = training_blocks(seed, 60, 8, 1 << (seed % 4));
    const Placement placement = place(blocks);
    expect_sound(blocks, placement);
    EXPECT_LT(overhead(placement), 0.05) << "seed " << seed;
  }
}

TEST(Placement, SearchesOnWhereAFewLargeBlocksDefeatEveryFixedOrder) {
  int improved = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random{seed};
    std::vector<Lifetime> blocks(100);
    for (std::int64_t time = 0; Lifetime & block : blocks) {
      block = {1_KiB * (1 + random() % 64), time, time + static_cast<std::int64_t>(random() % 8)};
      ++time;
    }
    const Placement thorough = place(blocks, 0, Search::thorough);
    expect_sound(blocks, thorough);
    EXPECT_EQ(thorough.offsets, place(blocks, 0, Search::thorough).offsets);
    EXPECT_LT(overhead(thorough), 0.1);
    const Bytes quick = place(blocks).total;
    EXPECT_LE(thorough.total, quick);
    improved += thorough.total < quick ? 1 : 0;
  }
  EXPECT_GT(improved, 0);
}

TEST(Placement, WastesLittleOnALongProgram) {
  EXPECT_LT(overhead(place(training_blocks(0, 800, 32, 4))), 0.05);
}

}  // namespace
}  // namespace troupe::memory
