#pragma once

#include <future>

#include "base/immovable.h"

namespace troupe::pipeline {

/// The states of a pipeline, and the error that ends it.
///
///     loading <-> running <-> moving
///        `-----------+-----------'--> closing --> closed
///                    `--> failed <-------'  (and from there to closed)
class Lifecycle : Immovable {
 public:
  enum class State : std::uint8_t { loading, running, moving, closing, failed, closed };

  State state() const { return state_; }

  /// Until it has ended, devices are watched, and an error fails it.
  bool has_ended() const { return state_ == State::failed || state_ == State::closed; }
  bool takes_work() const { return error_ == nullptr; }

  /// What all work ends with, once it takes no more.
  const std::exception_ptr& error() const { return error_; }

  /// Goes between loading, running and moving. It does nothing once the pipeline takes no work.
  void enter(State state);

  void begin_closing();
  void fail(std::exception_ptr error);
  void close();

  /// Ready once it has ended. It is taken once, on any thread.
  std::future<void> ending() { return ending_.get_future(); }

 private:
  void end_in(State state);

  State state_ = State::loading;
  std::exception_ptr error_;
  std::promise<void> ending_;
};

}  // namespace troupe::pipeline
