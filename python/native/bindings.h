#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "troupe/troupe.h"

// troupe._native, which the package's Python classes are written on. Whatever may wait lets go of the GIL,
// since troupe's own threads take it to log, to run stages and to free borrowed arrays.
namespace troupe::python {

namespace nb = nanobind;

template <class Function>
auto without_gil(Function function) {
  const nb::gil_scoped_release released;
  return function();
}

/// Holds an object whose destructor waits for troupe's threads.
template <class Job>
class Owner {
 public:
  template <class... Arguments>
  explicit Owner(const Arguments&... arguments)
      : job_(without_gil([&] { return std::make_unique<Job>(arguments...); })) {}

  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner() {
    without_gil([&] { job_.reset(); });
  }

  /// Calls a function on it, without the GIL.
  template <class Function, class... Arguments>
  auto call(Function function, Arguments&&... arguments) const {
    return without_gil([&] { return std::invoke(function, *job_, std::forward<Arguments>(arguments)...); });
  }

 private:
  std::unique_ptr<Job> job_;
};

/// Names in files need not be UTF-8.
inline nb::object text_of(std::string_view text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

void bind_errors_and_logging(nb::module_& module);
void bind_events(nb::module_& module);
void bind_model(nb::module_& module);
void bind_inference(nb::module_& module);
void bind_training(nb::module_& module);
void bind_planning(nb::module_& module);

}  // namespace troupe::python
