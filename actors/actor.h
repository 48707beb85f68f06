#pragma once

#include <deque>
#include <exception>
#include <mutex>
#include <string>
#include <utility>
#include <variant>

#include "actors/dispatcher.h"
#include "base/errors.h"

namespace troupe::actors {

/// Hears of an exception that left a handler, on that actor's dispatcher. The actor lives on, so that it can
/// still be told to shut down.
using Supervisor = std::function<void(std::exception_ptr)>;

/// Sends one kind of message to an actor, whose type the sender need not know.
template <class Message>
using Address = std::function<void(Message)>;

/// What an actor is given to exist.
struct Context {
  std::string name;
  Dispatcher& dispatcher;
  Supervisor supervisor;
  std::size_t mailbox_size_max = 4096;
};

template <class Message>
class Handler {
 protected:
  ~Handler() = default;

  /// The message outlives the report of an exception, so a Completion in it never overtakes that report.
  virtual void receive(Message& message) = 0;
};

/// Handles its messages one at a time, in the order in which they were sent. It must outlive its dispatcher.
template <class... Messages>
class Actor : Immovable, protected Handler<Messages>... {
 public:
  using Message = std::variant<Messages...>;

  explicit Actor(Context context) : context_(std::move(context)) {}
  virtual ~Actor() = default;

  const std::string& name() const { return context_.name; }

  /// Any thread may send. It never waits, since two actors that wait for each other's room would hang:
  /// senders hold Slots, and a full mailbox throws.
  void send(Message message) {
    {
      const std::lock_guard lock{mutex_};
      if (mailbox_.size() >= context_.mailbox_size_max) fail("the mailbox of {} is full", name());
      mailbox_.push_back(std::move(message));
    }
    context_.dispatcher.post([this] { deliver_oldest(); });
  }

  template <class One>
  Address<One> address() {
    return [this](One message) { send(std::move(message)); };
  }

 protected:
  using Handler<Messages>::receive...;

  /// Sends this actor a message, later.
  template <class One>
  void remind(Duration delay, One message) {
    context_.dispatcher.post_after(delay, [this, message]() mutable { deliver(message); });
  }

  /// Runs before every handler.
  virtual void enter() {}

 private:
  void deliver_oldest() {
    std::unique_lock lock{mutex_};
    Message message = std::move(mailbox_.front());
    mailbox_.pop_front();
    lock.unlock();
    std::visit([this](auto& one) { this->deliver(one); }, message);
  }

  template <class One>
  void deliver(One& message) {
    try {
      enter();
      receive(message);
    } catch (...) {
      context_.supervisor(with_context(std::current_exception(), name()));
    }
  }

  Context context_;
  std::mutex mutex_;
  std::deque<Message> mailbox_;
};

/// Travels with the messages of one piece of work. The work is over when the last copy has been let go.
using Completion = std::shared_ptr<void>;

inline Completion make_completion(std::function<void()> over) {
  return {nullptr, [over = std::move(over)](void* /*nothing*/) { over(); }};
}

}  // namespace troupe::actors
