#include "memory/spare_thread.h"

#include <gmock/gmock.h>

#include <thread>
#include <vector>

namespace troupe::memory {
namespace {

TEST(SpareThread, LeavesEachItemToExactlyOneThread) {
  constexpr int rounds = 300;
  SpareThread spare;
  const auto work = [&] {
    std::vector<int> counts(37);
    for (int round = 0; round < rounds; ++round) {
      spare.share(std::ssize(counts), [&](std::int64_t first, std::int64_t end, bool /*is_spare*/) {
        for (; first < end; ++first) ++counts[first];
        std::this_thread::yield();
      });
    }
    EXPECT_THAT(counts, testing::Each(rounds));
  };
  const std::jthread serving{[&] { spare.serve(); }};
  const std::jthread other{work};
  work();
  spare.dismiss();
  work();
}

TEST(SpareThread, ComputesAsTheBusyThreadWouldAndThenAsBefore) {
  SpareThread spare;
  const std::jthread serving{[&] {
    std::fesetround(FE_UPWARD);
    spare.serve();
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
  }};
  while (!spare.is_free()) std::this_thread::yield();
  std::atomic<bool> has_joined = false;
  spare.share(2, [&](std::int64_t /*first*/, std::int64_t /*end*/, bool is_spare) {
    EXPECT_EQ(std::fegetround(), FE_TONEAREST);
    if (is_spare) has_joined = true;
    while (!has_joined) std::this_thread::yield();
  });
  spare.dismiss();
}

}  // namespace
}  // namespace troupe::memory
