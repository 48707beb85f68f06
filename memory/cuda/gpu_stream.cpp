#include "memory/cuda/gpu_stream.h"

#include <nvtx3/nvToolsExtCudaRt.h>

#include <algorithm>
#include <utility>

namespace troupe::memory::cuda {

GpuStream::GpuStream(const std::string& name) {
  cudaStream_t stream = nullptr;
  // A blocking stream would wait for whatever the host program puts on the default stream.
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  handle_.reset(stream);
  nvtxNameCudaStreamA(stream, name.c_str());
}

GpuStream::~GpuStream() { cudaStreamSynchronize(handle()); }

void GpuStream::copy(void* destination, const void* source, std::size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, handle()), "start a copy");
}

void GpuStream::fill_zero(void* destination, std::size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemsetAsync(destination, 0, bytes, handle()), "clear memory");
}

Event GpuStream::record() {
  EventHandle event = take_event();
  check(cudaEventRecord(event.get(), handle()), "record an event");
  pending_.push_back(std::move(event));
  return {this, retired_ + pending_.size()};
}

void GpuStream::wait(Event event) {
  const auto& other = static_cast<const GpuStream&>(*event.stream);
  if (event.position <= other.retired_) return;
  const EventHandle& pending = other.pending_.at(event.position - other.retired_ - 1);
  check(cudaStreamWaitEvent(handle(), pending.get(), cudaEventWaitDefault), "order two streams");
}

void GpuStream::notify(Task done) { notifications_.push_back({record().position, std::move(done)}); }

void GpuStream::stamp(std::chrono::steady_clock::time_point& time) {
  if (spare_timed_.empty()) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDefault), "create an event");
    spare_timed_.emplace_back(event);
  }
  stamps_.push_back(
      {std::move(spare_timed_.back()), retired_ + pending_.size(), std::chrono::steady_clock::now(), &time});
  spare_timed_.pop_back();
  check(cudaEventRecord(stamps_.back().event.get(), handle()), "record an event");
}

/// CUDA gives only the time between events. An event happens after it is recorded and before it is seen, and
/// those bounds tie the GPU's clock to the host's, however the two drift.
void GpuStream::read_stamps() {
  using Clock = std::chrono::steady_clock;
  for (; !stamps_.empty() && stamps_.front().position < retired_; stamps_.pop_front()) {
    Stamp& next = stamps_.front();
    Clock::time_point time = Clock::now();
    if (last_stamp_) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, last_stamp_.get(), next.event.get()), "read the GPU's clock");
      const auto elapsed =
          std::chrono::round<Clock::duration>(std::chrono::duration<double, std::milli>{milliseconds});
      time = std::clamp(last_time_ + elapsed, next.recorded, time);
      spare_timed_.push_back(std::move(last_stamp_));
    }
    last_stamp_ = std::move(next.event);
    *next.time = last_time_ = time;
  }
}

bool GpuStream::poll() {
  retire_events();
  read_stamps();
  while (!notifications_.empty() && notifications_.front().position <= retired_) {
    const Task done = std::move(notifications_.front().done);
    notifications_.pop_front();
    done();
  }
  return !notifications_.empty();
}

void GpuStream::synchronize() {
  check(cudaStreamSynchronize(handle()), "finish the GPU's work");
  poll();
}

GpuStream::EventHandle GpuStream::take_event() {
  if (spare_.empty()) retire_events();
  if (spare_.empty()) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    return EventHandle{event};
  }
  EventHandle event = std::move(spare_.back());
  spare_.pop_back();
  return event;
}

void GpuStream::retire_events() {
  while (!pending_.empty()) {
    const cudaError_t status = cudaEventQuery(pending_.front().get());
    if (status == cudaErrorNotReady) {
      cudaGetLastError();  // Or a library might take it for the failure of its next launch.
      return;
    }
    check(status, "finish the GPU's work");
    spare_.push_back(std::move(pending_.front()));
    pending_.pop_front();
    ++retired_;
  }
}

}  // namespace troupe::memory::cuda
