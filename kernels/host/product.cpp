#include <algorithm>
#include <utility>

#include "kernels/host/multiply.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

constexpr std::int64_t task_rows_max = 1536;

/// A task is some rows of one product, by the columns of one block.
class ProductKernel final : public TunedKernel {
 public:
  ProductKernel(const Call& call, Threads threads, bool is_packed)
      : TunedKernel(threads),
        element_(call.output.element),
        columns_(call.output.shape.back()),
        depth_(call.inputs[0].shape.back()),
        block_(BlockSize::of(depth_, columns_)) {
    find_matrices(call);
    // With few rows, the time goes to reading the right operand, which is fastest in long runs.
    if (is_unpacked()) {
      block_.columns = even_part(columns_, block_columns_max, tile_columns_max);
    } else if (rows_ <= 2 * tile_rows && matrices_[1].column_stride != 1) {
      block_.columns = vectors_.tile_columns;
    }
    task_rows_ =
        even_part(rows_, element_ == ElementType::float32 ? task_rows_max : task_rows_max / 4, tile_rows);
    share_evenly();
    scratch_floats_ = packed_floats() + sum_floats();
    if (is_packed) use_packing(call);
  }

  Bytes workspace() const override { return Bytes{sizeof(float) * scratch_floats_ * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t cost =
        std::max<std::int64_t>(task_rows_ / 8, 1) * std::min(block_.columns, columns_) * depth_;
    threads_.share(tasks(), cost, [&](Share share) {
      float* scratch = floats(arguments.workspace) + share.member * scratch_floats_;
      Product next = task(arguments, share.first);
      for (std::int64_t index = share.first; index < share.end; ++index) {
        const Product current =
            std::exchange(next, index + 1 < share.end ? task(arguments, index + 1) : Product{});
        carry_out(current, next, scratch);
      }
    });
  }

 private:
  /// Products that share a right operand, and whose rows follow on evenly, become one taller product.
  void find_matrices(const Call& call) {
    const Operand output = Operand::dense(call.output);
    const std::int64_t row_axis = std::ssize(output.shape) - 2;
    const Operand* operands[] = {&call.inputs[0], &call.inputs[1],
                                 call.inputs.size() > 2 ? &call.inputs[2] : &output, &output};
    portable::Layout layout{{output.shape.begin(), output.shape.end() - 1}};
    for (const Operand* operand : operands)
      layout.strides.emplace_back(operand->strides.begin(), operand->strides.end() - 1);
    layout.strides[1].back() = 0;
    layout = portable::collapse(layout);
    if (layout.strides[1].back() != 0) {
      layout.shape.push_back(1);
      for (Strides& strides : layout.strides) strides.push_back(0);
    }
    rows_ = std::exchange(layout.shape.back(), 1);
    for (int i = 0; i < 4; ++i)
      matrices_[i] = {nullptr, operands[i]->element, layout.strides[i].back(), operands[i]->strides.back()};
    matrices_[1].row_stride = call.inputs[1].strides[row_axis];
    products_ = element_count(layout.shape);
    batches_ = {layout.shape, layout.strides};
  }

  /// Each further cut packs or reads an operand once more, so there are only enough for even shares.
  void share_evenly() {
    while (tasks() % threads_.count() != 0 && tasks() < 8 * threads_.count()) {
      if (task_rows_ > block_.columns) {
        if (task_rows_ <= band_rows) return;
        task_rows_ = even_part(rows_, task_rows_ - tile_rows, tile_rows);
      } else {
        if (block_.columns <= tile_columns_max) return;
        block_.columns = even_part(columns_, block_.columns - tile_columns_max, tile_columns_max);
      }
    }
  }

  /// A block lies within a group of columns. Only its last, partial panel needs scratch memory.
  void use_packing(const Call& call) {
    packing_ = Packing::of(call);
    block_.columns = rows_ <= thin_rows_max ? tile_columns_max : Packing::group_columns;
    while (block_.columns > tile_columns_max && tasks() % threads_.count() != 0) block_.columns /= 2;
  }

  std::int64_t tasks() const {
    return products_ * divide_up(rows_, task_rows_) * divide_up(columns_, block_.columns);
  }

  bool is_unpacked() const {
    return is_thin({.left = matrices_[0], .right = matrices_[1], .rows = rows_, .depth = depth_});
  }

  /// A block's panels and a band, or a thin product's sums.
  std::int64_t packed_floats() const {
    const std::int64_t columns = round_up(block_.columns, tile_columns_max);
    if (is_unpacked()) return std::max(block_.depth * tile_columns_max, rows_ * columns);
    return block_.depth * columns +
           (matrices_[0].has_float_rows() ? 0 : band_rows * band_stride(block_.depth));
  }

  /// Sums that will be rounded to 16 bits wait in floats until they are complete.
  std::int64_t sum_floats() const {
    return element_ == ElementType::float32 ? 0 : task_rows_ * block_.columns;
  }

  Product task(const Arguments& arguments, std::int64_t index) const {
    const std::int64_t column = portable::peel(index, divide_up(columns_, block_.columns)) * block_.columns;
    const std::int64_t row = portable::peel(index, divide_up(rows_, task_rows_)) * task_rows_;
    const portable::Offsets<4> offsets = batches_(index);
    const auto matrix = [&](int i, std::byte* data) {
      Matrix placed = matrices_[i];
      placed.data = advance(data, placed.element, offsets[i]);
      return placed;
    };
    const Product whole{.left = matrix(0, arguments.inputs[0]),
                        .right = matrix(1, arguments.inputs[1]),
                        .addend = arguments.inputs.size() > 2 ? matrix(2, arguments.inputs[2]) : Matrix{},
                        .output = matrix(3, arguments.output),
                        .rows = rows_,
                        .columns = columns_,
                        .depth = depth_,
                        .packed = {packing_ ? &*packing_ : nullptr, arguments.inputs[1]}};
    return part_of(whole, row, column, task_rows_, block_.columns);
  }

  void carry_out(Product task, const Product& next, float* scratch) const {
    if (element_ == ElementType::float32)
      return multiply_through(vectors_, task, next, block_.depth, scratch);
    float* sums = scratch + packed_floats();
    const Matrix destination = std::exchange(
        task.output, {reinterpret_cast<std::byte*>(sums), ElementType::float32, block_.columns, 1});
    multiply_through(vectors_, task, next, block_.depth, scratch);
    for (std::int64_t row = 0; row < task.rows; ++row)
      vectors_.narrow(element_, sums + row * block_.columns, task.columns, destination.from(row, 0).data);
  }

  ElementType element_;
  std::int64_t columns_;
  std::int64_t depth_;
  BlockSize block_;
  std::int64_t rows_ = 0;
  std::int64_t products_ = 0;
  Matrix matrices_[4];  ///< Left, right, addend and output, but for their addresses.
  portable::Walk<4> batches_;
  std::int64_t task_rows_ = 0;
  std::int64_t scratch_floats_ = 0;  ///< For each thread.
  std::optional<Packing> packing_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_product(const Call& call, Threads threads, bool is_packed) {
  if (call.inputs[0].shape.back() == 0) return nullptr;
  return std::make_unique<ProductKernel>(call, threads, is_packed);
}

}  // namespace troupe::kernels::host
