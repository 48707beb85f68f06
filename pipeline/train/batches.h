#pragma once

#include <cstdint>

#include "io/stored_tensor.h"
#include "memory/tensor_pool.h"

namespace troupe::pipeline {

struct BatchOrder {
  std::int64_t batch_size = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;

  friend bool operator==(const BatchOrder&, const BatchOrder&) = default;
};

/// Where row `index` of an epoch comes from: a permutation of [0, rows) that is fresh for each seed and
/// epoch. Checkpoints count on it never changing.
std::int64_t shuffled_row(std::int64_t index, std::int64_t rows, std::uint64_t seed, std::int64_t epoch);

/// Streams batches from tensors whose rows lie on axis 0. The rows form an endless sequence, epoch after
/// epoch, and a batch that reaches the end of one epoch is filled up from the next. A position counts rows of
/// that sequence, and is all that there is to save.
class Batches {
 public:
  /// Throws Refusal unless all tensors have the same number of rows, and at least one.
  Batches(io::StoredTensors data, BatchOrder order);

  /// Of one epoch.
  std::int64_t rows() const { return rows_; }

  /// Of every batch.
  io::TensorTypes types() const;

  /// Is shown some rows of one tensor that have just been read, and so are in the cache. Several threads may
  /// call it at once.
  using Inspector = std::function<void(const Tensor& rows)>;

  /// Reads the batch at a position into new tensors. A large one takes up to so many threads.
  Tensors read(std::int64_t position, int threads = 1, const Inspector& inspect = {}) const;

  /// The row of the data that stands at a position.
  std::int64_t row_at(std::int64_t position) const;

 private:
  void read_rows(std::int64_t position, const Tensors& batch, std::int64_t first, std::int64_t count,
                 const Inspector& inspect) const;

  io::StoredTensors data_;
  BatchOrder order_;
  std::int64_t rows_;
  memory::TensorPool pool_;
};

}  // namespace troupe::pipeline
