#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// What a pipeline shows of its work. None of it changes a result. docs/profiling.md has the details.
struct Observation {
  enum class Nvtx : std::uint8_t { off, stages, nodes };

  /// Steps or requests, counted from 0. Both ends are included.
  struct Window {
    std::int64_t first = 0;
    std::int64_t last = 0;
  };

  Nvtx nvtx = Nvtx::stages;

  /// Limits NVTX, the trace, the page and dumps, and lasts for an NVTX range named "capture".
  std::optional<Window> capture;

  // These are written when the work is over.
  std::filesystem::path trace;  ///< For Perfetto.
  std::filesystem::path html;   ///< One page on where the time and the memory go.

  /// Globs over node names, operator types and module paths. The tensors of those nodes are printed.
  std::vector<std::string> dump;
  std::filesystem::path dump_folder;  ///< Where they are also saved, as .npy files.

  /// Fails the step or request at the first node that turns finite inputs into a NaN.
  bool check_finite = false;

  /// The plan and the measurements as JSON. It too is written when the work is over.
  std::filesystem::path report;
};

}  // namespace troupe
