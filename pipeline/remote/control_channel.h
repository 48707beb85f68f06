#pragma once

#include "links/exchange.h"
#include "pipeline/remote/control.h"

namespace troupe::pipeline {

/// One pipeline's messages, which pass between rank 0 and each other rank, and its one failure. Any thread
/// may call it.
class ControlChannel : Immovable {
 public:
  struct Received {
    int sender = 0;
    control::Message message;
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  };

  explicit ControlChannel(std::shared_ptr<links::ProgressThread> progress_thread);

  /// Sends `leave`, and after that nothing. From a rank that has left without one, the reader gets one all
  /// the same.
  void close();
  ~ControlChannel() { close(); }

  const links::Topology& topology() const { return exchange_->progress_thread().topology(); }
  const std::shared_ptr<links::Exchange>& exchange() const { return exchange_; }

  /// The ranks that this one writes to.
  const std::vector<int>& correspondents() const { return correspondents_; }

  void post(int rank, control::Message message) const;
  void post_all(const control::Body& body) const;

  /// Gives nothing if the time has passed, or a stop is requested.
  std::optional<Received> take(const std::stop_token& stop = {},
                               std::chrono::milliseconds patience = std::chrono::hours{1});

  /// The first error counts, and reaches every rank. The supervisor hears of it before any transfer is cut
  /// short, so no result can come of one that was.
  void fail(const std::exception_ptr& error);
  void throw_if_failed() const;

  /// It hears of an earlier failure at once.
  void set_supervisor(actors::Supervisor supervisor);

 private:
  links::Channel channel(int rank) const { return exchange_->channel(rank, links::Exchange::Topic::control); }
  void listen(int rank);
  void deliver(Received received);

  std::shared_ptr<links::Exchange> exchange_;
  std::vector<int> correspondents_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Received> inbox_;
  std::size_t leave_count_ = 0;
  bool is_closing_ = false;
  std::exception_ptr failure_;
  actors::Supervisor supervisor_;
};

}  // namespace troupe::pipeline
