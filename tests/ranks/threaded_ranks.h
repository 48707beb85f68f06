#pragma once

#include <future>

#include "pipeline/remote/rank_group.h"

// Ranks as threads of one process, so that the sanitizers and the CUDA test double see all of them.
namespace troupe::pipeline {

/// MPI at its worst: no send finishes before its receive. Two ranks share each machine.
class ThreadedTransport final : public links::Transport {
 public:
  struct World {
    explicit World(int count) : arrivals(count), finished(count) {}

    std::mutex mutex;
    std::vector<std::deque<Arrival>> arrivals;
    std::vector<std::vector<Ticket>> finished;
  };

  ThreadedTransport(World& world, int rank) : world_(world), rank_(rank) {}

  links::Topology topology() const override {
    links::Topology topology{rank_};
    while (topology.machines.size() < world_.arrivals.size())
      topology.machines.push_back(topology.count() / 2);
    return topology;
  }

  void send(links::Channel channel, std::span<const std::byte> bytes, Ticket sent) override {
    const std::lock_guard lock{world_.mutex};
    world_.arrivals[channel.peer].push_back(
        {{rank_, channel.tag},
         bytes.size(),
         [=, &world = world_, sender = rank_](std::byte* room, Ticket received) {
           const std::lock_guard receiving{world.mutex};
           std::ranges::copy(bytes, room);
           world.finished[sender].push_back(sent);
           world.finished[channel.peer].push_back(received);
         }});
  }

  std::optional<Arrival> probe() override {
    const std::lock_guard lock{world_.mutex};
    std::deque<Arrival>& own = world_.arrivals[rank_];
    if (own.empty()) return std::nullopt;
    Arrival first = std::move(own.front());
    own.pop_front();
    return first;
  }

  std::vector<Ticket> progress() override {
    const std::lock_guard lock{world_.mutex};
    return std::exchange(world_.finished[rank_], {});
  }

  void leave() override {}

 private:
  World& world_;
  int rank_;
};

/// Calls `work` for each rank, and rank 0's on this thread.
inline void on_ranks(int count, const std::function<void(RankGroup&, int rank)>& work) {
  ThreadedTransport::World world{count};
  const auto play = [&](int rank) {
    RankGroup group{std::make_shared<links::ProgressThread>(
        [&] { return std::make_unique<ThreadedTransport>(world, rank); })};
    work(group, rank);
  };
  std::vector<std::future<void>> others;
  for (int rank = 1; rank < count; ++rank) others.push_back(std::async(std::launch::async, play, rank));
  play(0);
  for (std::future<void>& other : others) other.get();
}

/// Rank 0 calls `lead`, and the others play the setup.
inline void leading(std::size_t count, const FollowerSetup& setup,
                    const std::function<void(const std::shared_ptr<Peers>&)>& lead) {
  on_ranks(static_cast<int>(count), [&](RankGroup& group, int rank) {
    group.agree({});
    rank == 0 ? lead(group.peers(std::chrono::minutes{1})) : group.follow(setup);
  });
}

}  // namespace troupe::pipeline
