#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/row_digit.h"

namespace troupe::graph {

/// Where an output keeps the rows of the batch.
struct OutputRows {
  enum class Kind : std::uint8_t {
    absent,      ///< It depends on no row.
    along_axis,  ///< Micro-batches' outputs concatenate along `axis`.
    tangled,     ///< No concatenation is known to give the whole batch's.
  };

  Kind kind = Kind::absent;
  std::int64_t axis = 0;

  friend bool operator==(const OutputRows&, const OutputRows&) = default;
};

/// Why a batch cannot be split.
struct Obstacle {
  Origin origin = 0;
  std::string reason;  ///< Reads on from the node's name: "sums or compares across rows".
};

/// Where one value keeps the rows.
struct ValueRows {
  std::int64_t stride = 0;  ///< See RowDigit::at_stride. 0 if the value depends on no row.

  /// Set if the value, or one before it, mixes the rows or puts them where they cannot be followed.
  std::optional<Obstacle> obstacle;

  /// By input. One that depends on no row has a stride too if it was given room for them, as a mask is.
  std::vector<std::int64_t> input_strides;

  /// For a Gather or Scatter whose indices name each row's own places.
  std::optional<RowDigit> indexed;
};

struct RowAnalysis {
  std::vector<ValueRows> values;    ///< By node.
  std::vector<OutputRows> outputs;  ///< In the order of Graph::outputs.

  /// The first among the outputs. Without one, each row of them follows from the same row of the inputs.
  std::optional<Obstacle> obstacle;
};

/// Follows the rows of the `split_inputs`, which have `rows` entries on axis 0, through a forward graph. A
/// single row cannot be told from any other axis of size 1, so no value of such a graph holds rows. One graph
/// does not show what follows from the number of rows, such as a division by it; see graph/split_proof.h.
RowAnalysis analyse_rows(const Graph& graph, std::span<const std::string> split_inputs, std::int64_t rows);

/// Follows the `length` tokens of one sequence in the same way. Unlike a row, a token may be treated by its
/// position, and may meet the others in a self-attention.
RowAnalysis analyse_tokens(const Graph& graph, const std::string& input, std::int64_t length);

/// Whether an Attention's keys lie along what the analysis has followed.
bool is_self_attention(Value attention, const ValueRows& keys, std::int64_t length);

}  // namespace troupe::graph
