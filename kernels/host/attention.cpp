#include "kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"
#include "kernels/portable/random.h"

// Queries go by in blocks. A block's scores live in the cache, and only for the keys that some query of it
// may see. The gradient finds the weights again in the same way, rather than from the statistics, whose
// rounding would lose a row that a finite mask hides whole. No bit depends on the threads.
namespace troupe::kernels::host {
namespace {

std::int64_t in_panels(std::int64_t columns) {
  return divide_up(columns, panel_columns_max) * panel_columns_max;
}

/// Some queries of one head or, if each head has but one, some heads of one group.
struct QueryBlock {
  std::int64_t batch = 0;
  std::int64_t query = 0;
  std::int64_t head = 0;
  std::int64_t rows = 0;
  std::int64_t first_key = 0;  ///< Starts a panel.
  std::int64_t key_count = 0;
};

/// What all the threads of a launch share.
struct AttentionLayout {
  explicit AttentionLayout(const Call& call)
      : attention(*attention_of(call)),
        sizes(call),
        inputs(call.inputs),
        is_forward(std::holds_alternative<Attention>(call.primitive)),
        has_mask(mask_of(call) != nullptr),
        mask_input(kernels::mask_input(call)),
        row_axis(sizes.queries == 1 ? 2 : 1),
        lanes(row_axis == 1 ? sizes.group() : 1),
        lane_rows(row_axis == 1 ? sizes.queries : sizes.group()),
        block_rows(std::min<std::int64_t>(lane_rows, lane_rows > 256 ? 48 : 24)),
        blocks(lanes * divide_up(lane_rows, block_rows)),
        score_stride(in_panels(sizes.keys) + 16) {}

  /// `stack` numbers a key head of the batch, and `index` one of its `blocks`.
  QueryBlock block(std::int64_t stack, std::int64_t index) const {
    const std::int64_t row = portable::peel(index, blocks / lanes) * block_rows;
    const std::int64_t head = portable::peel(stack, sizes.key_heads) * sizes.group();
    return {stack, row_axis == 1 ? row : 0, head + (row_axis == 1 ? index : row),
            std::min(block_rows, lane_rows - row)};
  }

  /// How many keys the diagonal leaves to a row of a block.
  std::int64_t keys_seen(const QueryBlock& block, std::int64_t row) const {
    if (!attention.diagonal) return sizes.keys;
    const std::int64_t query = block.query + (row_axis == 1 ? row : 0);
    return std::clamp<std::int64_t>(query + *attention.diagonal + 1, 0, sizes.keys);
  }

  Attention attention;
  AttentionSizes sizes;
  std::vector<Operand> inputs;
  bool is_forward;
  bool has_mask;
  std::size_t mask_input;
  std::size_t row_axis;
  std::int64_t lanes;
  std::int64_t lane_rows;
  std::int64_t block_rows;
  std::int64_t blocks;
  std::int64_t score_stride;  ///< No power of two, so that a column is spread over the cache.
};

/// Rows of floats, padded to whole panels.
struct FloatRows {
  float* data = nullptr;
  std::int64_t stride = 0;

  float* operator[](std::int64_t row) const { return data + row * stride; }
};

/// One thread's memory. What the forward pass does not need is empty there.
struct AttentionScratch {
  /// With null, this only finds the `size`.
  AttentionScratch(const AttentionLayout& layout, float* memory) {
    const std::int64_t keys = in_panels(layout.sizes.keys);
    const std::int64_t key_size = in_panels(layout.sizes.key_size);
    const std::int64_t value_size = in_panels(layout.sizes.value_size);
    const std::int64_t backward = layout.is_forward ? 0 : 1;
    const auto take = [&](std::int64_t rows, std::int64_t stride) {
      const std::int64_t first = std::exchange(size, size + rows * stride);
      return FloatRows{memory == nullptr ? nullptr : memory + first, stride};
    };
    key_panels = take(keys, key_size);
    values = take(keys, value_size);
    queries = take(layout.block_rows, key_size);
    weights = take(layout.block_rows, layout.score_stride);
    mask = take(layout.has_mask ? layout.block_rows + 1 : 0, layout.score_stride);
    results = take(layout.block_rows, std::max(key_size, value_size));
    key_rows = take(backward * keys, key_size);
    key_sums = take(backward * keys, key_size);
    value_sums = take(backward * keys, value_size);
    result_gradients = take(backward * layout.block_rows, value_size);
    score_gradients = take(backward * layout.block_rows, layout.score_stride);
    squashed = take(layout.attention.soft_cap > 0 ? backward * layout.block_rows : 0, layout.score_stride);
    dropout = take(layout.attention.dropout ? 1 : 0, layout.score_stride);
  }

