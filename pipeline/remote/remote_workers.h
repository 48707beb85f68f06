#pragma once

#include "pipeline/remote/control_channel.h"
#include "pipeline/remote/rank_inventory.h"
#include "pipeline/runtime/workers.h"

namespace troupe::pipeline {

/// Turns the scheduler's messages into RPCs for the other ranks. It keeps each message, and with it any
/// completion, until the rank has done with it.
class RemoteWorkers final : public Peers {
 public:
  /// From now on it reads the channel.
  RemoteWorkers(std::shared_ptr<ControlChannel> channel, RankInventory inventory)
      : channel_(std::move(channel)), inventory_(std::move(inventory)) {}

  bool is_asked_to_stop() const { return is_asked_to_stop_; }

  const std::shared_ptr<links::Exchange>& exchange() const override { return channel_->exchange(); }
  std::vector<Device> resolve(std::vector<Device> devices, std::span<const Bytes> held) override;
  void attach(actors::Supervisor supervisor, std::shared_ptr<Observer> observer) override;
  void detach() override;
  void send(WorkerMessage message) override;
  void abort(const std::exception_ptr& error) override { channel_->fail(error); }

 private:
  /// Hears the replies to an RPC, on the reader's thread.
  using ReplyHandler = std::function<void(const ControlChannel::Received&)>;

  void ask(int rank, control::Body body, ReplyHandler handler);
  void ask_all(const control::Body& body, const ReplyHandler& handler);
  void read_messages(const std::stop_token& stop);
  void hear(const ControlChannel::Received& received);

  void forward(const Signal& signal);
  void forward(const worker_messages::Start& start);
  void forward(const device_messages::Configure& configure);
  void forward(const stage_messages::Load& load);
  void forward(worker_messages::Run& run);
  void forward(const stage_messages::Download& download);
  void forward(const worker_messages::Migrate& migration) { channel_->post_all(migration); }
  void forward_batch(int stage, std::span<const Command> commands);
  void record(int sender, Span span) const;

  std::shared_ptr<ControlChannel> channel_;
  RankInventory inventory_;
  std::atomic<bool> is_asked_to_stop_ = false;

  // These belong to the scheduler's thread.
  std::shared_ptr<const Plan> plan_;
  std::map<SharedProgram, std::uint64_t> programs_;  ///< Those that are loaded, with their numbers.
  std::uint64_t next_program_ = 0;

  std::mutex mutex_;
  std::shared_ptr<Observer> observer_;
  std::map<std::pair<int, std::uint64_t>, ReplyHandler> rpcs_;  ///< By rank and number.
  std::uint64_t next_rpc_ = 1;
  std::set<int> departed_;
  std::map<int, actors::Duration> skews_;  ///< By rank on another machine: this clock less its own.

  std::jthread reader_{[this](const std::stop_token& stop) { read_messages(stop); }};
};

}  // namespace troupe::pipeline
