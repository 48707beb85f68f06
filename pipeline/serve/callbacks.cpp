#include "pipeline/serve/callbacks.h"

#include <future>

#include "base/log.h"

namespace troupe::pipeline {
namespace {

thread_local bool runs_callbacks = false;

}  // namespace

Callbacks::Callbacks(const std::string& name)
    : dispatcher_(actors::threads().open(name)),
      runner_({"a callback", *dispatcher_,
               [](const std::exception_ptr& error) { log::warning("{}", message_of(error)); },
               std::numeric_limits<std::size_t>::max()}) {}

Callbacks::~Callbacks() {
  flush();
  dispatcher_.reset();
}

void Callbacks::flush() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> done = reached->get_future();
  post([reached] { reached->set_value(); });
  done.wait();
}

bool Callbacks::is_calling() { return runs_callbacks; }

void Callbacks::Runner::receive(std::function<void()>& callback) {
  runs_callbacks = true;
  callback();
}

}  // namespace troupe::pipeline
