#pragma once

#include <array>

#include "kernels/host/runs.h"

namespace troupe::kernels::host {

/// Divides a call that multiplies matrices into tasks: some rows of one product, by some columns. Products
/// that share a right operand, and whose rows follow on evenly, become one taller product.
class ProductTasks {
 public:
  struct Task {
    Matrix left;
    Matrix right;
    Matrix others[2];  ///< The further inputs, which have the output's shape. An absent one has no data.
    Matrix output;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::int64_t first_column = 0;
  };

  explicit ProductTasks(const Call& call);

  std::int64_t count() const {
    return products_ * divide_up(rows, task_rows) * divide_up(columns, task_columns);
  }

  /// Makes tasks smaller, but no more than even shares need, since each cut packs or reads an operand once
  /// more.
  void share_evenly(int threads);

  Task task(const Arguments& arguments, std::int64_t index) const;

  /// How an input lies, with no address.
  const Matrix& input(std::size_t number) const { return matrices_[number]; }

  std::int64_t rows = 0;
  std::int64_t columns;
  std::int64_t depth;
  std::int64_t task_rows = 0;
  std::int64_t task_columns = 0;

 private:
  static constexpr int operand_count = 5;

  std::int64_t products_ = 0;
  std::array<Matrix, operand_count> matrices_;
  portable::Walk<operand_count> batches_;
};

}  // namespace troupe::kernels::host
