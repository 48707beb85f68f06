#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string_view>
#include <thread>
#include <utility>

#include "cuda_double/control.h"
#include "cuda_double/device_memory.h"

namespace troupe::cuda_double {

enum class Progress { blocked, advanced, finished };

/// An entry of a stream, which is tried whenever it is at the front until it has finished.
struct Work {
  std::function<Progress()> attempt;
  std::uint64_t ticket = 0;  ///< Its place among all the work ever enqueued.
  bool computes = false;
};

/// A place in a stream.
struct Mark {
  std::shared_ptr<const std::uint64_t> finished;
  std::uint64_t position = 0;

  bool reached() const { return !finished || *finished >= position; }
};

/// Checks a call's memory, and enqueues its work.
using Launch = std::function<void(cudaStream_t)>;

/// What a stream has captured so far.
struct Recording {
  std::thread::id thread;
  bool is_relaxed = false;
  bool is_invalidated = false;
  bool allocates = false;
  std::vector<Launch> launches;
};

}  // namespace troupe::cuda_double

struct CUstream_st {
  int gpu = 0;
  std::optional<troupe::cuda_double::Recording> capture;
  std::deque<troupe::cuda_double::Work> queue;
  std::shared_ptr<std::uint64_t> finished = std::make_shared<std::uint64_t>(0);

  troupe::cuda_double::Mark end() const { return {finished, *finished + queue.size()}; }
};

namespace troupe::cuda_double {

/// Ends a call, which then returns an error. A misuse is also recorded.
struct Rejection {
  std::string reason;
  bool is_misuse = true;
};

inline void require(bool holds, std::string_view misuse) {
  if (!holds) throw Rejection{std::string{misuse}};
}

inline void require_aligned(const void* address, std::size_t alignment) {
  require(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, "misaligned address");
}

/// Memory that a library's kernel uses.
struct Region {
  const void* start = nullptr;
  std::size_t bytes = 0;
  std::size_t alignment = 1;

  bool overlaps(const Region& other) const {
    const auto distance = static_cast<const char*>(other.start) - static_cast<const char*>(start);
    return std::cmp_less(distance, bytes) && std::cmp_less(-distance, other.bytes);
  }
};

struct Gpu {
  explicit Gpu(Bytes capacity) : memory(capacity.count()) {}

  DeviceMemory memory;
  Blocks pinned;
  std::set<std::size_t> loaded_kernels;
  std::set<int> peers;  ///< Whose memory it may access.
  int transfers = 0;    ///< In its streams.
  bool lost = false;
};

/// The state behind all four libraries. It has no thread: work runs inside the calls that ask about it, so it
/// is as late as it can be, and a test with one thread is repeatable.
class Machine : Immovable {
 public:
  explicit Machine(const Options& options);

  /// The one that exists, if any. `mutex` guards it.
  static inline std::unique_ptr<Machine> instance;
  static inline std::mutex mutex;

  /// Why the calling thread's last call was rejected.
  static inline thread_local std::string last_rejection;

  /// Runs the body of an API call, and gives its status: 0 if it returns none, `rejected` if it is rejected.
  template <class Status, class Body>
  static Status serve(Status rejected, const Body& body) {
    Status status{};
    const bool served = try_serve([&](Machine& machine) {
      if constexpr (std::is_void_v<decltype(body(machine))>) {
        body(machine);
      } else {
        status = body(machine);
      }
    });
    return served ? status : rejected;
  }

  const Options& options() const { return options_; }
  std::size_t draw(std::size_t limit) { return random_() % limit; }
  Gpu& gpu(int ordinal) { return gpus_.at(ordinal); }
  std::deque<Gpu>& gpus() { return gpus_; }

  void select(int ordinal);
  int current();

  /// Rejects the call unless the stream is a working one of the calling thread's current GPU.
  void require_current(cudaStream_t stream);
  void require_working(int ordinal);

  /// Rejects the call unless these bytes are in one allocation of the stream's GPU.
  void require_device_memory(cudaStream_t stream, const void* start, std::size_t bytes);

  /// Likewise, but pinned memory will do.
  void require_reachable(cudaStream_t stream, const void* start, std::size_t bytes);
  bool is_pinned(const void* start, std::size_t bytes);

  /// Takes a library's memory from the current GPU, for as long as the result is held.
  std::shared_ptr<std::byte> take_library_memory() {
    if (options_.library_memory == Bytes{}) return nullptr;
    DeviceMemory& memory = gpu(current()).memory;
    return {memory.allocate(options_.library_memory.count()),
            [&memory](std::byte* start) { memory.free(start); }};
  }

  /// Counts a call, and says whether it is to fail.
  bool fails(Call call) { return ++counts[call] == failures[call]; }

  /// Makes and destroys the object behind a handle, and counts it.
  template <class Object>
  Object* create(const char* kind, Object object = {}) {
    ++alive[kind];
    return new Object(std::move(object));
  }
  template <class Object>
  void destroy(const char* kind, Object* object) {
    --alive[kind];
    delete object;
  }

  /// Makes a launch now or, on a stream that is capturing, whenever the graph is launched.
  void submit(cudaStream_t stream, std::size_t bytes, Launch launch, std::size_t kernels = 1);

  /// For what a graph cannot hold. It ruins the stream's capture, if there is one.
  static void forbid_capturing(cudaStream_t stream, std::string_view action);

  /// For what a thread may not do on any stream while it captures, unless it does so in the relaxed mode.
  void forbid_while_thread_captures(std::string_view action) const;

  /// Enqueues a kernel.
  void compute(cudaStream_t stream, std::function<void()> run);

  /// From within a copy: notes whether it overtakes a kernel of its GPU that was enqueued earlier.
  void note_overlap(cudaStream_t stream);

  void enqueue(cudaStream_t stream, std::function<Progress()> attempt);

  /// Enqueues work that sees the memory of its own GPU and of no other.
  void enqueue_on_device(cudaStream_t stream, std::function<void()> run);

  /// Enqueues a library's kernel, which must have been loaded, as a relaxed capture does. The regions are the
  /// output, the workspace and then the inputs.
  void launch(cudaStream_t stream, Call call, std::size_t kernel, const std::vector<Region>& regions,
              std::function<void()> run);

  /// Runs some work, or none.
  void dawdle();

  /// Runs work, and waits for other threads to add more, until the stream is empty.
  void synchronize(cudaStream_t stream);

  /// Finishes a GPU's work, as a call that synchronizes it implicitly would. A parked transfer is a misuse.
  void settle(int ordinal, std::string_view action);

  /// For a call that might do so on the current GPU: the work is finished only to see if a transfer is
  /// parked.
  void may_synchronize(std::string_view action);

  void close_memory();
  void wake() { changed_.notify_all(); }

  std::vector<cudaStream_t> streams;
  std::vector<std::string> misuses;
  std::map<std::string, int> alive;
  std::map<Call, int> counts;
  Load load;
  std::map<Call, int> failures;  ///< The count at which each fails.

 private:
  static bool try_serve(const std::function<void(Machine&)>& body);

  bool run_burst();
  bool step(CUstream_st& stream);

  Options options_;
  std::uint64_t serial_;
  std::mt19937_64 random_;
  std::deque<Gpu> gpus_;
  std::uint64_t tickets_ = 0;
  std::condition_variable_any changed_;
};

}  // namespace troupe::cuda_double
