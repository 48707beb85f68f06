#pragma once

#include <array>
#include <variant>

#include "actors/actor.h"
#include "memory/arena.h"
#include "pipeline/runtime/device/network.h"
#include "pipeline/runtime/device/stream_queue.h"
#include "pipeline/runtime/device/work_cache.h"

namespace troupe::pipeline {

/// What a worker is doing, for telling a stall from slow work.
struct Progress {
  int worker = 0;
  std::uint64_t finished_count = 0;
  std::string doing;
};

namespace device_messages {

/// Opens the device, sizes its arenas, and gives it its links.
struct Configure {
  std::vector<memory::Footprint> arenas;  ///< By rank.
  std::shared_ptr<const Network> network;
  Traffic traffic;
  actors::Completion completion;
};

struct Connect {
  actors::Completion completion;
};

struct Disconnect {
  actors::Completion completion;
};

/// Drops all work, present and future, and waits for the streams.
struct Abort {
  actors::Completion completion;
};

struct Close {
  actors::Completion completion;
};

struct Issue {
  Works works;
};

struct Probe {
  actors::Address<Progress> reply;
};

struct Poll {};

}  // namespace device_messages

/// Owns a worker's memory and streams, and issues its work in the global order, whatever order it arrives in.
class DeviceActor final
    : public actors::Actor<device_messages::Configure, device_messages::Connect, device_messages::Disconnect,
                           device_messages::Abort, device_messages::Close, device_messages::Issue,
                           device_messages::Probe, device_messages::Poll> {
 public:
  /// The memory of one entry of the device list.
  struct Share {
    Share(memory::Backend& backend, Bytes capacity) : accountant(capacity), allocator(backend, accountant) {}

    memory::Accountant accountant;
    memory::Arena allocator;
    memory::Footprint arena_footprint;
    memory::Buffer arena;
  };

  /// What the stages of this worker work with. It never leaves the worker's thread.
  struct Resources {
    Resources(const Device& device, const std::string& name, bool computes);

    std::unique_ptr<memory::Backend> backend;
    std::map<int, Share> shares;  ///< By rank.
    StreamQueue compute;          ///< The caller computes nothing, and sends on it.
    StreamQueue transfer;
    std::unique_ptr<kernels::Library> library;
  };

  DeviceActor(const actors::Context& context, const Plan& plan, const WorkerMap& worker_map, int worker)
      : Actor(context),
        supervisor_(context.supervisor),
        plan_(plan),
        worker_map_(worker_map),
        worker_(worker) {}

  /// For actors on the same dispatcher, between Configure and Close.
  Resources& resources() { return *resources_; }
  WorkCache& work_cache() { return work_cache_; }
  void enter() override;

 private:
  void receive(device_messages::Configure& configure) override;
  void receive(device_messages::Connect& connect) override;
  void receive(device_messages::Disconnect& disconnect) override;
  void receive(device_messages::Abort& abort) override;
  void receive(device_messages::Close& close) override;
  void receive(device_messages::Issue& issue) override;
  void receive(device_messages::Probe& probe) override;
  void receive(device_messages::Poll& poll) override;

  void open();
  void advance();
  bool has_come(std::size_t place) const { return place < waiting_.size() && waiting_[place]; }
  bool issue_next();
  bool issue_single();
  bool issue_pair();
  bool enqueue(Work& work, StreamQueue& queue);
  void poll_later();

  bool is_caller() const { return worker_map_.is_caller(worker_); }
  bool is_gpu(int worker) const { return worker_map_.device(worker).kind == DeviceKind::cuda; }

  actors::Supervisor supervisor_;
  const Plan& plan_;
  const WorkerMap& worker_map_;
  int worker_;

  std::shared_ptr<const Network> network_;
  std::optional<Resources> resources_;
  WorkCache work_cache_;
  links::cuda::Clique* joined_ = nullptr;
  std::function<bool()> polled_call_;  ///< Called until it returns true.

  std::deque<std::shared_ptr<Work>> waiting_;  ///< By ticket from the next, and null until it has come.
  std::uint64_t next_ticket_ = 0;
  bool next_has_begun_ = false;
  std::uint64_t staged_until_ = 0;  ///< How much of the transfer stream's work includes all staged transfers.

  bool poll_is_due_ = false;
  int idle_poll_count_ = 0;
  bool aborted_ = false;
};

}  // namespace troupe::pipeline
