#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include <thread>

#include "actors/dispatcher.h"
#include "trace/range.h"

namespace troupe::actors {
namespace {

namespace asio = boost::asio;

class ThreadDispatcher final : public Dispatcher {
 public:
  explicit ThreadDispatcher(const std::string& name)
      : thread_([this, name] {
          trace::name_thread(name);
          context_.run();
        }) {}

  ~ThreadDispatcher() override { context_.stop(); }

  void post(Task task) override { asio::post(context_, std::move(task)); }

  void post_after(Duration delay, Task task) override {
    auto timer = std::make_shared<asio::steady_timer>(context_, delay);
    timer->async_wait([timer, task = std::move(task)](boost::system::error_code /*never_set*/) { task(); });
  }

 private:
  asio::io_context context_{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{context_.get_executor()};
  std::jthread thread_;
};

class Threads final : public Runtime {
 public:
  std::unique_ptr<Dispatcher> open(const std::string& name) override {
    return std::make_unique<ThreadDispatcher>(name);
  }
};

}  // namespace

Runtime& threads() {
  static Threads runtime;
  return runtime;
}

}  // namespace troupe::actors
