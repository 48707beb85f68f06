#include <algorithm>
#include <numeric>
#include <span>

#include "kernels/host/multiply.h"
#include "kernels/host/tuned.h"

// The rows of one group are copied together, a band at a time, and multiplied as any others are. A matrix
// that no row has chosen is never read.
namespace troupe::kernels::host {
namespace {

constexpr std::int64_t group_band_rows = 32 * tile_rows;

/// What the two passes share. The workspace starts with the rows in the order of their groups.
class GroupedKernel : public TunedKernel {
 public:
  GroupedKernel(const Call& call, Threads threads, std::int64_t group_count)
      : TunedKernel(threads),
        call_(call),
        element_(call.output.element),
        rows_(call.inputs[0].shape[0]),
        depth_(call.inputs[0].shape[1]),
        columns_(call.output.shape.back()),
        group_count_(group_count) {}

  Bytes workspace() const final {
    return order_bytes() + Bytes{sizeof(float) * scratch_floats_ * threads_.count()};
  }

 protected:
  using Rows = std::span<const std::int64_t>;

  struct Order {
    std::span<std::int64_t> rows;
    std::span<std::int64_t> ends;    ///< By group. Rows out of range come last, as one more.
    std::span<std::int64_t> chosen;  ///< The groups that have rows.

    Rows of(std::int64_t group) const {
      return rows.first(ends[group]).subspan(group > 0 ? ends[group - 1] : 0);
    }
  };

  Order sort_rows(const Arguments& arguments) const {
    auto* memory = reinterpret_cast<std::int64_t*>(arguments.workspace);
    const std::span rows(memory, rows_);
    const std::span ends(memory + rows_, group_count_ + 1);
    const auto group_of = [&](std::int64_t row) {
      const auto group = portable::at<std::int64_t>(arguments.inputs[1], row * call_.inputs[1].strides[0]);
      return group >= 0 && group < group_count_ ? group : group_count_;
    };
    std::ranges::fill(ends, 0);
    for (std::int64_t row = 0; row < rows_; ++row) ++ends[group_of(row)];
    std::int64_t* const chosen = ends.data() + ends.size();
    std::size_t chosen_count = 0;
    for (std::int64_t group = 0; group < group_count_; ++group) {
      if (ends[group] > 0) chosen[chosen_count++] = group;
    }
    std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), std::int64_t{0});
    for (std::int64_t row = 0; row < rows_; ++row) rows[ends[group_of(row)]++] = row;
    return {rows, ends, {chosen, chosen_count}};
  }

  float* scratch_of(const Arguments& arguments, Share share) const {
    return floats(arguments.workspace + order_bytes().count()) + share.member * scratch_floats_;
  }

  /// The last two axes of an input, at a place on the axis before them if it has one.
  Matrix matrix_of(const Arguments& arguments, std::size_t input, std::int64_t group = 0) const {
    const Operand& operand = call_.inputs[input];
    return {advance(arguments.inputs[input], operand.element, group * operand.strides[0]), operand.element,
            operand.strides.end()[-2], operand.strides.back()};
  }

  void copy_rows(const Matrix& from, Rows rows, std::int64_t columns, const Matrix& to) const {
    for (std::int64_t place = 0; const std::int64_t row : rows)
      vectors_.widen(from.element, from.from(row, 0).data, from.column_stride, columns,
                     floats(to.from(place++, 0).data));
  }

  static Rows band_of(Rows rows, std::size_t first) {
    return rows.subspan(first, std::min<std::size_t>(group_band_rows, rows.size() - first));
  }

  Call call_;
  ElementType element_;
  std::int64_t rows_;
  std::int64_t depth_;
  std::int64_t columns_;
  std::int64_t group_count_;
  std::int64_t scratch_floats_ = 0;  ///< For each thread.

 private:
  Bytes order_bytes() const {
    return memory::aligned(Bytes{sizeof(std::int64_t) * (rows_ + 2 * group_count_ + 1)});
  }
};

/// A task is the rows of one group, by a block of columns.
class GroupedProductKernel final : public GroupedKernel {
 public:
  /// `dequantize` makes one column of a matrix, if they are quantised.
  GroupedProductKernel(const Call& call, Threads threads, std::unique_ptr<TunedKernel> dequantize)
      : GroupedKernel(call, threads, call.inputs[2].shape[0]),
        dequantize_(std::move(dequantize)),
        block_(BlockSize::of(depth_, dequantize_ ? std::min(columns_, tile_columns_max) : columns_)),
        band_rows_(std::min(rows_, group_band_rows)) {
    scratch_floats_ = scratch_floats_max(block_) + band_rows_ * (band_stride(depth_) + block_.columns) +
                      (dequantize_ ? block_.columns * depth_ : 0);
  }

  void launch(const Arguments& arguments) const override {
    const Order order = sort_rows(arguments);
    const Matrix output{arguments.output, element_, columns_, 1};
    for (const std::int64_t row : order.of(group_count_))
      std::fill(output.from(row, 0).data, output.from(row + 1, 0).data, std::byte{});
    const std::int64_t blocks = divide_up(columns_, block_.columns);
    threads_.share(std::ssize(order.chosen) * blocks, block_.columns * depth_, [&](Share share) {
      for (std::int64_t task = share.first; task < share.end; ++task) {
        const std::int64_t group = order.chosen[task / blocks];
        multiply(arguments, group, order.of(group), task % blocks * block_.columns,
                 scratch_of(arguments, share));
      }
    });
  }

