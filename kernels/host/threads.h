#pragma once

#include <algorithm>
#include <cstdint>

namespace troupe::kernels::host {

/// A thread's part of some work.
struct Share {
  std::int64_t first = 0;
  std::int64_t end = 0;
  int member = 0;  ///< Below the thread count, and unlike any other share's: for finding scratch memory.
};

/// The threads of one host device. Each stream's worker leads its own OpenMP team.
class Threads {
 public:
  explicit Threads(int count) : count_(std::max(count, 1)) {}

  int count() const { return count_; }

  /// Splits `items` into even shares, and calls `body` on each. `cost` is an item's, in elements touched:
  /// small work stays on the calling thread. The split depends on nothing else, and `body` must not throw.
  template <class Body>
  void share(std::int64_t items, std::int64_t cost, const Body& body) const {
    run(
        items, cost, [](const void* closure, Share part) { (*static_cast<const Body*>(closure))(part); },
        &body);
  }

 private:
  void run(std::int64_t items, std::int64_t cost, void (*call)(const void*, Share),
           const void* closure) const;

  int count_;
};

}  // namespace troupe::kernels::host
