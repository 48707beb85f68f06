#include "links/host_link.h"

#include <list>

#include "links/pieces.h"
#include "memory/host_stream.h"

namespace troupe::links {

namespace {

bool is_brief(const Message& message) {
  std::size_t bytes = message.sink_size.count();
  for (const std::span piece : message.pieces) bytes += piece.size();
  return bytes <= memory::HostStream::brief_bytes_max;
}

/// One end's messages. Those that have been taken lend their memory to later ones.
class Backlog {
 public:
  std::uint64_t count() const { return count_; }

  const Message& add(const Message& message, const memory::Counter& taken) {
    if (!messages_.empty() && taken.reached(count_ - messages_.size() + 1)) {
      messages_.splice(messages_.end(), messages_, messages_.begin());
    } else {
      messages_.emplace_back();
    }
    ++count_;
    return messages_.back() = message;
  }

 private:
  std::list<Message> messages_;
  std::uint64_t count_ = 0;
};

/// The sender shows its pieces, and holds its stream until the receiver has taken them.
class Rendezvous {
 public:
  memory::Counter offered;
  memory::Counter taken;
  Backlog sends;
  Backlog receives;

  void offer(const Pieces& pieces) {
    shown_ = &pieces;
    offered.advance();
  }

  void take(const Message& receiver) {
    if (State idle = State::idle; !state_.compare_exchange_strong(idle, State::reading)) return;
    try {
      deliver(*shown_, receiver);
    } catch (...) {
      abort();
      taken.abandon();
      throw;
    }
    State reading = State::reading;
    state_.compare_exchange_strong(reading, State::idle) ? taken.advance() : taken.abandon();
  }

  /// A sender whose memory is being read is let go by the reader.
  void abort() {
    if (state_.exchange(State::aborted) == State::idle) taken.abandon();
    offered.abandon();
  }

 private:
  enum class State : std::uint8_t { idle, reading, aborted };

  std::atomic<State> state_ = State::idle;
  const Pieces* shown_ = nullptr;
};

/// The gates keep the rendezvous alive for the tasks.
class SharedMemoryLink final : public HostLink {
 public:
  void start_send(memory::Stream& stream, const Message& message) override {
    Rendezvous& shared = *shared_;
    stream.notify([&shared, &kept = shared.sends.add(message, shared.taken)] { shared.offer(kept.pieces); });
  }

  void finish_send(memory::Stream& stream) override {
    static_cast<memory::HostStream&>(stream).enqueue({{shared_, &shared_->taken}, shared_->sends.count()});
  }

  bool receive(memory::Stream& stream, const Message& message) override {
    Rendezvous& shared = *shared_;
    const auto take = [&shared, &kept = shared.receives.add(message, shared.taken)] { shared.take(kept); };
    static_cast<memory::HostStream&>(stream).enqueue(
        {{shared_, &shared.offered}, shared.receives.count(), take, is_brief(message)});
    return true;
  }

  void abort() override { shared_->abort(); }

 private:
  std::shared_ptr<Rendezvous> shared_ = std::make_shared<Rendezvous>();
};

}  // namespace

void swap_between_hosts(memory::Stream& stream, Link& out, const Message& sent, Link& back,
                        const Message& received) {
  auto& host_link = dynamic_cast<HostLink&>(out);
  host_link.start_send(stream, sent);
  try {
    back.receive(stream, received);
  } catch (...) {
    host_link.finish_send(stream);  // Or the memory could be freed while the peer reads it.
    throw;
  }
  host_link.finish_send(stream);
}

std::unique_ptr<Link> make_host_link() { return std::make_unique<SharedMemoryLink>(); }

}  // namespace troupe::links
