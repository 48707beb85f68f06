// The parts of rebalancing that need no thread and no device.

#include <random>

#include "pipeline/job/devices_file.h"
#include "pipeline/plan/migration_plan.h"
#include "pipeline/runtime/rebalancer.h"
#include "pipeline/schedule/generators.h"
#include "support/files.h"
#include "support/throws.h"

namespace troupe::pipeline {
namespace {

using namespace std::chrono_literals;

TEST(MigrationPlan, DevicesAreMatchedByNameAndThenByOrder) {
  EXPECT_EQ(match_devices(parse_devices("cuda:0,cpu,cuda:1,cpu"), parse_devices("cpu,cuda:1,cuda:2,cpu,cpu")),
            (std::vector<std::optional<int>>{1, 2, std::nullopt, 3, std::nullopt}));
}

/// Up to four devices, each of them full, and some tensors held twice or not at all.
StatePlacement random_placement(const std::vector<Bytes>& sizes, std::mt19937_64& random) {
  StatePlacement placement{std::vector<Device>(1 + random() % 4, {.capacity = Bytes{}})};
  for (graph::ParameterIndex index = 0; index < std::ssize(sizes); ++index) {
    for (int left = std::array{0, 1, 1, 1, 1, 1, 2, 3}[random() % 8]; left > 0; --left) {
      const auto rank = static_cast<int>(random() % placement.devices.size());
      placement.tensors.push_back({{.parameter = index}, rank, sizes[index]});
      *placement.devices[rank].capacity += sizes[index];
    }
  }
  return placement;
}

/// Follows the steps, and gives what each live copy holds. Host devices' places are their ranks.
std::map<int, StateKey> replay(const MigrationPlan& migration, const StatePlacement& before,
                               const StatePlacement& after) {
  const auto capacity_in = [](const StatePlacement& placement, int rank) {
    return rank < std::ssize(placement.devices) ? *placement.devices[rank].capacity : Bytes{};
  };
  std::map<int, StateKey> live;
  for (int copy = 0; const StatePlacement::Entry& tensor : before.tensors) live[copy++] = tensor.key;
  for (const auto& [destination, source, frees_source] : migration.steps) {
    const StateKey key = live.at(source);
    EXPECT_TRUE(!destination || live.emplace(*destination, key).second);
    std::map<int, Bytes> held;
    for (const auto& entry : live)
      held[migration.copies[entry.first].place] += migration.copies[entry.first].size;
    held.erase(static_cast<int>(migration.places.size()) - 1);
    for (const auto& [rank, bytes] : held)
      EXPECT_LE(bytes, std::max(capacity_in(before, rank), capacity_in(after, rank)));
    if (frees_source) live.erase(source);
  }
  return live;
}

TEST(MigrationPlan, DeliversEveryTensorWithinCapacityAndCopiesOnlyWhatMoves) {
  int parked_count = 0;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    std::vector<Bytes> sizes(1 + random() % 12);
    for (Bytes& size : sizes) size = Bytes{random() % 100};
    const StatePlacement before = random_placement(sizes, random);
    const StatePlacement after = random_placement(sizes, random);
    const MigrationPlan migration = plan_migration(before, after);
    std::map<int, StateKey> live = replay(migration, before, after);

    std::multiset<std::pair<StateKey, int>> at_home;
    for (const StatePlacement::Entry& tensor : before.tensors) at_home.emplace(tensor.key, tensor.rank);
    Bytes moved;
    for (auto heir = migration.heirs.begin(); const auto& [key, rank, size, used] : after.tensors) {
      const std::optional<int> copy = *heir++;
      ASSERT_EQ(copy.has_value(), std::ranges::count(before.tensors, key, &StatePlacement::Entry::key) > 0);
      if (!copy) continue;
      EXPECT_EQ(live.at(*copy), key);
      live.erase(*copy);
      EXPECT_EQ(migration.copies[*copy].place, rank);
      const bool stays = !at_home.extract({key, rank}).empty();
      EXPECT_EQ(*copy < std::ssize(before.tensors), stays);
      if (!stays) moved += size;
    }
    EXPECT_TRUE(live.empty());
    EXPECT_EQ(migration.moved, moved);
    parked_count += static_cast<int>(
        std::ranges::count(migration.copies, std::ssize(migration.places) - 1, &MigrationPlan::Copy::place));
  }
  EXPECT_GT(parked_count, 0);
}

/// Two devices share 100 layers, each of which is planned to take 10 ms.
class TwoDevices final : public Rebalancer::Subject {
 public:
  TwoDevices() {
    start({parse_devices("cpu@1MiB,cpu@1MiB"), inference_schedule({0, 1}, 1), {{0}, {50}}, {1, 1}});
  }

  /// One step, in which the devices take so many times as long as they should.
  void step(double first, double second) {
    for (StageReport& report : statistics_.stages) {
      const double nominal = layers_of(*statistics_.plan, report.stage) / 100;
      report.busy +=
          std::chrono::duration_cast<actors::Duration>(1s * nominal * (report.stage == 0 ? first : second));
      report.planned_seconds += nominal * statistics_.plan->slowdowns[report.stage];
    }
    rebalancer_.review(statistics_);
  }

  int cut() const { return statistics_.plan->stages[1].first_node; }
  std::size_t move_count() const { return statistics_.rebalances.size(); }

  int proposal_count = 0;
  bool cut_is_fixed = false;

 private:
  static double layers_of(const Plan& plan, int stage) {
    return stage == 0 ? plan.stages[1].first_node : 100 - plan.stages[1].first_node;
  }