  std::int64_t size = 0;
  FloatRows key_panels;  ///< Transposed, a panel of keys at a time.
  FloatRows values;      ///< In panels too for the gradient.
  FloatRows queries;
  FloatRows weights;
  FloatRows mask;  ///< With each column's maximum after the block's rows.
  FloatRows results;
  FloatRows key_rows;
  FloatRows key_sums;
  FloatRows value_sums;
  FloatRows result_gradients;
  FloatRows score_gradients;
  FloatRows squashed;  ///< The tanh within the soft cap.
  FloatRows dropout;   ///< The factors on one row.
};

/// One thread's way through the blocks of one key head.
class HeadAttender {
 public:
  HeadAttender(const AttentionLayout& layout, const Vectors& vectors, const Arguments& arguments,
               const AttentionScratch& scratch, std::int64_t stack)
      : layout_(layout),
        sizes_(layout.sizes),
        vectors_(vectors),
        arguments_(arguments),
        scratch_(scratch),
        stack_(stack),
        width_(vectors.panel_columns) {}

  void attend(std::int64_t index) {
    const QueryBlock block = weigh(index);
    for (std::int64_t row = 0; layout_.attention.dropout && row < block.rows; ++row) {
      draw_dropout(block, row);
      apply_dropout(block, scratch_.weights[row]);
    }
    multiply(scratch_.weights, block.rows, block.key_count, from(scratch_.values, block), sizes_.value_size,
             scratch_.results);
    deliver(scratch_.results, block.rows, sizes_.value_size, output_rows(sizes_.value_size, block));
  }

  void differentiate() {
    for (const FloatRows& sums : {scratch_.key_sums, scratch_.value_sums})
      std::fill(sums[0], sums[sizes_.keys], 0.0F);
    for (std::int64_t index = 0; index < layout_.blocks; ++index) differentiate_block(weigh(index));
    for (const std::size_t input : {1, 2}) {
      const std::int64_t size = input == 1 ? sizes_.key_size : sizes_.value_size;
      const std::int64_t first = stack_ / sizes_.key_heads * sizes_.keys * sizes_.key_heads + key_head();
      std::byte* data =
          advance(arguments_.output + sizes_.gradient_offset(input), sizes_.element, first * size);
      deliver(input == 1 ? scratch_.key_sums : scratch_.value_sums, sizes_.keys, size,
              {data, sizes_.element, sizes_.key_heads * size, 1});
    }
  }

 private:
  void differentiate_block(const QueryBlock& block) const {
    const FloatRows& scores = scratch_.score_gradients;
    stage(input_rows(4, block), block.rows, sizes_.value_size, scratch_.result_gradients);
    multiply_by_panels(scratch_.result_gradients, block, scratch_.values, sizes_.value_size, scores);
    for (std::int64_t row = 0; row < block.rows; ++row) differentiate_row(block, row);
    accumulate(scratch_.weights, block, scratch_.result_gradients, sizes_.value_size, scratch_.value_sums);
    accumulate(scores, block, scratch_.queries, sizes_.key_size, scratch_.key_sums);
    multiply(scores, block.rows, block.key_count, from(scratch_.key_rows, block), sizes_.key_size,
             scratch_.results);
    deliver(scratch_.results, block.rows, sizes_.key_size, output_rows(sizes_.key_size, block));
  }

  /// Goes from the gradient of the weights to that of the products, and leaves the weights dropped out.
  void differentiate_row(const QueryBlock& block, std::int64_t row) const {
    const Attention& attention = layout_.attention;
    float* gradients = scratch_.score_gradients[row];
    if (attention.dropout) {
      draw_dropout(block, row);
      apply_dropout(block, gradients);
    }
    vectors_.softmax_gradient({.factor = attention.scale}, scratch_.weights[row], gradients,
                              padded(block.key_count), gradients);
    if (attention.dropout) apply_dropout(block, scratch_.weights[row]);
    if (attention.soft_cap == 0) return;
    const float* squashed = scratch_.squashed[row];
#pragma omp simd
    for (std::int64_t key = 0; key < block.key_count; ++key)
      gradients[key] *= 1 - squashed[key] * squashed[key];
  }

  void draw_dropout(const QueryBlock& block, std::int64_t row) const {
    const auto& [random, ratio, factor] = *layout_.attention.dropout;
    const portable::RandomStream numbers{random, arguments_.inputs.back(), layout_.inputs.back().strides[0]};
    const std::int64_t first = query_number(block, row) * sizes_.keys + block.first_key;
    for (std::int64_t key = 0; key < block.key_count; ++key)
      scratch_.dropout.data[key] =
          static_cast<float>(numbers(first + key) >= ratio) * static_cast<float>(factor);
  }

  void apply_dropout(const QueryBlock& block, float* row) const {
    vectors_.binary(BinaryFunction::multiply, row, scratch_.dropout.data, block.key_count, row);
  }

