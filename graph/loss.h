#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace troupe::graph {

/// The name of the input that holds a micro-batch's labels.
inline constexpr std::string_view labels_input = "troupe.labels";

/// The float64 scalar inputs that weigh a micro-batch's loss start with this name.
inline constexpr std::string_view loss_scale_input = "troupe.loss_scale";

/// The input for one term of a loss. Most have a single term, whose input is `loss_scale_input` itself.
std::string loss_scale_name(std::size_t term);

inline constexpr std::string_view accuracy_output = "accuracy";

/// Cross-entropy does not count a position with this label.
inline constexpr std::int64_t ignored_label = -100;

struct Loss {
  enum class Kind : std::uint8_t {
    /// Of the first output. Labels are integers with the shape of its axes but for the classes'; one out of
    /// range raises a Fault.
    cross_entropy,

    /// Of the first output. Labels have its shape, give or take axes of size 1.
    mean_squared_error,

    /// Of the first output, as logits. Labels are as for the mean squared error.
    binary_cross_entropy,

    /// The mean of `output`.
    model_output,
  };

  Kind kind = Kind::cross_entropy;
  std::string output;

  /// Scores position t against label t + 1, along the labels' last axis.
  bool shift_labels = false;

  /// Of cross-entropy. By default the graph says; see graph/class_axis.h.
  std::optional<std::int64_t> class_axis;

  double label_smoothing = 0;

  /// A language model's perplexity says as much, and needs no logits to be kept whole.
  bool has_accuracy() const {
    return kind == Kind::binary_cross_entropy ||
           (kind == Kind::cross_entropy && (!shift_labels || label_smoothing > 0));
  }
};

/// For a loss over labels, leaves its value at each position as the only output. `labels` is the
/// micro-batch's. The new nodes get `origin`, which is the last model node's. Throws Refusal where labels and
/// output do not suit.
Graph add_position_losses(Graph graph, const Loss& loss, const std::optional<TensorType>& labels,
                          Origin origin);

/// Leaves the micro-batch's share of the whole batch's loss as the only output: a scalar, in float64 for a
/// float64 model and otherwise in float32. It is the sum of each output, times its `loss_scale_name`. A loss
/// over labels first has its `add_position_losses`. In an evaluation, the share of any accuracy follows it.
Graph add_loss(Graph graph, const Loss& loss, const std::optional<TensorType>& labels, Origin origin,
               bool evaluating = false);

/// For a loss over labels, the scale that makes its sum a mean: that of every micro-batch of a batch with
/// these `labels`. With nothing to count, it is 0.
double mean_scale(const Loss& loss, const Tensor& labels);

}  // namespace troupe::graph
