#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "base/immovable.h"
#include "troupe/bytes.h"

// A test double of the CUDA runtime, cuBLASLt, cuDNN and NCCL, as strict as their documents allow. A test
// links troupe_gpu_double, and holds a `Gpus` for as long as it uses any. See docs/gpu.md.
namespace troupe::cuda_double {

struct Options {
  int count = 2;
  Bytes memory = 256_MiB;  ///< Of each.
  std::uint64_t seed = 0;  ///< Decides how late, and in what order, streams run.

  /// A GPU's streams share one hardware queue, which exposes deadlocks. Otherwise they overtake each other,
  /// which exposes missing waits.
  bool one_queue = seed % 2 == 1;

  /// cuBLASLt and cuDNN find no algorithm for anything.
  bool libraries_decline = false;

  /// How long a synchronization waits, with nothing moving, before it is called a deadlock.
  std::chrono::milliseconds patience{30'000};

  /// TROUPE_GPU_FAST_PATHS is set to this.
  bool fast_paths = true;

  /// What each cuBLASLt handle and each communicator takes of its GPU's memory.
  Bytes library_memory;
};

/// The calls that are counted, and how each fails on request.
enum class Call {
  allocate,       ///< Out of memory.
  pin,            ///< Out of memory.
  copy,           ///< Refused at once.
  pageable_copy,  ///< A cudaMemcpy of some bytes. Refused at once.
  kernel,         ///< One of troupe's own. It crashes when it runs, and its GPU is lost.
  matmul,         ///< Refused at once.
  convolution,    ///< Refused at once.
  join,           ///< The communicator reports an error in place of becoming ready.
  transfer,       ///< A group of sends or receives never finishes, and only its own communicator says so.
  attention,      ///< Refused at once.
  instantiate,    ///< Of a graph. Out of memory.
  replay,         ///< Of a graph, whose calls count too. Refused at once.

  // These are only counted.
  peer_copy,    ///< Between GPUs, with no host on the way.
  synchronize,  ///< The host waits for a stream, or frees memory.
  slow_matmul,  ///< In 16 bits, with a row that is no aligned multiple of 16 bytes.
  overlap,      ///< A copy runs before an earlier kernel of its GPU has.
};

/// What has been asked of all GPUs. Copies count as kernels.
struct Load {
  std::int64_t launches = 0;  ///< By the host, of a kernel or a whole graph.
  std::int64_t kernels = 0;
  std::int64_t bytes = 0;  ///< Of the kernels' operands, each counted once.
};

/// The GPUs that exist while this object does. When it ends, each leak, and each misuse that was not taken,
/// fails the running test. Any thread may call it.
class Gpus : Immovable {
 public:
  explicit Gpus(const Options& options = {});
  ~Gpus();

  /// Makes the `nth` such call from now fail, counting from 1 over all GPUs.
  void fail(Call call, int nth = 1);

  int count(Call call) const;
  Load load() const;

  /// The most memory that was allocated on a GPU at once.
  Bytes peak(int gpu) const;

  /// What was done so far that real GPUs would refuse, or might hang on.
  std::vector<std::string> take_misuses();

  /// The allocations and handles that are alive, such as "2 streams".
  std::vector<std::string> leaks() const;
};

}  // namespace troupe::cuda_double