  /// Among [batch, heads, queries], where a block's rows follow each other along either axis.
  std::int64_t query_number(const QueryBlock& block, std::int64_t row) const {
    return (block.batch * sizes_.heads + block.head) * sizes_.queries + block.query + row;
  }

  /// Leaves a block's weights in the scratch.
  QueryBlock weigh(std::int64_t index) {
    QueryBlock block = layout_.block(stack_, index);
    block.key_count = layout_.keys_seen(block, block.rows - 1);
    if (layout_.has_mask) narrow_by_mask(block);
    stage_keys(block.first_key + block.key_count);
    stage(input_rows(0, block), block.rows, sizes_.key_size, scratch_.queries);
    multiply_by_panels(scratch_.queries, block, scratch_.key_panels, sizes_.key_size, scratch_.weights);
    for (std::int64_t row = 0; row < block.rows; ++row) weigh_row(block, row);
    return block;
  }

  void weigh_row(const QueryBlock& block, std::int64_t row) const {
    float* scores = scratch_.weights[row];
    const std::int64_t count = padded(block.key_count);
    const std::int64_t seen =
        std::clamp<std::int64_t>(layout_.keys_seen(block, row) - block.first_key, 0, block.key_count);
    auto scale = static_cast<float>(layout_.attention.scale);
    if (const auto cap = static_cast<float>(layout_.attention.soft_cap); cap > 0) {
      vectors_.scale(scores, std::exchange(scale, cap) / cap, nullptr, count, scores);
      vectors_.unary(UnaryFunction::tanh, scores, count, scores);
      if (!layout_.is_forward) std::copy_n(scores, count, scratch_.squashed[row]);
    }
    if (layout_.has_mask)
      vectors_.scale(scores, std::exchange(scale, 1), scratch_.mask[row] + block.first_key, count, scores);
    const std::int64_t live = padded(seen);
    std::fill(scores + seen, scores + live, -INFINITY);
    std::fill(scores + live, scores + count, 0.0F);
    const auto [shift, total] = vectors_.exponentiate(scores, scale, live, scores);
    if (total != 0) vectors_.scale(scores, 1 / total, nullptr, live, scores);
    if (!layout_.is_forward || !layout_.attention.keeps_statistics) return;
    floats(arguments_.output + sizes_.statistics_offset())[query_number(block, row)] =
        shift + std::log(total);
  }

  /// Stages the mask, and drops the keys at either end that it hides from every row.
  void narrow_by_mask(QueryBlock& block) const {
    stage(input_rows(layout_.mask_input, block), block.rows, block.key_count, scratch_.mask);
    float* peaks = scratch_.mask[block.rows];
    std::fill_n(peaks, block.key_count, -INFINITY);
    float lowest_peak = INFINITY;
    for (std::int64_t row = 0; row < block.rows; ++row) {
      const std::int64_t seen = layout_.keys_seen(block, row);
      vectors_.binary(BinaryFunction::maximum, peaks, scratch_.mask[row], seen, peaks);
      const float peak = vectors_.fold(Reduction::maximum, scratch_.mask[row], seen);
      if (peak != -INFINITY) lowest_peak = std::min(lowest_peak, peak);
    }
    const auto is_hidden = [&](std::int64_t key) { return lowest_peak - peaks[key] >= hiding_gap; };
    std::int64_t first = 0;
    std::int64_t end = block.key_count;
    while (end > 0 && is_hidden(end - 1)) --end;
    while (first < end && is_hidden(first)) ++first;
    block.first_key = first / width_ * width_;
    block.key_count = end - block.first_key;
  }

  /// Keys are staged when a block first sees them, so the unused end of a cache costs nothing.
  void stage_keys(std::int64_t end) {
    for (; staged_keys_ < end; staged_keys_ += width_) {
      const std::int64_t count = std::min(width_, sizes_.keys - staged_keys_);
      const auto as_rows = [&](std::size_t input, std::int64_t size, const FloatRows& to) {
        stage(key_rows(input).from(staged_keys_, 0), count, size, {to[staged_keys_], to.stride});
      };
      const auto as_panel = [&](std::size_t input, std::int64_t size, const FloatRows& to) {
        Matrix transposed = key_rows(input).from(staged_keys_, 0);
        std::swap(transposed.row_stride, transposed.column_stride);
        stage(transposed, size, count, {to[staged_keys_], width_});
      };
      as_panel(1, sizes_.key_size, scratch_.key_panels);
      if (layout_.is_forward) {
        as_rows(2, sizes_.value_size, scratch_.values);
      } else {
        as_rows(1, sizes_.key_size, scratch_.key_rows);
        as_panel(2, sizes_.value_size, scratch_.values);
      }
    }
  }

