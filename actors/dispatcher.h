#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "base/immovable.h"

namespace troupe::actors {

using Duration = std::chrono::steady_clock::duration;

/// Runs tasks one at a time, in no promised order. Any thread may post. Destroying it waits for the running
/// task and drops the others.
class Dispatcher : Immovable {
 public:
  using Task = std::function<void()>;

  virtual ~Dispatcher() = default;

  virtual void post(Task task) = 0;
  virtual void post_after(Duration delay, Task task) = 0;
};

/// Where actors run: on threads, or in a test's Simulation.
class Runtime : Immovable {
 public:
  virtual ~Runtime() = default;

  virtual std::unique_ptr<Dispatcher> open(const std::string& name) = 0;
};

/// Gives each dispatcher a thread of that name, with an Asio io_context.
Runtime& threads();

}  // namespace troupe::actors
