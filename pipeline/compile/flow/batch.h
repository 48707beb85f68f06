#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/model.h"
#include "io/stored_tensor.h"

namespace troupe::pipeline {

/// Takes a model's inputs from `offered`, as the element types that it wants, and ignores the rest. Throws
/// Refusal for a shape that the model rules out. The batch axis is left for `find_batch` to judge. A
/// decoder's cache may be left out; see caches.h. What earlier rounds have carried is kept.
io::StoredTensors suit_to_model(const graph::Model& model, const io::StoredTensors& offered);

/// Stands in for an input of which only the type is known. Reading it throws Refusal.
io::StoredTensor shape_only(const std::string& name, TensorType type);

/// Which inputs hold rows, on axis 0. The others go whole to every micro-batch.
struct Batch {
  std::vector<std::string> inputs;
  std::int64_t rows = 1;

  /// The only number of rows that the model takes at once, if it fixes one.
  std::optional<std::int64_t> fixed_rows;

  bool has(std::string_view name) const { return std::ranges::find(inputs, name) != inputs.end(); }
};

/// Throws Refusal for unequal row counts, and for a name in `whole` that is no input.
Batch find_batch(const graph::Model& model, const io::StoredTensors& inputs,
                 std::span<const std::string> whole);

/// The sizes of `count` micro-batches, or of one for each row if there are fewer. The larger come first.
std::vector<std::int64_t> split_rows(std::int64_t rows, std::int64_t count);

/// Binds `rows` rows of the batch, and refers to `inputs` and `batch`. An input whose value decides a shape
/// is read whole, so it must not be one of the batch's unless these are all of its rows.
graph::Binding bind_rows(const io::StoredTensors& inputs, const Batch& batch, std::int64_t rows);

/// What the runtime feeds as graph::random_key_input.
Tensor random_key(std::uint64_t seed, std::int64_t step, std::int64_t first_row);

}  // namespace troupe::pipeline
