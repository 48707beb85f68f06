#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "memory/backend.h"
#include "pipeline/runtime/device/work.h"
#include "trace/range.h"

namespace troupe::pipeline {

/// For each byte of memory, the latest place in a stream that touched it.
class Touches {
 public:
  void record(std::span<const std::byte> bytes, std::uint64_t position);

  /// 0 if none did.
  std::uint64_t latest(std::span<const std::byte> bytes) const;

 private:
  /// It holds from its address to that of the next.
  struct Run {
    std::uintptr_t address = 0;
    std::uint64_t position = 0;
  };

  std::vector<Run> runs_{Run{}};
};

/// One of a worker's two streams. Work on both is issued in one sequence, and waits for the other stream only
/// where they touch the same memory. The result is that of running the sequence in order.
class StreamQueue : Immovable {
 public:
  StreamQueue(memory::Backend& backend, const std::string& name)
      : has_own_clock_(backend.device().kind != DeviceKind::host), stream_(backend.make_stream(name)) {}

  memory::Stream& stream() const { return *stream_; }

  /// What is enqueued between these two is one piece of work.
  void begin(std::shared_ptr<Work> given, const StreamQueue& other);
  void end();

  std::uint64_t begun_count() const { return forgotten_count_ + works_.size(); }
  std::uint64_t finished_count() const { return finished_count_; }

  /// What it is doing or waiting to do.
  std::optional<std::string> oldest_unfinished();

 private:
  void wait_for(memory::Event event, const Command& command);
  void open_range(const Command& command, bool is_wait);
  void close_range();
  void finish(Work& work, Interval interval);
  void forget_finished();

  bool has_own_clock_;
  Touches reads_;
  Touches writes_;
  std::uint64_t awaited_ = 0;                ///< How far it has waited for the other stream.
  bool annotated_ = false;                   ///< Of the work in hand.
  std::shared_ptr<Interval> timed_;          ///< Of the work in hand, if the device times it.
  std::deque<std::shared_ptr<Work>> works_;  ///< Freeing them is cheapest on the thread that made them.
  std::uint64_t forgotten_count_ = 0;

  // These belong to the stream's tasks.
  std::optional<trace::Range> range_;
  std::chrono::steady_clock::time_point started_;
  std::atomic<std::uint64_t> finished_count_ = 0;

  std::unique_ptr<memory::Stream> stream_;
};

}  // namespace troupe::pipeline