  void start(Plan plan) {
    statistics_.plan = std::make_shared<const Plan>(std::move(plan));
    statistics_.stages = {{.stage = 0}, {.stage = 1}};
  }

  Fit present() const override { return {*statistics_.plan}; }

  Rebalancer::Proposal propose(const Allotment& allotment) override {
    const std::vector<double>& slowdowns = allotment.slowdowns;
    ++proposal_count;
    Plan plan = *statistics_.plan;
    plan.slowdowns = slowdowns;
    if (!cut_is_fixed)
      plan.stages[1].first_node =
          static_cast<int>(std::lround(100 * slowdowns[1] / (slowdowns[0] + slowdowns[1])));
    return {plan, [this, plan](const Trigger& /*trigger*/) {
              start(plan);
              statistics_.rebalances.emplace_back();
            }};
  }

  double predict_seconds(const Plan& plan) const override {
    return std::max(layers_of(plan, 0) * plan.slowdowns[0], layers_of(plan, 1) * plan.slowdowns[1]);
  }

  Statistics statistics_;
  Rebalancer rebalancer_{*this, 10s};
};

TEST(Slowdown, WorkMovesOffADeviceAtHalfSpeedAndBackWhenItRecovers) {
  TwoDevices pipeline;
  for (int step = 0; step < 8; ++step) pipeline.step(1, 2);
  EXPECT_EQ(pipeline.move_count(), 0);
  for (int step = 0; step < 500; ++step) pipeline.step(1, 2);
  EXPECT_EQ(pipeline.cut(), 67);
  for (int step = 0; step < 500; ++step) pipeline.step(1, 1);
  EXPECT_EQ(pipeline.cut(), 50);
  EXPECT_EQ(pipeline.move_count(), 2);
}

TEST(Slowdown, NoiseHiccupsAndASlowdownOfAllMoveNothing) {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    std::mt19937_64 random{seed};
    std::uniform_real_distribution noise{0.7, 1.3};
    TwoDevices pipeline;
    for (int step = 0; step < 5000; ++step) {
      const double all = step < 2500 ? 1 : 1.5;
      const double hiccup = step % 200 == 0 ? 100 : 1;
      pipeline.step(all * noise(random), all * hiccup * noise(random));
    }
    EXPECT_EQ(pipeline.proposal_count, 0);
  }
}

TEST(Slowdown, ADeviceWhoseSpeedComesAndGoesIsSoonLeftAlone) {
  TwoDevices pipeline;
  const auto flap = [&] {
    for (int step = 0; step < 2000; ++step) pipeline.step(1, step / 40 % 2 == 0 ? 2 : 1);
    return pipeline.move_count();
  };
  const std::size_t early_count = flap();
  EXPECT_LE(early_count, 5);
  EXPECT_EQ(flap(), early_count);
}

TEST(Slowdown, WhatCannotBeHelpedIsPlannedForOnce) {
  TwoDevices pipeline;
  pipeline.cut_is_fixed = true;
  for (int step = 0; step < 500; ++step) pipeline.step(1, 2);
  EXPECT_EQ(pipeline.proposal_count, 1);
  EXPECT_EQ(pipeline.move_count(), 0);

  pipeline.cut_is_fixed = false;
  for (int step = 0; step < 20; ++step) pipeline.step(1, 4);
  EXPECT_EQ(pipeline.cut(), 80);
}

class FollowingAFile : public ::testing::Test {
 protected:
  void look_after(std::chrono::milliseconds delay) {
    file_.look(
        [this](const std::vector<Device>& devices) {
          lists_.push_back(devices);
          if (devices.size() > 3) refuse("too many");
        },
        now_ += delay);
  }

  void save(std::string_view text) {
    folder_.write("devices", text);
    for (int look = 0; look < 3; ++look) look_after(1s);
  }

  TemporaryFolder folder_;
  DevicesFile file_{folder_.write("devices", "cpu@1GiB,cpu")};
  DevicesFile::Clock::time_point now_;
  std::vector<std::vector<Device>> lists_;
};

TEST_F(FollowingAFile, OnlyANewListCountsHoweverItIsSaved) {
  save("\xEF\xBB\xBF# The same\r\ncpu@1GiB\r\n cpu \r\n");
  save("\xEF\xBB\xBF# Another\r\ncuda:1\r\n");
  EXPECT_EQ(lists_, std::vector<std::vector<Device>>{parse_devices("cuda:1")});
}

TEST_F(FollowingAFile, AListThatIsStillBeingWrittenIsNotTaken) {
  const std::string text = "cpu@2GiB,cpu@1GiB,cpu";
  for (std::size_t length = 0; length <= text.size(); ++length) {
    folder_.write("devices", text.substr(0, length));
    look_after(10ms);
    look_after(10ms);
  }
  look_after(1s);
  EXPECT_EQ(lists_, std::vector<std::vector<Device>>{parse_devices(text)});
}

TEST_F(FollowingAFile, ABadMissingOrRefusedListChangesNothingAndIsTriedOnce) {
  save("");
  save("cpu,gpu");
  std::filesystem::remove(folder_ / "devices");
  look_after(1s);
  look_after(1s);
  EXPECT_TRUE(lists_.empty());
  save("cpu,cpu,cpu,cpu");
  save("cpu");
  EXPECT_EQ(lists_, (std::vector{parse_devices("cpu,cpu,cpu,cpu"), parse_devices("cpu")}));
}

}  // namespace
}  // namespace troupe::pipeline
