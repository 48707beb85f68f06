#pragma once

#include <optional>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph {

/// The gradient for one value, gathered from its readers, who must come in order of falling origin. Each
/// addition has the origin of the term that it adds, so a sum only travels towards the first stage.
class GradientSum {
 public:
  explicit GradientSum(Shape shape) : shape_(std::move(shape)) {}

  void add(Value gradient);

  /// Adds the gradient for a slice. Slices wait, so that they can be concatenated rather than each padded.
  void add_slice(Slice where, Value gradient);

  /// Leaves the builder at the origin of the last reader.
  Value finish() &&;

  struct Piece {
    Shape start;
    Value gradient;
  };

 private:
  Shape shape_;
  std::optional<Value> total_;
  std::vector<Piece> pieces_;
  Origin last_reader_ = 0;
};

}  // namespace troupe::graph
