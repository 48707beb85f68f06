#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "links/transport.h"

namespace troupe::links {

/// The one thread that talks to other processes. Any thread may call it, and no call waits. A channel is
/// first in, first out. Callbacks run on the progress thread, so they neither wait nor throw.
class ProgressThread : Immovable {
 public:
  using Opener = std::function<std::unique_ptr<Transport>()>;

  /// Called exactly once, when the memory is no longer in use.
  using Done = std::function<void(bool delivered)>;

  /// Says where a message of this size goes. Null turns it away.
  using Room = std::function<std::byte*(std::size_t size)>;

  /// Opens the transport on its thread, and waits for that.
  explicit ProgressThread(const Opener& open);

  /// Tells the others, whose receives from this rank then fail, and waits until they have all left too.
  ~ProgressThread();

  const Topology& topology() const { return topology_; }

  /// The first of `count` new tags. All ranks must ask in the same order.
  int reserve_tags(int count) { return next_tag_.fetch_add(count); }

  void send(Channel channel, std::span<const std::byte> bytes, Done done);
  void receive(Channel channel, Room room, Done done);

  /// For good: nothing more is sent or received with this tag. What others send is taken and dropped, since
  /// MPI cannot withdraw a send.
  void close(int tag);

  /// Some rank no longer answers, so the destructor will not wait for the others.
  void abandon() { is_abandoned_ = true; }

  /// As well as that, it ends every transfer, now and later, and makes no more calls of MPI.
  void cut_off();

  bool is_abandoned() const { return is_abandoned_; }

  /// Rank 0 and each other rank send each other heartbeats. One that hears nothing for this long cuts itself
  /// off.
  void limit_silence(std::chrono::duration<double> limit) { silence_max_ = limit.count(); }

  /// Why it has, if it has.
  std::optional<std::string> silence() const;

 private:
  struct Receiver {
    Room room;
    Done done;
  };

  /// One of the two is empty.
  struct Queue {
    std::deque<Transport::Arrival> arrivals;
    std::deque<Receiver> receivers;
  };

  void post(std::function<void()> task);
  void work();
  bool run_tasks(std::chrono::nanoseconds patience);
  bool poll();
  void beat();
  std::chrono::nanoseconds patience(std::chrono::nanoseconds idle) const;

  bool is_closed(int tag) const { return is_leaving_ || !transport_ || closed_.contains(tag); }
  Transport::Ticket track(Done done);
  void accept(const Transport::Arrival& arrival, Receiver receiver);
  void settle(Channel channel, Queue& queue);
  void settle_all();
  void break_down();

  Topology topology_;
  std::atomic<int> next_tag_ = 2;
  std::atomic<double> silence_max_ = 300;  ///< In seconds.
  std::atomic<int> silent_rank_ = -1;
  std::atomic<bool> is_abandoned_ = false;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;

  // These belong to the thread.
  std::unique_ptr<Transport> transport_;  ///< Null once it has failed.
  std::map<Channel, Queue> queues_;
  std::map<Transport::Ticket, Done> under_way_;
  Transport::Ticket next_ticket_ = 0;
  std::size_t receiving_count_ = 0;
  std::set<int> closed_;
  std::set<int> departed_;
  std::map<int, int>
      missed_beats_;       ///< By rank. They are counted, so a rank that was itself stopped blames none.
  std::set<int> beating_;  ///< The ranks that have not taken the last heartbeat.
  bool is_leaving_ = false;

  std::jthread thread_;
};

}  // namespace troupe::links