 private:
  void multiply(const Arguments& arguments, std::int64_t group, Rows rows, std::int64_t column,
                float* scratch) const {
    float* const left = scratch + scratch_floats_max(block_);
    float* const sums = left + band_rows_ * band_stride(depth_);
    Product product{.left = float_rows(left, band_stride(depth_)),
                    .output = float_rows(sums, block_.columns),
                    .columns = std::min(block_.columns, columns_ - column),
                    .depth = depth_};
    product.right = dequantize_ ? dequantized(arguments, group, column, sums + band_rows_ * block_.columns)
                                : matrix_of(arguments, 2, group).from(0, column);
    for (std::size_t first = 0; first < rows.size(); first += group_band_rows) {
      const Rows band = band_of(rows, first);
      copy_rows(matrix_of(arguments, 0), band, depth_, product.left);
      product.rows = std::ssize(band);
      multiply_through(vectors_, product, {}, block_, scratch);
      for (std::int64_t place = 0; const std::int64_t row : band)
        vectors_.narrow(element_, sums + place++ * block_.columns, product.columns,
                        advance(arguments.output, element_, row * columns_ + column));
    }
  }

  Matrix dequantized(const Arguments& arguments, std::int64_t group, std::int64_t first,
                     float* memory) const {
    const Matrix block{reinterpret_cast<std::byte*>(memory), element_, 1, depth_};
    for (std::int64_t column = first; column < std::min(first + block_.columns, columns_); ++column) {
      const auto part = [&](std::size_t input) {
        return matrix_of(arguments, input, group).from(column, 0).data;
      };
      std::byte* const inputs[] = {part(2), part(3), part(4)};
      dequantize_->launch({inputs, block.from(0, column - first).data});
    }
    return block;
  }

  std::unique_ptr<TunedKernel> dequantize_;
  BlockSize block_;
  std::int64_t band_rows_;
};

/// A task is a square of one group's matrix.
class GroupedGradientKernel final : public GroupedKernel {
 public:
  GroupedGradientKernel(const Call& call, Threads threads)
      : GroupedKernel(call, threads, call.output.shape[0]) {
    scratch_floats_ = scratch_floats_max({group_band_rows, side}) + (2 * group_band_rows + side) * stride;
  }

  void launch(const Arguments& arguments) const override {
    const Order order = sort_rows(arguments);
    const bool is_in_place = arguments.inputs.size() > 3 && arguments.inputs[3] == arguments.output;
    const std::int64_t across = divide_up(columns_, side);
    const std::int64_t squares = divide_up(depth_, side) * across;
    threads_.share((is_in_place ? std::ssize(order.chosen) : group_count_) * squares, side * side,
                   [&](Share share) {
                     for (std::int64_t task = share.first; task < share.end; ++task) {
                       const std::int64_t group = is_in_place ? order.chosen[task / squares] : task / squares;
                       sum_up(arguments, {group, task % squares / across * side, task % across * side},
                              order.of(group), scratch_of(arguments, share));
                     }
                   });
  }

 private:
  static constexpr std::int64_t side = 3 * tile_columns_max;
  static constexpr std::int64_t stride = band_stride(side);

  struct Square {
    std::int64_t group;
    std::int64_t row;
    std::int64_t column;
  };

  void sum_up(const Arguments& arguments, Square square, Rows rows, float* scratch) const {
    const Matrix left = float_rows(scratch + scratch_floats_max({group_band_rows, side}), stride);
    const Matrix right = left.from(group_band_rows, 0);
    const Matrix sums = right.from(group_band_rows, 0);
    Product product{.left = {left.data, left.element, 1, stride},
                    .right = right,
                    .addend = sums,
                    .output = sums,
                    .rows = std::min(side, depth_ - square.row),
                    .columns = std::min(side, columns_ - square.column)};
    if (arguments.inputs.size() > 3) {
      unpack(vectors_, matrix_of(arguments, 3, square.group).from(square.row, square.column), product.rows,
             product.columns, floats(sums.data), stride);
    } else {
      std::fill_n(floats(sums.data), product.rows * stride, 0.0F);
    }
    for (std::size_t first = 0; first < rows.size(); first += group_band_rows) {
      const Rows band = band_of(rows, first);
      copy_rows(matrix_of(arguments, 0).from(0, square.row), band, product.rows, left);
      copy_rows(matrix_of(arguments, 2).from(0, square.column), band, product.columns, right);
      product.depth = std::ssize(band);
      multiply_through(vectors_, product, {}, {group_band_rows, side}, scratch);
    }
    const Matrix output = Matrix{arguments.output, element_, columns_, 1}.from(
        square.group * depth_ + square.row, square.column);
    for (std::int64_t row = 0; row < product.rows; ++row)
      vectors_.narrow(element_, floats(sums.from(row, 0).data), product.columns, output.from(row, 0).data);
  }
};

}  // namespace

std::unique_ptr<TunedKernel> tune_grouped_product(const Call& call, Threads threads) {
  const auto& grouped = std::get<GroupedMatMul>(call.primitive);
  const std::int64_t depth = call.inputs[0].shape[1];
  if (depth == 0) return nullptr;
  if (grouped.pass == GroupedMatMul::Pass::weight_gradient)
    return std::make_unique<GroupedGradientKernel>(call, threads);
  if (!grouped.quantization) return std::make_unique<GroupedProductKernel>(call, threads, nullptr);

  Call column{Dequantize{grouped.quantization->packing, 0, grouped.quantization->block},
              {},
              {call.output.element, {depth}}};
  for (const Operand& input : std::span{call.inputs}.subspan(2))
    column.inputs.push_back({input.element, {input.shape.back()}, {input.strides.back()}});
  std::unique_ptr<TunedKernel> dequantize = tune_dequantize(column, Threads{1});
  return dequantize ? std::make_unique<GroupedProductKernel>(call, threads, std::move(dequantize)) : nullptr;
}

}  // namespace troupe::kernels::host
