#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace troupe::cli {

/// Shows progress on stderr: as a bar on a terminal, and otherwise as a line now and then.
class ProgressBar {
 public:
  /// `first` is how much was done before now.
  explicit ProgressBar(bool quiet, std::int64_t first = 0);
  ~ProgressBar() { clear(); }

  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  /// The time that is left is judged from now on.
  void start() { started_ = Clock::now(); }

  void note(std::string_view line);

  void begin(std::string_view line) {
    note(line);
    start();
  }

  void show(std::int64_t done, std::int64_t total, std::string_view unit, std::string_view detail = {});

  /// Makes way for a line of other text.
  void clear();

 private:
  using Clock = std::chrono::steady_clock;

  bool quiet_;
  bool on_terminal_;
  bool drawn_ = false;
  std::int64_t first_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_;
};

}  // namespace troupe::cli
