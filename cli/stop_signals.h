#pragma once

#include <atomic>
#include <csignal>

namespace troupe::cli {

/// While it lives, the first SIGINT, SIGTERM or SIGUSR1 asks the job to stop, and the second ends the
/// process. The last is the one that mpirun passes on without killing its ranks soon after.
class StopSignals {
 public:
  StopSignals() {
    received = false;
    handle_all([](int signal) {
      handle_all(SIG_DFL);
      // Two that come together may reach this handler on two threads.
      if (received.exchange(true)) std::raise(signal);
    });
  }
  ~StopSignals() { handle_all(SIG_DFL); }

  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  static inline std::atomic<bool> received = false;

 private:
  static void handle_all(void (*handler)(int)) {
    for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) std::signal(signal, handler);
  }
};

}  // namespace troupe::cli
