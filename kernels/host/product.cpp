#include <algorithm>
#include <utility>

#include "kernels/host/multiply.h"
#include "kernels/host/product_tasks.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

constexpr std::int64_t task_rows_max = 1536;
constexpr std::int64_t task_columns_max = 2048;

/// Multiplies floats. A task is one block wide, unless its blocks can share a copy of the left operand.
class ProductKernel final : public TunedKernel {
 public:
  ProductKernel(const Call& call, Threads threads, bool is_packed)
      : TunedKernel(threads), element_(call.output.element), tasks_(call) {
    // With few rows, the time goes to reading the right operand, which is fastest in long runs.
    if (is_unpacked()) {
      tasks_.task_columns = even_part(tasks_.columns, block_columns_max, tile_columns_max);
    } else if (tasks_.rows <= 2 * tile_rows && tasks_.input(1).column_stride != 1) {
      tasks_.task_columns = vectors_.tile_columns;
    } else if (element_ == ElementType::float32 && !tasks_.input(0).has_float_rows()) {
      tasks_.task_columns = even_part(tasks_.columns, task_columns_max, tile_columns_max);
    } else {
      tasks_.task_columns = BlockSize::of(tasks_.depth, tasks_.columns).columns;
    }
    tasks_.task_rows = even_part(
        tasks_.rows, element_ == ElementType::float32 ? task_rows_max : task_rows_max / 4, tile_rows);
    tasks_.share_evenly(threads.count());
    block_ = BlockSize::of(tasks_.depth, tasks_.task_columns);
    scratch_floats_ = packed_floats() + sum_floats();
    if (is_packed) use_packing(call);
  }

  Bytes workspace() const override { return Bytes{sizeof(float) * scratch_floats_ * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t cost = std::max<std::int64_t>(tasks_.task_rows / 8, 1) *
                              std::min(tasks_.task_columns, tasks_.columns) * tasks_.depth;
    threads_.share(tasks_.count(), cost, [&](Share share) {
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
  /// A block lies within a group of columns. Only its last, partial panel needs scratch memory.
  void use_packing(const Call& call) {
    packing_ = Packing::of(call);
    std::int64_t& columns = tasks_.task_columns;
    columns = tasks_.rows <= thin_rows_max ? tile_columns_max : Packing::group_columns;
    while (columns > tile_columns_max && tasks_.count() % threads_.count() != 0) columns /= 2;
    block_.columns = columns;
  }

  bool is_unpacked() const {
    return is_thin(
        {.left = tasks_.input(0), .right = tasks_.input(1), .rows = tasks_.rows, .depth = tasks_.depth});
  }

  /// A block's panels and a copy of the left operand, or a thin product's sums.
  std::int64_t packed_floats() const {
    const std::int64_t columns = round_up(tasks_.task_columns, tile_columns_max);
    if (is_unpacked()) return std::max(block_.depth * tile_columns_max, tasks_.rows * columns);
    if (tasks_.input(0).has_float_rows()) return panel_floats(block_);
    const std::int64_t copied_rows = tasks_.task_columns > block_.columns ? tasks_.task_rows : band_rows;
    return panel_floats(block_) + copied_rows * band_stride(block_.depth);
  }

  /// Sums that will be rounded to 16 bits wait in floats until they are complete.
  std::int64_t sum_floats() const {
    return element_ == ElementType::float32 ? 0 : tasks_.task_rows * tasks_.task_columns;
  }

  Product task(const Arguments& arguments, std::int64_t index) const {
    const ProductTasks::Task part = tasks_.task(arguments, index);
    return {.left = part.left,
            .right = part.right,
            .addend = part.others[0],
            .output = part.output,
            .rows = part.rows,
            .columns = part.columns,
            .depth = tasks_.depth,
            .packed = {packing_ ? &*packing_ : nullptr, arguments.inputs[1], 0, part.first_column},
            .spare_thread = arguments.spare_thread};
  }

  void carry_out(Product task, const Product& next, float* scratch) const {
    if (element_ == ElementType::float32) return multiply_through(vectors_, task, next, block_, scratch);
    float* sums = scratch + packed_floats();
    const std::int64_t stride = tasks_.task_columns;
    const Matrix destination = std::exchange(task.output, float_rows(sums, stride));
    multiply_through(vectors_, task, next, block_, scratch);
    for (std::int64_t row = 0; row < task.rows; ++row)
      vectors_.narrow(element_, sums + row * stride, task.columns, destination.from(row, 0).data);
  }

  ElementType element_;
  ProductTasks tasks_;
  BlockSize block_;
  std::int64_t scratch_floats_ = 0;  ///< For each thread.
  std::optional<Packing> packing_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_product(const Call& call, Threads threads, bool is_packed) {
  if (call.inputs[0].shape.back() == 0) return nullptr;
  if (const WordUnit* unit = best_vectors().word_unit(call.inputs[0].element))
    return tune_word_product(call, threads, *unit);
  return std::make_unique<ProductKernel>(call, threads, is_packed);
}

}  // namespace troupe::kernels::host
