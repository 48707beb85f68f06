#include "memory/spare_thread.h"

#include "base/shapes.h"

namespace troupe::memory {
namespace {

/// Longer than the pause between two blocks of a matrix product, so neither thread sleeps within one.
constexpr std::chrono::microseconds poll_time{100};

}  // namespace

// The runs get shorter, so that they are few and yet both threads end together.
void SpareThread::Job::perform(bool is_spare) {
  for (std::int64_t first = taken; first < items;) {
    const std::int64_t end = first + divide_up<std::int64_t>(items - first, 3);
    if (!taken.compare_exchange_weak(first, end)) continue;
    body(first, end, is_spare);
    first = taken;
  }
}

void SpareThread::serve() {
  std::fenv_t own{};
  std::fegetenv(&own);
  change(State::absent, State::free);
  for (std::uint64_t offer = 1; offers_.wait_for(offer, poll_time); ++offer) {
    if (!change(State::offered, State::working)) continue;  // It was done before this thread woke.
    std::fesetenv(&job_->environment);
    job_->perform(true);
    finished_.advance();
  }
  std::fesetenv(&own);
}

void SpareThread::share(std::int64_t items, const Body& body) {
  if (!change(State::free, State::claimed)) return body(0, items, false);
  Job job{body, items};
  std::fegetenv(&job.environment);
  job_ = &job;
  state_ = State::offered;
  offers_.advance();
  job.perform(false);
  if (!change(State::offered, State::claimed)) finished_.wait_for(++joined_count_, poll_time);
  job_ = nullptr;
  state_ = State::free;
}

}  // namespace troupe::memory
