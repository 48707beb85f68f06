#include <gmock/gmock.h>

#include <future>
#include <set>
#include <thread>

#include "actors/slots.h"
#include "support/simulation.h"
#include "support/throws.h"

namespace troupe::actors {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using Log = std::vector<std::string>;

struct Note {
  std::string text;
  Completion completion;
};

struct Alarm {
  Duration delay;
};

/// Logs its notes, and throws at one that says so.
class Scribe final : public Actor<Note, Alarm> {
 public:
  Scribe(const std::string& name, Dispatcher& dispatcher, Log& log, std::size_t mailbox_size_max = 4096)
      : Actor({name, dispatcher,
               [&log](const std::exception_ptr& error) { log.push_back(message_of(error)); },
               mailbox_size_max}),
        log_(log) {}

 private:
  void receive(Note& note) override {
    if (note.text == "throw") fail("out of ink");
    log_.push_back(note.text);
  }

  void receive(Alarm& alarm) override { remind(alarm.delay, Note{"ring"}); }

  Log& log_;
};

Log interleave(std::uint64_t seed) {
  Simulation simulation{seed};
  Log log;
  const auto dispatcher = simulation.open("both");
  Scribe letters{"letters", *dispatcher, log};
  Scribe digits{"digits", *dispatcher, log};
  for (const char* text : {"a", "b", "c"}) letters.send(Note{text});
  for (const char* text : {"1", "2", "3"}) digits.address<Note>()({text});
  simulation.run_until_idle();
  return log;
}

TEST(Simulation, TriesEveryInterleavingThatKeepsEachMailboxInOrder) {
  std::set<Log> seen;
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    Log log = interleave(seed);
    ASSERT_EQ(log, interleave(seed));
    seen.insert(log);
    std::ranges::stable_partition(log, [](const std::string& text) { return text >= "a"; });
    ASSERT_THAT(log, ElementsAre("a", "b", "c", "1", "2", "3")) << "seed " << seed;
  }
  EXPECT_EQ(seen.size(), 20);  // 6 choose 3
}

TEST(Simulation, TimePassesOnlyWhenAdvanced) {
  Simulation simulation{1};
  Log log;
  const auto dispatcher = simulation.open("clock");
  Scribe scribe{"scribe", *dispatcher, log};
  scribe.send(Alarm{5s});
  simulation.run_until_idle();
  simulation.advance(4s);
  EXPECT_FALSE(simulation.step());
  simulation.advance(1s);
  EXPECT_TRUE(simulation.step());
  EXPECT_THAT(log, ElementsAre("ring"));
}

TEST(Actor, ReportsAnErrorBeforeItsCompletionAndLivesOn) {
  Simulation simulation{1};
  Log log;
  const auto dispatcher = simulation.open("desk");
  Scribe scribe{"scribe", *dispatcher, log};
  scribe.send(Note{"throw", make_completion([&] { log.emplace_back("receipt"); })});
  scribe.send(Note{"next"});
  simulation.run_until_idle();
  EXPECT_THAT(log, ElementsAre("scribe: out of ink", "receipt", "next"));
}

TEST(Actor, AFullMailboxThrowsAndLosesNothing) {
  Simulation simulation{1};
  Log log;
  const auto dispatcher = simulation.open("desk");
  Scribe scribe{"scribe", *dispatcher, log, 2};
  scribe.send(Note{"a"});
  scribe.send(Note{"b"});
  EXPECT_ERROR("the mailbox of scribe is full", scribe.send(Note{"c"}));
  simulation.step();
  scribe.send(Note{"d"});
  simulation.run_until_idle();
  EXPECT_THAT(log, ElementsAre("a", "b", "d"));
}

TEST(Threads, SlotsKeepManySendersWithinASmallMailbox) {
  constexpr int note_count = 2000;
  Slots slots{4};
  Log log;
  auto dispatcher = threads().open("desk");
  Scribe scribe{"scribe", *dispatcher, log, 4};
  {
    std::vector<std::jthread> senders;
    for (const char* name : {"a", "b", "c"}) {
      senders.emplace_back([&, name] {
        for (int index = 0; index < note_count; ++index) scribe.send(Note{name, slots.take()});
      });
    }
  }
  const std::array all_are_back{slots.take(), slots.take(), slots.take(), slots.take()};
  dispatcher.reset();
  for (const char* name : {"a", "b", "c"}) EXPECT_EQ(std::ranges::count(log, name), note_count);
}

TEST(Threads, StoppingDropsTimersThatAreNotDue) {
  Log log;
  auto dispatcher = threads().open("desk");
  Scribe scribe{"scribe", *dispatcher, log};
  scribe.send(Alarm{1h});
  std::promise<void> rang;
  dispatcher->post_after(1ms, [&] { rang.set_value(); });
  rang.get_future().wait();
  dispatcher.reset();
  EXPECT_THAT(log, ElementsAre());
}

TEST(Slots, BorrowingIsBoundedToo) {
  Slots slots{1};
  const Completion taken = slots.take();
  Completion borrowed = slots.borrow();
  EXPECT_ERROR("cannot wait for room", slots.borrow());
  borrowed.reset();
  EXPECT_NO_THROW(slots.borrow());
}

}  // namespace
}  // namespace troupe::actors
