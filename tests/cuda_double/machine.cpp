#include "cuda_double/machine.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/errors.h"

namespace troupe::cuda_double {
namespace {

/// A thread's choice holds only for the machine that it was made on.
struct Selection {
  std::uint64_t machine = 0;
  int gpu = 0;
};

thread_local Selection selection;
std::uint64_t machines_made = 0;

}  // namespace

Machine::Machine(const Options& options)
    : options_(options), serial_(++machines_made), random_(options.seed) {
  for (int ordinal = 0; ordinal < options.count; ++ordinal) gpus_.emplace_back(options.memory);
}

bool Machine::try_serve(const std::function<void(Machine&)>& body) {
  const std::lock_guard lock{mutex};
  if (!instance) {
    last_rejection = "the test holds no cuda_double::Gpus";
    return false;
  }
  bool served = true;
  try {
    body(*instance);
  } catch (const Rejection& rejection) {
    if (rejection.is_misuse) instance->misuses.push_back(rejection.reason);
    last_rejection = rejection.reason;
    served = false;
  }
  instance->close_memory();
  return served;
}

void Machine::select(int ordinal) {
  require(ordinal >= 0 && ordinal < options_.count, "there is no such GPU");
  selection = {serial_, ordinal};
}

int Machine::current() {
  require(selection.machine == serial_, "the thread has chosen no current GPU");
  require_working(selection.gpu);
  return selection.gpu;
}

void Machine::require_current(cudaStream_t stream) {
  require(std::ranges::count(streams, stream) == 1, "the stream is the default one, or was destroyed");
  require(stream->gpu == current(), "the stream is not of the current GPU");
}

void Machine::require_working(int ordinal) {
  if (gpu(ordinal).lost) throw Rejection{"unspecified launch failure", false};
}

void Machine::require_device_memory(cudaStream_t stream, const void* start, std::size_t bytes) {
  require(gpu(stream->gpu).memory.blocks().hold(start, bytes),
          "the bytes are not within an allocation of the stream's GPU");
}

void Machine::require_reachable(cudaStream_t stream, const void* start, std::size_t bytes) {
  if (!is_pinned(start, bytes)) require_device_memory(stream, start, bytes);
}

bool Machine::is_pinned(const void* start, std::size_t bytes) {
  return std::ranges::any_of(gpus_, [&](const Gpu& gpu) { return gpu.pinned.hold(start, bytes); });
}

void Machine::submit(cudaStream_t stream, std::size_t bytes, Launch launch, std::size_t kernels) {
  launch = [this, bytes, kernels, uncounted = std::move(launch)](cudaStream_t target) {
    load.kernels += static_cast<std::int64_t>(kernels);
    load.bytes += static_cast<std::int64_t>(bytes);
    uncounted(target);
  };
  if (!stream->capture) {
    load.launches += static_cast<std::int64_t>(kernels);
    return launch(stream);
  }
  if (stream->capture->is_invalidated) throw Rejection{"the capture has failed already", false};
  stream->capture->launches.push_back(std::move(launch));
}

void Machine::forbid_capturing(cudaStream_t stream, std::string_view action) {
  if (!stream->capture) return;
  stream->capture->is_invalidated = true;
  throw Rejection{fmt::format("{} during a capture", action)};
}

void Machine::forbid_while_thread_captures(std::string_view action) const {
  for (cudaStream_t stream : streams) {
    if (stream->capture && !stream->capture->is_relaxed &&
        stream->capture->thread == std::this_thread::get_id())
      forbid_capturing(stream, action);
  }
}

void Machine::compute(cudaStream_t stream, std::function<void()> run) {
  enqueue_on_device(stream, std::move(run));
  stream->queue.back().computes = true;
}

void Machine::note_overlap(cudaStream_t stream) {
  const auto is_overtaken = [&](cudaStream_t other) {
    if (other->gpu != stream->gpu || other->queue.empty()) return false;
    return other->queue.front().computes && other->queue.front().ticket < stream->queue.front().ticket;
  };
  if (std::ranges::any_of(streams, is_overtaken)) ++counts[Call::overlap];
}

void Machine::enqueue(cudaStream_t stream, std::function<Progress()> attempt) {
  forbid_capturing(stream, "an event or a transfer");
  stream->queue.push_back({std::move(attempt), ++tickets_});
  wake();
}

void Machine::enqueue_on_device(cudaStream_t stream, std::function<void()> run) {
  enqueue(stream, [this, &own = gpu(stream->gpu), run = std::move(run)] {
    for (Gpu& other : gpus_) {
      if (&other != &own) other.memory.close();
    }
    own.memory.open();
    run();
    return own.lost ? Progress::advanced : Progress::finished;
  });
}

void Machine::launch(cudaStream_t stream, Call call, std::size_t kernel, const std::vector<Region>& regions,
                     std::function<void()> run) {
  std::set<std::size_t>& loaded = gpu(stream->gpu).loaded_kernels;
  if (stream->capture && stream->capture->is_relaxed) {
    may_synchronize("loading a kernel");
    loaded.insert(kernel);
  }
  require(loaded.contains(kernel), "a launch has to load its kernel, which can wait for a parked transfer");
  std::size_t bytes = regions[0].bytes;
  for (const Region& input : std::span{regions}.subspan(2)) bytes += input.bytes;
  submit(stream, bytes, [this, call, regions, run = std::move(run)](cudaStream_t target) {
    for (std::size_t index = 0; index < regions.size(); ++index) {
      require_device_memory(target, regions[index].start, regions[index].bytes);
      require_aligned(regions[index].start, regions[index].alignment);
      for (std::size_t written = 0; written < std::min<std::size_t>(index, 2); ++written) {
        require(!regions[written].overlaps(regions[index]),
                "a library's output or workspace overlaps an operand");
      }
    }
    if (fails(call)) throw Rejection{"the launch failed on request", false};
    compute(target, [workspace = regions[1], run] {
      // Its ends stand for the whole workspace, which is often far larger than the tensors.
      auto* start = static_cast<std::byte*>(const_cast<void*>(workspace.start));
      const std::size_t part = std::min<std::size_t>(workspace.bytes, 1024);
      std::memset(start, garbage, part);
      std::memset(start + workspace.bytes - part, garbage, part);
      run();
    });
  });
}

void Machine::dawdle() {
  if (draw(3) != 0) run_burst();
}

void Machine::synchronize(cudaStream_t stream) {
  forbid_capturing(stream, "synchronizing");
  forbid_while_thread_captures("synchronizing");
  ++counts[Call::synchronize];
  while (!stream->queue.empty()) {
    require_working(stream->gpu);
    if (run_burst()) continue;
    close_memory();
    if (changed_.wait_for(mutex, options_.patience) == std::cv_status::timeout && !run_burst()) {
      gpu(stream->gpu).lost = true;
      throw Rejection{fmt::format("deadlock: a stream of cuda:{} never finishes", stream->gpu)};
    }
  }
  require_working(stream->gpu);
}

void Machine::settle(int ordinal, std::string_view action) {
  forbid_while_thread_captures(action);
  const auto is_busy = [&](cudaStream_t stream) { return stream->gpu == ordinal && !stream->queue.empty(); };
  while (!gpu(ordinal).lost && std::ranges::any_of(streams, is_busy)) {
    if (run_burst()) continue;
    throw Rejection{fmt::format("{} on cuda:{} while a transfer is parked there", action, ordinal)};
  }
}

void Machine::may_synchronize(std::string_view action) {
  forbid_while_thread_captures(action);
  if (gpu(current()).transfers > 0) settle(current(), action);
}

void Machine::close_memory() {
  for (Gpu& gpu : gpus_) gpu.memory.close();
}

/// Lets one stream run ahead of the others, by up to 256 entries. Returns whether any could.
bool Machine::run_burst() {
  if (streams.empty()) return false;
  const std::size_t first = draw(streams.size());
  for (std::size_t index = 0; index < streams.size(); ++index) {
    CUstream_st& stream = *streams[(first + index) % streams.size()];
    if (!step(stream)) continue;
    for (int more = (1 << draw(9)) - 1; more > 0 && step(stream);) --more;
    wake();
    return true;
  }
  return false;
}

bool Machine::step(CUstream_st& stream) {
  if (stream.queue.empty() || gpu(stream.gpu).lost) return false;
  const auto is_ahead = [&](cudaStream_t other) {
    return other->gpu == stream.gpu && !other->queue.empty() &&
           other->queue.front().ticket < stream.queue.front().ticket;
  };
  if (options_.one_queue && std::ranges::any_of(streams, is_ahead)) return false;
  const Progress progress = stream.queue.front().attempt();
  if (progress == Progress::finished) {
    stream.queue.pop_front();
    ++*stream.finished;
  }
  return progress != Progress::blocked;
}

}  // namespace troupe::cuda_double
