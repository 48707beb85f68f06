#include <algorithm>
#include <utility>

#include "kernels/host/blocks.h"
#include "kernels/host/packing.h"
#include "kernels/host/tuned.h"

// Every sum is made in the same order, whatever the strides, the other sizes and the threads.
namespace troupe::kernels::host {
namespace {

/// A place in a right operand that was packed ahead.
struct PackedPlace {
  const Packing* packing = nullptr;  ///< Null if it was not.
  std::byte* matrix = nullptr;
  std::int64_t depth = 0;
  std::int64_t column = 0;

  PackedPlace from(std::int64_t down, std::int64_t across) const {
    return {packing, matrix, depth + down, column + across};
  }

  float* data() const { return floats(matrix) + packing->offset_of(depth, column); }
};

/// output [rows, columns] = addend + left [rows, depth] * right [depth, columns]
struct Product {
  Matrix left;
  Matrix right;
  Matrix addend;  ///< Absent if its data is null. It may be the output.
  Matrix output;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  PackedPlace packed;
};

constexpr std::int64_t task_rows_max = 1536;

/// A left operand is read where it lies if it has rows of floats, and otherwise copied, so many rows at a
/// time.
constexpr std::int64_t band_rows = 8 * tile_rows;

/// The extra line spreads a band's rows over the sets of the cache.
constexpr std::int64_t band_stride(std::int64_t depth) { return round_up(depth, 16) + 16; }

/// At most `rows` by `columns` of a product, from a given place on.
Product part_of(const Product& whole, std::int64_t row, std::int64_t column, std::int64_t rows,
                std::int64_t columns) {
  return {.left = whole.left.from(row, 0),
          .right = whole.right.from(0, column),
          .addend = whole.addend.data != nullptr ? whole.addend.from(row, column) : Matrix{},
          .output = whole.output.from(row, column),
          .rows = std::min(rows, whole.rows - row),
          .columns = std::min(columns, whole.columns - column),
          .depth = whole.depth,
          .packed = whole.packed.from(0, column)};
}

/// Whether the right operand is read where it lies, by its rows or by its columns.
bool is_thin(const Product& product) {
  const Matrix& right = product.right;
  return product.rows <= thin_rows_max && product.left.has_float_rows() &&
         right.element == ElementType::float32 &&
         (right.column_stride == 1 || (right.row_stride == 1 && product.depth % 4 == 0));
}

/// All but the right operand, for some rows of a block.
PackedProduct rows_of(const Product& block, std::int64_t row, std::int64_t rows) {
  return {.rows = rows,
          .columns = block.columns,
          .depth = block.depth,
          .left = floats(block.left.from(row, 0).data),
          .left_stride = block.left.row_stride,
          .start = block.addend.data != nullptr ? floats(block.addend.from(row, 0).data) : nullptr,
          .start_stride = block.addend.row_stride,
          .output = floats(block.output.from(row, 0).data),
          .output_stride = block.output.row_stride};
}

/// The right operand is one block, and the addend has rows of floats.
void multiply_by_panels(const Vectors& vectors, const Product& block, const float* panels, Lookahead& ahead,
                        float* band) {
  const bool is_in_place = block.left.has_float_rows();
  const std::int64_t height = is_in_place ? block.rows : even_part(block.rows, band_rows, tile_rows);
  for (std::int64_t row = 0; row < block.rows; row += height) {
    PackedProduct product = rows_of(block, row, std::min(height, block.rows - row));
    product.panels = panels;
    if (!is_in_place) {
      const std::int64_t end = row + product.rows;
      product.left = band;
      product.left_stride = band_stride(block.depth);
      product.next_left =
          lookahead_of(block.left.from(end, 0), {std::min(height, block.rows - end), block.depth});
      unpack(vectors, block.left.from(row, 0), product.rows, block.depth, band, product.left_stride);
    }
    vectors.multiply(product, ahead);
  }
}

void multiply_block(const Vectors& vectors, Product block, Lookahead ahead, float* scratch) {
  if (block.packed.packing != nullptr) {
    const std::int64_t rest = block.columns % vectors.tile_columns;
    const std::int64_t whole = block.columns - rest;
    if (whole > 0)
      multiply_by_panels(vectors, part_of(block, 0, 0, block.rows, whole), block.packed.data(), ahead,
                         scratch);
    if (rest == 0) return;
    block = part_of(block, 0, whole, block.rows, rest);
    block.right = {reinterpret_cast<std::byte*>(block.packed.data()), ElementType::float32, rest, 1};
  }
  pack_panels(vectors, block.right, {block.depth, block.columns}, scratch);
  multiply_by_panels(vectors, block, scratch, ahead,
                     scratch + block.depth * round_up(block.columns, tile_columns_max));
}

Lookahead first_block_of(const Product& product, std::int64_t block_depth) {
  const BlockSize size{std::min(block_depth, product.depth), product.columns};
  if (product.packed.packing == nullptr) return lookahead_of(product.right, size);
  return Lookahead::of_run(product.packed.data(), size.floats());
}

/// Does most of the columns, and returns how many.
std::int64_t multiply_thin(const Vectors& vectors, const Product& thin, std::int64_t block_depth,
                           float* scratch) {
  PackedProduct product = rows_of(thin, 0, thin.rows);
  product.columns -= product.columns % lanes_max;
  const float* right = floats(thin.right.data);
  if (thin.right.column_stride == 1) {
    vectors.multiply_by_rows(product, block_depth, right, thin.right.row_stride, scratch);
  } else {
    vectors.multiply_by_columns(product, block_depth, right, thin.right.column_stride);
  }
  return product.columns;
}

/// Takes a product that is one block wide through its depth, and prefetches the start of `next`.
void multiply_through(const Vectors& vectors, Product product, const Product& next, std::int64_t block_depth,
                      float* scratch) {
  if (product.addend.data != nullptr && !product.addend.has_float_rows()) {
    unpack(vectors, product.addend, product.rows, product.columns, floats(product.output.data),
           product.output.row_stride);
    product.addend = product.output;
  }
  if (product.packed.packing == nullptr && is_thin(product)) {
    const std::int64_t done = multiply_thin(vectors, product, block_depth, scratch);
    if (done == product.columns) return;
    product = part_of(product, 0, done, product.rows, product.columns);
  }
  while (product.depth > block_depth) {
    Product block = product;
    block.depth = block_depth;
    product.left = product.left.from(0, block_depth);
    product.right = product.right.from(block_depth, 0);
    product.packed = product.packed.from(block_depth, 0);
    product.addend = product.output;
    product.depth -= block_depth;
    multiply_block(vectors, block, first_block_of(product, block_depth), scratch);
  }
  multiply_block(vectors, product, first_block_of(next, block_depth), scratch);
}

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
