#pragma once

#include <vector>

#include "graph/decoder/batch_graph.h"

namespace troupe::pipeline {

/// The few shapes that generation compiles for. A micro-batch is padded to one of them.
class BatchShapes {
 public:
  /// For up to `tokens` in a micro-batch, and `sequences` dealt out over as many micro-batches as `stages`.
  BatchShapes(std::int64_t tokens, std::int64_t sequences, std::int64_t stages);

  /// The last has the most tokens, and samples the most.
  const std::vector<graph::BatchShape>& all() const { return shapes_; }
  graph::BatchShape largest() const { return shapes_.back(); }

  /// The cheapest that has room for this.
  graph::BatchShape holding(graph::BatchShape needed) const;

  /// The most tokens, up to so many, that some shape with room for `needed.sampled` takes with no padding.
  std::int64_t filled_by(graph::BatchShape needed) const;

 private:
  std::vector<graph::BatchShape> shapes_;
};

}  // namespace troupe::pipeline
