#pragma once

#include <cstdint>
#include <string>

#include "base/immovable.h"

// NVTX, in the domain "troupe".
namespace troupe::trace {

/// What a range stands for, which decides its colour.
enum class Activity : std::uint8_t {
  forward,
  input_gradient,
  weight_gradient,
  backward,
  send,
  receive,
  update,
  load,
  wait,
  node,
  job,
  rebalance,
  user,
  prompt,
  decode,
};

struct Label {
  std::string name;
  Activity activity = Activity::forward;
  int stage = -1;  ///< The category, unless it is negative.
  std::int64_t micro_batch = 0;
};

/// Whether a profiler takes NVTX calls. If none does, they are not worth preparing.
bool is_attached();

/// Open for this object's life. It must begin and end on one thread, around the launches, for Nsight Systems
/// to project it onto the GPU's rows.
class Range : Immovable {
 public:
  explicit Range(const Label& label);
  ~Range();
};

/// A range that may overlap others, and end on another thread.
class Lifetime : Immovable {
 public:
  explicit Lifetime(const Label& label);

  /// With a registered name, which is what `nsys --capture-range=nvtx` looks for.
  explicit Lifetime(const char* trigger);
  ~Lifetime();

 private:
  std::uint64_t identity_ = 0;
};

/// Names the category of a stage's ranges.
void name_stage(int stage, const std::string& name);

/// Names the calling thread for profilers and debuggers.
void name_thread(const std::string& name);

}  // namespace troupe::trace
