#pragma once

#include <condition_variable>

#include "bindings.h"

namespace troupe::python {

/// Carries what troupe's callbacks hear to a thread of Python's. So they never wait for the GIL, and no
/// Python code runs on a thread that a job's destructor has to join.
class Events : public std::enable_shared_from_this<Events> {
 public:
  struct Event {
    std::int64_t request = 0;
    bool is_last = true;

    /// It is called with the GIL, and throws the request's error.
    std::function<nb::object()> value;
  };

  void push(Event event);

  /// For a callback that gets an error or a result.
  template <class Result, class Convert>
  static auto on_end(std::shared_ptr<Events> events, std::int64_t request, Convert convert) {
    return [events = std::move(events), request, convert](const std::exception_ptr& error, Result result) {
      events->push({request, true, [convert, error, result = std::move(result)]() -> nb::object {
                      if (error) std::rethrow_exception(error);
                      return convert(result);
                    }});
    };
  }

  /// Waits for some. It gives none once it is closed and all are taken.
  std::vector<Event> take();

  void close();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> waiting_;
  bool is_closed_ = false;
};

}  // namespace troupe::python
