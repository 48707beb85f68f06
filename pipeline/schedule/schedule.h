#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace troupe::pipeline {

inline constexpr int ranks_max = 1024;
inline constexpr int stages_max = 4096;
inline constexpr int micro_batches_max = 65536;
/// Bounds stages times micro-batches, and so the time and memory that a schedule takes.
inline constexpr std::int64_t forwards_max = std::int64_t{1} << 20;

enum class Pass : std::uint8_t {
  forward,          ///< F
  input_gradient,   ///< I: what the stage before waits for
  weight_gradient,  ///< W: nothing waits for it, so it can fill a bubble
  backward,         ///< B: I and W as one action
};

struct Action {
  int stage = 0;
  Pass pass = Pass::forward;
  int micro_batch = 0;

  friend bool operator==(const Action&, const Action&) = default;
};

char letter_of(Pass pass);

/// Stage, pass and micro-batch: "2F0".
std::string to_string(const Action& action);

/// What each rank runs, in order. Stages form a chain: a forward follows that of the stage before, and an
/// input gradient that of the stage after. A schedule for inference has only forwards.
struct Schedule {
  std::string name;
  int micro_batch_count = 0;
  std::vector<int> rank_of_stage;
  std::vector<std::vector<Action>> actions;  ///< By rank.
  int replica_count = 1;                     ///< Each is a chain of its own; see replicas.h.

  int rank_count() const { return static_cast<int>(actions.size()); }
  int stage_count() const { return static_cast<int>(rank_of_stage.size()); }
  int replica_of(int stage) const { return rank_of_stage[stage] / (rank_count() / replica_count); }
  bool has_backward() const;

  friend bool operator==(const Schedule&, const Schedule&) = default;
};

/// The ranks that a placement of stages spans.
int count_ranks(const std::vector<int>& rank_of_stage);

/// Refuses counts below 1 or beyond the limits above.
void check_size(std::int64_t ranks, std::int64_t stages, std::int64_t micro_batches);

}  // namespace troupe::pipeline
