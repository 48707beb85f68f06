#include "pipeline/runtime/device/device_actor.h"

#include <thread>

#include "base/overloaded.h"
#include "memory/host_stream.h"

namespace troupe::pipeline {
namespace {

/// The worker at the other end, if the work is a transfer.
std::optional<int> peer_of(const Work& work) {
  if (const auto* send = std::get_if<Work::Send>(&work.action)) return send->worker;
  if (const auto* receive = std::get_if<Work::Receive>(&work.action)) return receive->worker;
  return std::nullopt;
}

}  // namespace

DeviceActor::Resources::Resources(const Device& device, const std::string& name, bool computes)
    : backend(memory::open_backend(device)),
      compute(*backend, name + (computes ? " compute" : " send")),
      transfer(*backend, name + (computes ? " transfer" : " receive")),
      library(computes ? kernels::open_library(*backend, compute.stream()) : nullptr) {}

void DeviceActor::enter() {
  if (resources_) resources_->backend->activate();
}

void DeviceActor::open() {
  resources_.emplace(worker_map_.device(worker_), name(), !is_caller());
  if (is_gpu(worker_)) return;
  // Nothing polls a host stream after its last work, whose batch would complete as if all had gone well.
  for (const StreamQueue* queue : {&resources_->compute, &resources_->transfer}) {
    static_cast<memory::HostStream&>(queue->stream())
        .tell_failures_to(
            [this](const std::exception_ptr& error) { supervisor_(with_context(error, name())); });
  }
}

void DeviceActor::receive(device_messages::Configure& configure) {
  if (!resources_) open();
  for (int rank = 0; rank < std::ssize(plan_.devices); ++rank) {
    if (worker_map_.of_rank(rank) != worker_) continue;
    Share& share = resources_->shares.try_emplace(rank, *resources_->backend, *plan_.devices[rank].capacity)
                       .first->second;
    if (share.arena_footprint == configure.arenas[rank]) continue;
    share.arena = {};
    share.arena = share.allocator.allocate(share.arena_footprint = configure.arenas[rank]);
  }
  network_ = configure.network;
  network_->reserve(worker_, *resources_->backend, configure.traffic);
}

void DeviceActor::receive(device_messages::Connect& connect) {
  links::cuda::Clique* clique = network_->clique_of(worker_);
  if (clique == nullptr) return;
  polled_call_ = [this, clique, completion = connect.completion] {
    if (!clique->connect(worker_, *resources_->backend, resources_->transfer.stream())) return false;
    joined_ = clique;
    return true;
  };
  advance();
}

void DeviceActor::receive(device_messages::Disconnect& disconnect) {
  if (network_) network_->release(worker_);
  if (joined_ == nullptr) return;
  polled_call_ = [this, clique = std::exchange(joined_, nullptr), completion = disconnect.completion] {
    return clique->disconnect(worker_);
  };
  advance();
}

void DeviceActor::receive(device_messages::Abort& /*abort*/) {
  aborted_ = true;
  polled_call_ = nullptr;
  joined_ = nullptr;
  waiting_.clear();
  work_cache_.clear();
  if (!network_) return;
  if (links::cuda::Clique* clique = network_->clique_of(worker_)) clique->abort(worker_);
  for (const StreamQueue* queue : {&resources_->compute, &resources_->transfer}) {
    try {
      queue->stream().synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the pipeline has failed already.
    }
  }
}

void DeviceActor::receive(device_messages::Close& /*close*/) {
  aborted_ = true;
  if (network_) network_->release(worker_);
  work_cache_.clear();
  resources_.reset();
  network_.reset();
}

void DeviceActor::receive(device_messages::Issue& issue) {
  if (aborted_) return work_cache_.clear();
  for (std::shared_ptr<Work>& work : issue.works) {
    const std::size_t place = work->command.ticket - next_ticket_;
    if (place >= waiting_.size()) waiting_.resize(place + 1);
    waiting_[place] = std::move(work);
  }
  advance();
}

void DeviceActor::receive(device_messages::Probe& probe) {
  if (aborted_ || !resources_) return;
  Progress progress{.worker = worker_};
  for (StreamQueue* queue : {&resources_->compute, &resources_->transfer}) {
    progress.finished_count += queue->finished_count();
    if (const auto label = queue->oldest_unfinished())
      progress.doing += (progress.doing.empty() ? "" : " and ") + *label;
  }
  probe.reply(std::move(progress));
}

void DeviceActor::receive(device_messages::Poll& /*poll*/) {
  poll_is_due_ = false;
  if (!aborted_) advance();
}

void DeviceActor::advance() {
  const auto poll_streams = [&] {
    const bool first_is_busy = resources_->compute.stream().poll();
    return resources_->transfer.stream().poll() || first_is_busy;
  };
  const std::uint64_t finished_before =
      resources_->compute.finished_count() + resources_->transfer.finished_count();
  if (joined_ != nullptr) joined_->check(worker_);
  if (polled_call_ && polled_call_()) polled_call_ = nullptr;
  // Launching a whole step takes long, and peers wait for what polling delivers.
  while (issue_next()) {
    if (is_gpu(worker_)) poll_streams();
  }
  const bool busy = poll_streams();
  const bool moved =
      resources_->compute.finished_count() + resources_->transfer.finished_count() != finished_before;
  idle_poll_count_ = moved ? 0 : idle_poll_count_ + 1;
  if (busy || polled_call_ || (is_gpu(worker_) && has_come(0))) poll_later();
}

void DeviceActor::poll_later() {
  using namespace std::chrono_literals;
  constexpr int eager_polls_max = 256;
  if (std::exchange(poll_is_due_, true)) return;
  if (idle_poll_count_ > eager_polls_max) {
    remind(20us, device_messages::Poll{});
  } else {
    std::this_thread::yield();
    send(device_messages::Poll{});
  }
}

bool DeviceActor::issue_next() {
  if (!has_come(0)) return false;
  const Work& work = *waiting_.front();
  const std::optional<int> peer = peer_of(work);
  const bool is_between_gpus = peer && peer != worker_ && is_gpu(worker_) && is_gpu(*peer);
  // A staged transfer ends only if this thread polls. Were a transfer between GPUs to go ahead, launches
  // could queue up behind it until they block the thread, while it in turn waits for the staged one.
  if (is_between_gpus && resources_->transfer.finished_count() < staged_until_) return false;
  const bool is_pair = peer == worker_ || (peer && work.command.transfer().starts_swap);
  if (!(is_pair ? has_come(1) && issue_pair() : issue_single())) return false;
  const int count = is_pair ? 2 : 1;
  waiting_.erase(waiting_.begin(), waiting_.begin() + count);
  next_ticket_ += count;
  next_has_begun_ = false;
  return true;
}

bool DeviceActor::issue_single() {
  Work& work = *waiting_.front();
  const std::optional<int> peer = peer_of(work);
  const bool on_first = is_caller() ? std::holds_alternative<Work::Send>(work.action) : !peer;
  StreamQueue& queue = on_first ? resources_->compute : resources_->transfer;
  if (!std::exchange(next_has_begun_, true))
    queue.begin(waiting_.front(), on_first ? resources_->transfer : resources_->compute);
  if (!enqueue(work, queue)) return false;
  queue.end();
  if (peer && !is_gpu(*peer)) staged_until_ = queue.begun_count();
  return true;
}

/// A send and a receive become one piece of work: a copy within the worker, or a swap with another.
bool DeviceActor::issue_pair() {
  const bool sends_first = std::holds_alternative<Work::Send>(waiting_[0]->action);
  const std::shared_ptr<Work>& send = waiting_[sends_first ? 0 : 1];
  const std::shared_ptr<Work>& receive = waiting_[sends_first ? 1 : 0];
  StreamQueue& queue = resources_->transfer;
  if (!std::exchange(next_has_begun_, true)) {
    send->accesses.writes = receive->accesses.writes;
    send->other_half = receive;
    queue.begin(send, resources_->compute);
  }
  const auto& [peer, sent] = std::get<Work::Send>(send->action);
  const links::Message& received = std::get<Work::Receive>(receive->action).message;
  if (peer == worker_) {
    ensure(enqueue(*send, queue) && enqueue(*receive, queue), "a link within a worker is always ready");
  } else if (!is_gpu(worker_)) {
    links::swap_between_hosts(queue.stream(), network_->link(worker_, peer), sent,
                              network_->link(peer, worker_), received);
  } else if (!joined_->swap({worker_, peer}, queue.stream(), sent, received)) {
    return false;
  }
  queue.end();
  return true;
}

bool DeviceActor::enqueue(Work& work, StreamQueue& queue) {
  return std::visit(
      Overloaded{[&](const Work::Launch& launch) { return launch(queue.stream(), work.command), true; },
                 [&](const Work::LaunchInParts& launch) { return launch.resume(queue.stream()); },
                 [&](const Work::Send& send) {
                   return network_->link(worker_, send.worker).send(queue.stream(), send.message);
                 },
                 [&](const Work::Receive& receive) {
                   return network_->link(receive.worker, worker_).receive(queue.stream(), receive.message);
                 }},
      work.action);
}

}  // namespace troupe::pipeline
