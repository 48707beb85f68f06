#include <algorithm>

#include "base/elements.h"
#include "kernels/host/blocks.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

/// The left operand is made ready once, in bands of rows. Then each task takes a strip of the weights past
/// every band, so that the weights come from memory once.
class QuantizedProductKernel final : public TunedKernel {
 public:
  QuantizedProductKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        product_(std::get<QuantizedMatMul>(call.primitive)),
        inputs_(call.inputs),
        rows_(call.output.shape[0]),
        columns_(call.output.shape[1]),
        depth_(call.inputs[0].shape[1]),
        blocks_(call.inputs[2].shape[1]),
        band_(std::min(rows_, even_part(rows_, product_.may_round_left ? 32 : 96, 4))) {}

  Bytes workspace() const override {
    return Bytes{sizeof(float) * (left_floats() + scratch_floats() * threads_.count())};
  }

  void launch(const Arguments& arguments) const override {
    const auto scratch_of = [&](Share share) {
      return floats(arguments.workspace) + left_floats() + share.member * scratch_floats();
    };
    if (left_floats() > 0) {
      threads_.share(rows_, depth_, [&](Share share) {
        for (std::int64_t row = share.first; row < share.end; ++row)
          ready_row(arguments, row, scratch_of(share));
      });
    }
    threads_.share(divide_up(columns_, width), width * depth_ * divide_up<std::int64_t>(rows_, 8),
                   [&](Share share) {
                     for (std::int64_t strip = share.first; strip < share.end; ++strip)
                       multiply_strip(arguments, strip * width, strip == share.first, scratch_of(share));
                   });
  }

 private:
  static constexpr std::int64_t width = WeightStrip::columns;

  std::int64_t groups() const { return depth_ / QuantizedMatMul::group; }
  std::int64_t code_bytes() const { return depth_ / product_.packing; }

  bool is_signed() const { return inputs_[1].element == ElementType::int8; }

  /// The vector loops take whole strips of unsigned codes, in whole words.
  bool copies_codes(std::int64_t count) const {
    return count < width || inputs_[1].strides[0] % 4 != 0 || is_signed();
  }

  Matrix input(const Arguments& arguments, std::size_t number) const {
    const Operand& operand = inputs_[number];
    return {arguments.inputs[number], operand.element, operand.strides[0], operand.strides[1]};
  }

  std::int64_t left_floats() const {
    if (product_.may_round_left)
      return round_up(rows_ * groups() * std::int64_t{sizeof(RoundedGroup) / sizeof(float)}, width);
    return inputs_[0].element == ElementType::float32 && inputs_[0].strides[1] == 1 ? 0 : rows_ * depth_;
  }

  /// The scales, the zero points and those widened; a band's sums; a panel; and a copy of the codes. Before
  /// those, it holds a widened row.
  std::int64_t scratch_floats() const {
    const std::int64_t last_count = (columns_ - 1) % width + 1;
    return std::max(depth_, width * (3 * blocks_ + 1 + band_) + panel_floats() +
                                (copies_codes(last_count) ? width * code_bytes() / 4 : 0));
  }

  std::int64_t panel_floats() const {
    return product_.may_round_left ? 0 : block_depth_max * vectors_.tile_columns;
  }

  void ready_row(const Arguments& arguments, std::int64_t row, float* scratch) const {
    const Matrix left = input(arguments, 0).from(row, 0);
    if (!product_.may_round_left)
      return unpack(vectors_, left, 1, depth_, floats(arguments.workspace) + row * depth_, 0);
    if (!left.has_float_rows()) unpack(vectors_, left, 1, depth_, scratch, 0);
    const std::int64_t first = row - row % band_;
    vectors_.round_row(product_, left.has_float_rows() ? floats(left.data) : scratch, depth_,
                       band_from(arguments, first) + row % band_, std::min(band_, rows_ - first));
  }

  RoundedGroup* band_from(const Arguments& arguments, std::int64_t row) const {
    return reinterpret_cast<RoundedGroup*>(arguments.workspace) + row * groups();
  }

  /// As [block][width], with zeros beyond the last column.
  void transpose_settings(Matrix settings, std::int64_t count, std::int64_t blocks, float* to) const {
    if (count < width) std::fill_n(to, blocks * width, 0.0F);
    std::swap(settings.row_stride, settings.column_stride);
    unpack(vectors_, settings, blocks, count, to, width);
  }

