#pragma once

#include <optional>

#include "graph/builder.h"

// A language model's logits are the largest tensor of its step, and the loss needs only some rows at a time.
namespace troupe::graph {

/// A product with one matrix, and the log-likelihoods that are taken of it, as formulas for chunks of rows.
class LogitChunks {
 public:
  struct Chunk {
    Value product;
    Value likelihoods;
  };

  /// Nothing unless `likelihoods` is a LogLikelihood of a large product. `is_read_once` judges the values
  /// between them.
  static std::optional<LogitChunks> of(Value likelihoods, const std::function<bool(Value)>& is_read_once);

  Value product() const { return product_; }

  /// What the product's addend repeats in each row.
  std::optional<Value> bias() const;

  std::int64_t count() const;

  /// A chunk's rows of a value that has a row for each position.
  Value rows_of(Value x, std::int64_t chunk) const;

  /// `renew` gives what stands for an operand in the graph that is being built.
  Chunk make(std::int64_t chunk, const std::function<Value(Value)>& renew) const;

 private:
  LogitChunks(Value likelihoods, Value product) : likelihoods_(likelihoods), product_(product) {}

  std::int64_t positions() const { return likelihoods_.count(); }
  std::int64_t chunk_rows() const;

  Value likelihoods_;
  Value product_;
};

/// For a graph with no backward pass. `differentiate` does the same by itself.
Graph chunk_logits(Graph graph);

}  // namespace troupe::graph
