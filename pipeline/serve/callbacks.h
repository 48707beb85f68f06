#pragma once

#include "actors/actor.h"

namespace troupe::pipeline {

/// Runs users' callbacks in order on a thread of their own, where they can hold up no device. One that throws
/// is logged.
class Callbacks : Immovable {
 public:
  explicit Callbacks(const std::string& name);

  /// Runs those that are left.
  ~Callbacks();

  void post(std::function<void()> callback) { runner_.send(std::move(callback)); }

  /// Waits for those posted so far.
  void flush();

  /// Whether this thread is one that runs callbacks.
  static bool is_calling();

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
