#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/device.h"

namespace troupe {

/// A run of the model that the plan gave to one device. It may hold several of a Model's stages, or part of
/// one.
struct StageStatistics {
  std::string first_node;  ///< "STAGE/NODE", or empty if it has none.
  int device = 0;          ///< A place in the device list.
  Bytes state;             ///< Its weights, gradients, optimizer state and pages.
  Bytes device_memory;     ///< All that its device holds now.
  Bytes device_peak;
  std::chrono::duration<double> busy{};
  int queue_depth = 0;  ///< Passes of micro-batches that it has been given and has not finished.
};

/// A model's score on a set of data.
struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;  ///< The share of the labels that it predicts, under either cross-entropy.
  std::optional<double> perplexity;  ///< For labels along sequences, without smoothing.
};

/// What a Generator has done since it started.
struct TokenCounts {
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_prompt_tokens = 0;  ///< Those of them that were found in the pages, and not computed.
  std::int64_t generated_tokens = 0;
  std::int64_t preemptions = 0;  ///< How often a sequence gave its pages up, to be computed again.
};

struct GeneratorStatistics : TokenCounts {
  std::int64_t running = 0;  ///< Sequences that have pages.
  std::int64_t waiting = 0;
  std::int64_t cache_tokens = 0;         ///< What all the pages hold,
  std::int64_t cache_tokens_in_use = 0;  ///< and those of running sequences.
  std::vector<StageStatistics> stages;
};

}  // namespace troupe
