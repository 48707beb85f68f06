#pragma once

#include "pipeline/train/index_check.h"

namespace troupe::pipeline {

/// Data that would make its step fail, or spoil the weights.
class BadData : public Refusal {
 public:
  using Refusal::Refusal;
};

/// Looks at rows before the devices get them, for a NaN, an id or a label out of range, and an infinity where
/// it cannot be a mask. What the loss does not depend on may hold anything.
class DataCheck {
 public:
  /// The user's number for a row of the examples.
  using RowNumber = std::function<std::int64_t(std::int64_t row)>;

  /// What the caller knows of the floats in them.
  enum class Rows : std::uint8_t { unseen, finite };

  /// For `rows` rows at a time, of data like `examples`.
  DataCheck(const Objective& objective, const Examples& examples, std::int64_t rows, bool evaluating);

  /// Throws BadData, naming the row. `count` is a multiple of the rows that it takes at a time.
  void check(const Examples& examples, std::int64_t first, std::int64_t count,
             const RowNumber& number = std::identity{}, Rows rows = Rows::unseen) const;

 private:
  DataCheck(const graph::Graph& graph, const Objective& objective, const Examples& examples,
            std::int64_t rows);

  void check_floats(const Examples& examples, std::int64_t first, std::int64_t count, const RowNumber& number,
                    Rows rows) const;
  void check_indices(const Examples& examples, std::int64_t first, const RowNumber& number) const;

  std::int64_t rows_;
  std::map<std::string, bool> must_be_finite_;  ///< For each floating-point input.
  IndexCheck indices_;
};

/// Whether it has no NaN and no infinity.
bool is_finite(const Tensor& tensor);

/// Checks a whole evaluation set, a batch at a time.
void check_evaluation_data(const Objective& objective, const Examples& examples, std::int64_t batch_size);

}  // namespace troupe::pipeline
