#include "kernels/host/threads.h"

#include <atomic>

namespace troupe::kernels::host {
namespace {

/// One call of `share`. OpenMP orders its start and end, but ThreadSanitizer cannot see into OpenMP's
/// library, so `fence` orders them again.
struct Job {
  void (*call)(const void*, Share);
  const void* closure;
  std::int64_t items;
  int members;
  std::atomic<int> fence;

  [[gnu::noinline]] void perform(int member) {
    fence.load(std::memory_order_acquire);
    call(closure, {items * member / members, items * (member + 1) / members, member});
    fence.fetch_add(1, std::memory_order_release);
  }
};

/// The whole team starts every time, since OpenMP ends the threads that a smaller team leaves out.
[[gnu::no_sanitize_thread]] void fork_and_join(Job* job, int members, int team) {
#pragma omp parallel for num_threads(team) schedule(static, 1)
  for (int member = 0; member < members; ++member) job->perform(member);
}

}  // namespace

void Threads::run(std::int64_t items, std::int64_t cost, void (*call)(const void*, Share),
                  const void* closure) const {
  constexpr std::int64_t cost_worth_a_thread = 16384;
  const std::int64_t worthwhile = items * std::max<std::int64_t>(cost, 1) / cost_worth_a_thread;
  const auto members = static_cast<int>(std::min<std::int64_t>({count_, items, worthwhile}));
  if (members <= 1) {
    if (items > 0) call(closure, {0, items, 0});
    return;
  }
  Job job{call, closure, items, members};
  job.fence.store(0, std::memory_order_release);
  fork_and_join(&job, members, count_);
  job.fence.load(std::memory_order_acquire);
}

}  // namespace troupe::kernels::host