  void stage(const Matrix& matrix, std::int64_t rows, std::int64_t columns, const FloatRows& to) const {
    unpack(vectors_, matrix, rows, columns, to.data, to.stride);
    const std::int64_t end = padded(columns);
    for (std::int64_t row = 0; end > columns && row < rows; ++row)
      std::fill(to[row] + columns, to[row] + end, 0.0F);
  }

  void deliver(const FloatRows& values, std::int64_t rows, std::int64_t columns, const Matrix& to) const {
    for (std::int64_t row = 0; row < rows; ++row)
      vectors_.narrow(to.element, values[row], columns, to.from(row, 0).data);
  }

  void multiply(const FloatRows& left, std::int64_t rows, std::int64_t depth, const FloatRows& right,
                std::int64_t columns, const FloatRows& to) const {
    vectors_.multiply_panels({left.data, left.stride, 1, right.data, right.stride, width_, to.data, to.stride,
                              rows, columns, depth});
  }

  /// to = left * transpose(the block's keys or values)
  void multiply_by_panels(const FloatRows& left, const QueryBlock& block, const FloatRows& panels,
                          std::int64_t size, const FloatRows& to) const {
    vectors_.multiply_panels({left.data, left.stride, 1, panels[block.first_key], width_,
                              width_ * panels.stride, to.data, to.stride, block.rows, block.key_count, size});
  }

  /// The block's keys of `sums` += transpose(left) * right
  void accumulate(const FloatRows& left, const QueryBlock& block, const FloatRows& right, std::int64_t size,
                  const FloatRows& sums) const {
    vectors_.multiply_panels({left.data, 1, left.stride, right.data, right.stride, width_,
                              sums[block.first_key], sums.stride, block.key_count, size, block.rows,
                              /*accumulates=*/true});
  }

  static FloatRows from(const FloatRows& keys, const QueryBlock& block) {
    return {keys[block.first_key], keys.stride};
  }
  std::int64_t padded(std::int64_t columns) const { return (columns + width_ - 1) & -width_; }
  std::int64_t key_head() const { return stack_ % sizes_.key_heads; }

  Matrix input_rows(std::size_t input, const QueryBlock& block) const {
    const ElementType element = layout_.inputs[input].element;
    const Strides& strides = layout_.inputs[input].strides;
    const std::int64_t first = block.batch * strides[0] + block.query * strides[1] + block.head * strides[2];
    return {advance(arguments_.inputs[input], element, first), element, strides[layout_.row_axis],
            strides[3]};
  }

  Matrix key_rows(std::size_t input) const {
    Matrix rows = input_rows(input, {.batch = stack_ / sizes_.key_heads, .head = key_head()});
    rows.row_stride = layout_.inputs[input].strides[1];
    return rows;
  }

  /// The result, or the gradient of the queries.
  Matrix output_rows(std::int64_t size, const QueryBlock& block) const {
    const std::int64_t first = (block.batch * sizes_.queries + block.query) * sizes_.heads + block.head;
    return {advance(arguments_.output, sizes_.element, first * size), sizes_.element,
            layout_.row_axis == 1 ? sizes_.heads * size : size, 1};
  }

  const AttentionLayout& layout_;
  const AttentionSizes& sizes_;
  const Vectors& vectors_;
  const Arguments& arguments_;
  const AttentionScratch& scratch_;
  std::int64_t stack_;
  std::int64_t width_;
  std::int64_t staged_keys_ = 0;
};

class AttentionKernel final : public TunedKernel {
 public:
  AttentionKernel(const Call& call, Threads threads)
      : TunedKernel(threads), layout_(call), scratch_floats_(AttentionScratch{layout_, nullptr}.size) {}

  Bytes workspace() const override { return Bytes{sizeof(float) * scratch_floats_ * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const AttentionSizes& sizes = layout_.sizes;
    // The gradient sums over the blocks of a key head, so one thread takes them all.
    const std::int64_t parts = layout_.is_forward ? layout_.blocks : 1;
    const std::int64_t cost =
        layout_.blocks / parts * (layout_.block_rows / 4 + 1) * sizes.keys * sizes.key_size;
    threads_.share(sizes.batch * sizes.key_heads * parts, cost, [&](Share share) {
      const AttentionScratch scratch{layout_, floats(arguments.workspace) + share.member * scratch_floats_};
      for (std::int64_t item = share.first; item < share.end;) {
        const std::int64_t stack = item / parts;
        HeadAttender head{layout_, vectors_, arguments, scratch, stack};
        for (; item < std::min(share.end, (stack + 1) * parts); ++item)
          layout_.is_forward ? head.attend(item % parts) : head.differentiate();
      }
    });
  }

 private:
  AttentionLayout layout_;
  std::int64_t scratch_floats_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_attention(const Call& call, Threads threads) {
  return std::make_unique<AttentionKernel>(call, threads);
}

}  // namespace troupe::kernels::host
