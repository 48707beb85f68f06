#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <random>
#include <stop_token>
#include <vector>

#include "actors/dispatcher.h"

namespace troupe::actors {

/// Runs all of its dispatchers' tasks on the thread that steps it, in an order drawn from a seed, by a clock
/// that moves only when told to. Tests use it to try orders that threads would rarely give.
class Simulation final : public Runtime {
 public:
  explicit Simulation(std::uint64_t seed) : random_(seed) {}

  std::unique_ptr<Dispatcher> open(const std::string& name) override;

  /// Runs one task that is due. Returns whether there was one.
  bool step();
  void run_until_idle();
  void advance(Duration duration);

  /// Steps, with the clock following real time, for actors that also hear from other threads.
  void run(const std::stop_token& stop);

 private:
  class Member;

  struct Entry {
    const Member* member = nullptr;
    Duration due{};
    Dispatcher::Task task;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::mt19937_64 random_;
  Duration now_{};
  std::vector<Entry> entries_;
  const Member* running_ = nullptr;
};

}  // namespace troupe::actors
