#include "events.h"

namespace troupe::python {

void Events::push(Event event) {
  const std::lock_guard lock{mutex_};
  waiting_.push_back(std::move(event));
  changed_.notify_one();
}

std::vector<Events::Event> Events::take() {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [&] { return is_closed_ || !waiting_.empty(); });
  return std::exchange(waiting_, {});
}

void Events::close() {
  const std::lock_guard lock{mutex_};
  is_closed_ = true;
  changed_.notify_one();
}

void bind_events(nb::module_& module) {
  using Release = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Events::Event>(module, "Event")
      .def_ro("request", &Events::Event::request)
      .def_ro("is_last", &Events::Event::is_last)
      .def("value", [](const Events::Event& event) { return event.value(); });
  nb::class_<Events>(module, "Events")
      .def(nb::new_([] { return std::make_shared<Events>(); }))
      .def("take", &Events::take, Release{})
      .def("close", &Events::close);
  nb::class_<std::stop_source>(module, "Stop")
      .def(nb::init<>())
      .def("request", [](std::stop_source& stop) { stop.request_stop(); }, Release{});
}

}  // namespace troupe::python
