#pragma once

#include <deque>
#include <string>
#include <vector>

#include "memory/cuda/runtime.h"
#include "memory/stream.h"

namespace troupe::memory::cuda {

/// A CUDA stream of the current device. Completion is found by polling events, since a host callback is slow,
/// holds up its stream, and never comes after a device error.
class GpuStream final : public Stream {
 public:
  explicit GpuStream(const std::string& name);
  ~GpuStream() override;

  void submit(Task task) override { task(); }
  void copy(void* destination, const void* source, std::size_t bytes) override;
  void fill_zero(void* destination, std::size_t bytes) override;
  Event record() override;
  void wait(Event event) override;
  void notify(Task done) override;
  void stamp(std::chrono::steady_clock::time_point& time) override;
  bool poll() override;
  void synchronize() override;

  cudaStream_t handle() const { return handle_.get(); }

 private:
  using EventHandle = Owned<cudaEvent_t, cudaEventDestroy>;

  struct Notification {
    std::uint64_t position;
    Task done;
  };

  struct Stamp {
    EventHandle event;
    std::uint64_t position = 0;  ///< Of the last plain event before it.
    std::chrono::steady_clock::time_point recorded;
    std::chrono::steady_clock::time_point* time = nullptr;
  };

  void read_stamps();
  EventHandle take_event();
  void retire_events();

  Owned<cudaStream_t, cudaStreamDestroy> handle_;
  std::uint64_t retired_ = 0;        ///< The last position known to have happened.
  std::deque<EventHandle> pending_;  ///< One for each later position.
  std::vector<EventHandle> spare_;
  std::deque<Notification> notifications_;

  // Events that keep time cost ten times as much as plain ones, so they are kept apart.
  std::deque<Stamp> stamps_;
  std::vector<EventHandle> spare_timed_;
  EventHandle last_stamp_;
  std::chrono::steady_clock::time_point last_time_;
};

/// The CUDA stream behind one that a GPU's Backend made.
inline cudaStream_t handle_of(Stream& stream) { return dynamic_cast<GpuStream&>(stream).handle(); }

}  // namespace troupe::memory::cuda
