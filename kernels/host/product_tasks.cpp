#include "kernels/host/product_tasks.h"

#include <algorithm>
#include <utility>

#include "kernels/host/multiply.h"

namespace troupe::kernels::host {

ProductTasks::ProductTasks(const Call& call)
    : columns(call.output.shape.back()), depth(call.inputs[0].shape.back()) {
  const Operand output = Operand::dense(call.output);
  const auto operand = [&](std::size_t i) -> const Operand& {
    return i < call.inputs.size() ? call.inputs[i] : output;
  };
  portable::Layout layout{{output.shape.begin(), output.shape.end() - 1}};
  for (int i = 0; i < operand_count; ++i)
    layout.strides.emplace_back(operand(i).strides.begin(), operand(i).strides.end() - 1);
  const std::int64_t right_row_stride = std::exchange(layout.strides[1].back(), 0);
  layout = portable::collapse(layout);
  if (layout.strides[1].back() != 0) {
    layout.shape.push_back(1);
    for (Strides& strides : layout.strides) strides.push_back(0);
  }
  rows = std::exchange(layout.shape.back(), 1);
  for (int i = 0; i < operand_count; ++i)
    matrices_[i] = {nullptr, operand(i).element, layout.strides[i].back(), operand(i).strides.back()};
  matrices_[1].row_stride = right_row_stride;
  products_ = element_count(layout.shape);
  batches_ = {layout.shape, layout.strides};
}

void ProductTasks::share_evenly(int threads) {
  while (count() % threads != 0 && count() / threads < 8) {
    if (task_rows > task_columns) {
      if (task_rows <= band_rows) return;
      task_rows = even_part(rows, task_rows - tile_rows, tile_rows);
    } else {
      if (task_columns <= tile_columns_max) return;
      task_columns = even_part(columns, task_columns - tile_columns_max, tile_columns_max);
    }
  }
}

ProductTasks::Task ProductTasks::task(const Arguments& arguments, std::int64_t index) const {
  const std::int64_t column = portable::peel(index, divide_up(columns, task_columns)) * task_columns;
  const std::int64_t row = portable::peel(index, divide_up(rows, task_rows)) * task_rows;
  const portable::Offsets<operand_count> offsets = batches_(index);
  const auto placed = [&](int i, std::byte* data) {
    Matrix matrix = matrices_[i];
    matrix.data = advance(data, matrix.element, offsets[i]);
    return matrix;
  };
  const auto other = [&](int i) {
    return i < std::ssize(arguments.inputs) ? placed(i, arguments.inputs[i]).from(row, column) : Matrix{};
  };
  return {.left = placed(0, arguments.inputs[0]).from(row, 0),
          .right = placed(1, arguments.inputs[1]).from(0, column),
          .others = {other(2), other(3)},
          .output = placed(operand_count - 1, arguments.output).from(row, column),
          .rows = std::min(task_rows, rows - row),
          .columns = std::min(task_columns, columns - column),
          .first_column = column};
}

}  // namespace troupe::kernels::host
