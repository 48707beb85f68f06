#pragma once

#include "graph/decoder/batch_graph.h"
#include "pipeline/generate/sequence.h"

namespace troupe::pipeline {

/// Tokens of a sequence that follow each other.
struct Chunk {
  SharedSequence sequence;
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool samples() const { return first + count == sequence->length(); }
};

/// A micro-batch of generation, as its program takes it.
struct TokenBatch {
  /// The chunks' sequences have their pages.
  TokenBatch(std::span<const Chunk> chunks, graph::BatchShape padded, std::int64_t context,
             std::int64_t vocabulary);

  graph::BatchShape shape;
  Tensors inputs;
  std::vector<std::pair<SharedSequence, std::int64_t>> sampled;  ///< Each with its row of the output.
  std::int64_t prompt_tokens = 0;
  std::int64_t decodes = 0;
};

}  // namespace troupe::pipeline
