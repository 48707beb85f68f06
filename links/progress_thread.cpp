#include "links/progress_thread.h"

#include <future>
#include <utility>

#include "base/errors.h"
#include "base/log.h"
#include "trace/range.h"

namespace troupe::links {
namespace {

constexpr int departure_tag = 0;
constexpr int heartbeat_tag = 1;
constexpr std::chrono::duration<double> heartbeat_period{0.25};

}  // namespace

ProgressThread::ProgressThread(const Opener& open) {
  std::promise<void> opening;
  std::future<void> opened = opening.get_future();
  thread_ = std::jthread{[this, &open, opening = std::move(opening)]() mutable {
    trace::name_thread("progress");
    try {
      transport_ = open();
      topology_ = transport_->topology();
    } catch (...) {
      opening.set_exception(std::current_exception());
      return;
    }
    opening.set_value();
    work();
  }};
  opened.get();
}

ProgressThread::~ProgressThread() {
  post([this] {
    is_leaving_ = true;
    settle_all();
    for (int peer = 0; transport_ && peer < topology_.count(); ++peer) {
      if (peer != topology_.rank)
        transport_->send({peer, departure_tag}, {}, track([](bool /*delivered*/) {}));
    }
  });
}

void ProgressThread::send(Channel channel, std::span<const std::byte> bytes, Done done) {
  post([this, channel, bytes, done = std::move(done)]() mutable {
    if (is_closed(channel.tag)) {
      done(false);
    } else {
      transport_->send(channel, bytes, track(std::move(done)));
    }
  });
}

void ProgressThread::receive(Channel channel, Room room, Done done) {
  post([this, channel, receiver = Receiver{std::move(room), std::move(done)}]() mutable {
    Queue& queue = queues_[channel];
    queue.receivers.push_back(std::move(receiver));
    settle(channel, queue);
  });
}

void ProgressThread::close(int tag) {
  post([this, tag] {
    closed_.insert(tag);
    settle_all();
  });
}

void ProgressThread::cut_off() {
  abandon();
  post([this] { break_down(); });
}

void ProgressThread::post(std::function<void()> task) {
  const std::lock_guard lock{mutex_};
  tasks_.push_back(std::move(task));
  posted_.notify_one();
}

void ProgressThread::work() {
  using Clock = std::chrono::steady_clock;
  const auto all_have_left = [&] {
    return std::ssize(departed_) + 1 == topology_.count() && under_way_.empty();
  };
  Clock::time_point beaten = Clock::now();
  for (Clock::time_point active = beaten; !is_leaving_ || (transport_ && !is_abandoned_);) {
    try {
      const bool was_asked = run_tasks(patience(Clock::now() - active));
      if ((transport_ && poll()) || was_asked) active = Clock::now();
      if (transport_ && Clock::now() - beaten >= heartbeat_period) {
        beaten = Clock::now();
        beat();
      }
      if (is_leaving_ && transport_ && all_have_left()) std::exchange(transport_, nullptr)->leave();
    } catch (const std::exception& error) {
      log::warning("rank {} has lost the others: {}", topology_.rank, error.what());
      break_down();
    }
  }
  transport_.reset();
}

/// MPI moves nothing unless it is called, and has no call that sleeps until there is news. So the thread
/// sleeps for a small part of the time for which nothing has happened.
std::chrono::nanoseconds ProgressThread::patience(std::chrono::nanoseconds idle) const {
  using namespace std::chrono_literals;
  if (receiving_count_ > 0 || idle < 100us) return 0ns;
  return std::min<std::chrono::nanoseconds>(idle / 32, under_way_.empty() ? 1ms : 100us);
}

bool ProgressThread::run_tasks(std::chrono::nanoseconds patience) {
  if (patience.count() == 0) std::this_thread::yield();
  std::unique_lock lock{mutex_};
  if (patience.count() > 0) posted_.wait_for(lock, patience, [&] { return !tasks_.empty(); });
  const bool any = !tasks_.empty();
  for (; !tasks_.empty(); lock.lock()) {
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
  return any;
}

bool ProgressThread::poll() {
  bool any = false;
  while (const std::optional<Transport::Arrival> arrival = transport_->probe()) {
    any = true;
    const Channel channel = arrival->channel;
    missed_beats_.erase(channel.peer);
    if (channel.tag == heartbeat_tag) {
      accept(*arrival, {});
    } else if (channel.tag == departure_tag) {
      accept(*arrival, {});
      departed_.insert(channel.peer);
      settle_all();
    } else {
      Queue& queue = queues_[channel];
      queue.arrivals.push_back(*arrival);
      settle(channel, queue);
    }
  }
  for (const Transport::Ticket ticket : transport_->progress()) {
    under_way_.extract(ticket).mapped()(true);
    any = true;
  }
  return any;
}

void ProgressThread::beat() {
  for (int peer = 0; peer < topology_.count(); ++peer) {
    if ((peer == 0) == (topology_.rank == 0)) continue;
    if (!departed_.contains(peer) && (++missed_beats_[peer] * heartbeat_period).count() > silence_max_) {
      silent_rank_ = peer;
      abandon();
      return break_down();
    }
    if (!is_leaving_ && beating_.insert(peer).second)
      transport_->send({peer, heartbeat_tag}, {},
                       track([this, peer](bool /*delivered*/) { beating_.erase(peer); }));
  }
}

std::optional<std::string> ProgressThread::silence() const {
  if (silent_rank_ < 0) return std::nullopt;
  return fmt::format("the pipeline has stalled: rank {} has heard nothing of rank {} for {:g} s",
                     topology_.rank, silent_rank_.load(), silence_max_.load());
}

Transport::Ticket ProgressThread::track(Done done) {
  under_way_[next_ticket_] = std::move(done);
  return next_ticket_++;
}

/// A message with no receiver, or no room, is received all the same and dropped.
void ProgressThread::accept(const Transport::Arrival& arrival, Receiver receiver) {
  std::byte* room = receiver.room ? receiver.room(arrival.size) : nullptr;
  const auto discarded = room == nullptr ? std::make_shared<std::vector<std::byte>>(arrival.size) : nullptr;
  ++receiving_count_;
  arrival.receive(discarded ? discarded->data() : room,
                  track([this, discarded, done = std::move(receiver.done)](bool delivered) {
                    --receiving_count_;
                    if (done) done(delivered && !discarded);
                  }));
}

void ProgressThread::settle(Channel channel, Queue& queue) {
  const auto pop = [](auto& waiting) {
    auto first = std::move(waiting.front());
    waiting.pop_front();
    return first;
  };
  const bool closed = is_closed(channel.tag);
  while (!queue.arrivals.empty() && (closed || !queue.receivers.empty()))
    accept(pop(queue.arrivals), closed ? Receiver{} : pop(queue.receivers));
  while (!queue.receivers.empty() && (closed || departed_.contains(channel.peer)))
    pop(queue.receivers).done(false);
}

void ProgressThread::settle_all() {
  for (auto& [channel, queue] : queues_) settle(channel, queue);
  std::erase_if(queues_, [&](const auto& entry) { return is_closed(entry.first.tag); });
}

/// The transport is never called again, so it touches nobody's memory.
void ProgressThread::break_down() {
  transport_.reset();
  for (auto& [channel, queue] : queues_) queue.arrivals.clear();
  for (const auto& [ticket, done] : std::exchange(under_way_, {})) done(false);
  settle_all();
}

}  // namespace troupe::links
