#include "progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <utility>

namespace troupe::cli {
namespace {

std::string describe_time(double seconds) {
  if (seconds < 100) return fmt::format("{:.0f} s", seconds);
  return seconds < 6000 ? fmt::format("{:.0f} min", seconds / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace

ProgressBar::ProgressBar(bool quiet, std::int64_t first)
    : quiet_(quiet), on_terminal_(isatty(STDERR_FILENO) != 0), first_(first) {}

void ProgressBar::note(std::string_view line) {
  clear();
  if (!quiet_) fmt::print(stderr, "{}\n", line);
}

void ProgressBar::show(std::int64_t done, std::int64_t total, std::string_view unit,
                       std::string_view detail) {
  using namespace std::chrono_literals;
  const Clock::time_point now = Clock::now();
  if (quiet_ || (done < total && now - shown_ < (on_terminal_ ? 100ms : 2s))) return;
  shown_ = now;
  const double seconds_each =
      std::chrono::duration<double>{now - started_}.count() / static_cast<double>(done - first_);
  const std::string text =
      fmt::format("{} {}/{}  {}{}{} left", unit, done, total, detail, detail.empty() ? "" : "  ",
                  describe_time(seconds_each * static_cast<double>(total - done)));
  if (on_terminal_) {
    constexpr std::int64_t width = 20;
    fmt::print(stderr, "\r[{:<{}}] {}\x1b[K", std::string(done * width / total, '#'), width, text);
    drawn_ = true;
  } else {
    fmt::print(stderr, "{}\n", text);
  }
}

void ProgressBar::clear() {
  if (std::exchange(drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace troupe::cli
