#include "support/simulation.h"

#include <algorithm>
#include <utility>

namespace troupe::actors {

class Simulation::Member final : public Dispatcher {
 public:
  explicit Member(Simulation& simulation) : simulation_(simulation) {}

  ~Member() override {
    std::unique_lock lock{simulation_.mutex_};
    simulation_.changed_.wait(lock, [&] { return simulation_.running_ != this; });
    std::erase_if(simulation_.entries_, [&](const Entry& entry) { return entry.member == this; });
  }

  void post(Task task) override { post_after({}, std::move(task)); }

  void post_after(Duration delay, Task task) override {
    const std::lock_guard lock{simulation_.mutex_};
    simulation_.entries_.push_back({this, simulation_.now_ + delay, std::move(task)});
    simulation_.changed_.notify_all();
  }

 private:
  Simulation& simulation_;
};

std::unique_ptr<Dispatcher> Simulation::open(const std::string& /*name*/) {
  return std::make_unique<Member>(*this);
}

bool Simulation::step() {
  std::unique_lock lock{mutex_};
  const auto not_due =
      std::ranges::partition(entries_, [&](const Entry& entry) { return entry.due <= now_; });
  const std::size_t due_count = entries_.size() - not_due.size();
  if (due_count == 0) return false;
  std::swap(entries_[random_() % due_count], entries_.back());
  Entry entry = std::move(entries_.back());
  entries_.pop_back();
  running_ = entry.member;
  lock.unlock();
  std::exchange(entry.task, nullptr)();
  lock.lock();
  running_ = nullptr;
  changed_.notify_all();
  return true;
}

void Simulation::run_until_idle() {
  while (step()) {
  }
}

void Simulation::advance(Duration duration) {
  const std::lock_guard lock{mutex_};
  now_ += duration;
}

void Simulation::run(const std::stop_token& stop) {
  using namespace std::chrono_literals;
  auto last = std::chrono::steady_clock::now();
  while (!stop.stop_requested()) {
    const auto now = std::chrono::steady_clock::now();
    advance(now - std::exchange(last, now));
    if (step()) continue;
    std::unique_lock lock{mutex_};
    changed_.wait_for(lock, 50us);
  }
}

}  // namespace troupe::actors
