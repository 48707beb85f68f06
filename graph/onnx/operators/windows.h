#pragma once

#include "graph/onnx/call.h"

/// What Operator::attributes starts with for a sliding window.
#define TROUPE_WINDOW_ATTRIBUTES \
  "auto_pad=|NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides"

namespace troupe::graph::importer {

/// Convolves as the call's attributes say.
Value convolution_of(const Call& call, Value image, Value weights, std::optional<Value> bias);

/// For each spatial axis, the pixel under each tap of each window, as [window..., output...]. One in the
/// padding is out of range.
std::vector<Value> tap_coordinates(const Call& call, const Shape& image, const Shape& window);

}  // namespace troupe::graph::importer