  /// The strip's settings take the start of `scratch`.
  WeightStrip strip_at(const Arguments& arguments, std::int64_t column, bool is_first, float* scratch) const {
    const std::int64_t count = std::min(width, columns_ - column);
    const Matrix codes = input(arguments, 1).from(column, 0);
    const Matrix scales = input(arguments, 2).from(column, 0);
    Matrix zero_points = input(arguments, 3).from(column, 0);
    WeightStrip strip{.codes = codes.data,
                      .code_stride = codes.row_stride,
                      .packing = product_.packing,
                      .groups = groups(),
                      .groups_in_block = product_.block / QuantizedMatMul::group,
                      .scales = scratch,
                      .zero_points = scratch + blocks_ * width,
                      .next_scales = scales.from(width, 0).data};
    if (is_first)
      Lookahead{codes.data, WeightStrip::lead_bytes, 0, 1}.prefetch_lines(WeightStrip::lead_bytes);
    transpose_settings(scales, count, blocks_, scratch);
    if (!is_floating(zero_points.element))
      zero_points = widened(zero_points, count, scratch + 2 * blocks_ * width);
    strip.zero_stride = zero_points.column_stride != 0 ? width : 0;
    if (!is_first && zero_points.row_stride == 0 && strip.zero_stride == 0) return strip;
    const std::int64_t blocks = strip.zero_stride != 0 ? blocks_ : 1;
    float* zeros = scratch + blocks_ * width;
    transpose_settings(zero_points, count, blocks, zeros);
    for (std::int64_t i = 0; is_signed() && i < blocks * width; ++i)
      zeros[i] += product_.packing == 2 ? 8 : 128;
    return strip;
  }

  Matrix widened(const Matrix& packed, std::int64_t count, float* to) const {
    const std::int64_t bytes = inputs_[3].shape[1];
    const std::int64_t stride = bytes * product_.packing;
    if (packed.row_stride == bytes && packed.column_stride == 1) {
      vectors_.widen_codes(packed.data, count * bytes, product_.packing, is_signed(), to);
    } else {
      for (std::int64_t i = 0; i < count * bytes; ++i) {
        vectors_.widen_codes(packed.from(i / bytes, i % bytes).data, 1, product_.packing, is_signed(),
                             to + i * product_.packing);
      }
    }
    return float_rows(to, stride);
  }

  void multiply_strip(const Arguments& arguments, std::int64_t column, bool is_first, float* scratch) const {
    const std::int64_t count = std::min(width, columns_ - column);
    WeightStrip strip = strip_at(arguments, column, is_first, scratch);
    strip.sums = scratch + width * (3 * blocks_ + 1);
    float* panel = strip.sums + width * band_;
    if (copies_codes(count)) {
      auto* copy = reinterpret_cast<std::byte*>(panel + panel_floats());
      const auto signs = static_cast<std::byte>(!is_signed() ? 0 : product_.packing == 2 ? 0x88 : 0x80);
      for (std::int64_t i = 0, length = code_bytes(); i < count; ++i) {
        const std::byte* from = strip.codes + i * strip.code_stride;
#pragma omp simd
        for (std::int64_t byte = 0; byte < length; ++byte) copy[i * length + byte] = from[byte] ^ signs;
      }
      strip.codes = copy;
      strip.code_stride = code_bytes();
    }
    const Matrix left = left_floats() == 0 ? input(arguments, 0)
                                           : Matrix{arguments.workspace, ElementType::float32, depth_, 1};
    const Writer writer{inputs_[0].element, arguments.output};
    for (std::int64_t first = 0; first < rows_; first += band_) {
      strip.rows = std::min(band_, rows_ - first);
      if (inputs_.size() <= 4 || count < width) std::fill_n(strip.sums, strip.rows * width, 0.0F);
      if (inputs_.size() > 4)
        unpack(vectors_, input(arguments, 4).from(first, column), strip.rows, count, strip.sums, width);
      if (product_.may_round_left) {
        vectors_.multiply_rounded(strip, band_from(arguments, first));
      } else {
        vectors_.multiply_unrounded(strip, floats(left.from(first, 0).data), left.row_stride, panel);
      }
      for (std::int64_t row = 0; row < strip.rows; ++row)
        writer.write(vectors_, (first + row) * columns_ + column, count, strip.sums + row * width);
    }
  }

  QuantizedMatMul product_;
  std::vector<Operand> inputs_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t depth_;
  std::int64_t blocks_;
  std::int64_t
      band_;  ///< Rows that stay in the first cache if they are rounded, and otherwise in the second.
};

}  // namespace

std::unique_ptr<TunedKernel> tune_quantized_product(const Call& call, Threads threads) {
  if (std::get<QuantizedMatMul>(call.primitive).gives_weights) return nullptr;
  return std::make_unique<QuantizedProductKernel>(call, threads);
}

}  // namespace troupe::kernels::host
