#include "pipeline/runtime/lifecycle.h"

#include "base/errors.h"

namespace troupe::pipeline {

void Lifecycle::enter(State state) {
  ensure(state < State::closing, "a pipeline ends only by closing or failing");
  if (takes_work()) state_ = state;
}

void Lifecycle::begin_closing() {
  if (!takes_work()) return;
  error_ = std::make_exception_ptr(Cancelled{"the pipeline was shut down"});
  state_ = State::closing;
}

void Lifecycle::fail(std::exception_ptr error) {
  ensure(!has_ended(), "a pipeline fails once");
  error_ = std::move(error);
  end_in(State::failed);
}

void Lifecycle::close() {
  ensure(!takes_work(), "a pipeline stops taking work before it closes");
  end_in(State::closed);
}

void Lifecycle::end_in(State state) {
  if (!has_ended()) ending_.set_value();
  state_ = state;
}

}  // namespace troupe::pipeline
