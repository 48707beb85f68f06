#include "pipeline/serve/serial_queue.h"

#include <future>

#include "base/log.h"

namespace troupe::pipeline {
namespace {

thread_local bool runs_callbacks = false;

}  // namespace

SerialQueue::SerialQueue(const std::string& name)
    : dispatcher_(actors::threads().open(name)),
      runner_({"a callback", *dispatcher_,
               [](const std::exception_ptr& error) { log::warning("{}", message_of(error)); },
               std::numeric_limits<std::size_t>::max()}) {}

SerialQueue::~SerialQueue() {
  flush();
  dispatcher_.reset();
}

void SerialQueue::flush() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> done = reached->get_future();
  post([reached] { reached->set_value(); });
  done.wait();
}

bool SerialQueue::is_current_thread() { return runs_callbacks; }

void SerialQueue::Runner::receive(std::function<void()>& callback) {
  runs_callbacks = true;
  callback();
}

}  // namespace troupe::pipeline
