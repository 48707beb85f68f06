#pragma once

#include "actors/actor.h"

namespace troupe::pipeline {

/// Runs functions in order on a thread of its own, where users' callbacks can hold up no device. One that
/// throws is logged.
class SerialQueue : Immovable {
 public:
  explicit SerialQueue(const std::string& name);

  /// Runs those that are left.
  ~SerialQueue();

  void post(std::function<void()> callback) { runner_.send(std::move(callback)); }

  /// Waits for those posted so far.
  void flush();

  /// Whether this thread is that of some queue.
  static bool is_current_thread();

 private:
  class Runner final : public actors::Actor<std::function<void()>> {
   public:
    using Actor::Actor;

   private:
    void receive(std::function<void()>& callback) override;
  };

  std::unique_ptr<actors::Dispatcher> dispatcher_;
  Runner runner_;
};

}  // namespace troupe::pipeline
