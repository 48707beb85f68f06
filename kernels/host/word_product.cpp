#include <algorithm>

#include "kernels/host/multiply.h"
#include "kernels/host/product_tasks.h"
#include "kernels/host/tuned.h"
#include "kernels/portable/integers.h"

namespace troupe::kernels::host {
namespace {

/// Whole tiles of every unit.
constexpr std::int64_t word_band_rows = 96;

/// Words are moved by the loops for floats, which keep their bits.
float* as_floats(Word* words) { return reinterpret_cast<float*>(words); }

/// Of an operand's distinct elements, if they lie in one run, and otherwise 0.
std::int64_t gapless_count(const Operand& operand) {
  std::int64_t count = 1;
  std::int64_t span = 1;
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    if (operand.strides[axis] < 0) return 0;
    count *= operand.strides[axis] == 0 ? 1 : operand.shape[axis];
    span += (operand.shape[axis] - 1) * operand.strides[axis];
  }
  return count == span ? count : 0;
}

/// A block of one side of a product, as lines along the depth.
class Lines {
 public:
  Lines(const Vectors& vectors, WordFormat format, bool makes_signed, const Matrix& lines, std::int64_t count,
        std::int64_t depth)
      : vectors_(vectors),
        format_(format),
        makes_signed_(makes_signed),
        lines_(lines),
        count_(count),
        depth_(depth) {}

  /// As [line][word]. What lies beyond the depth is zeros.
  void pack_rows(std::int64_t words, Word* to, std::int64_t stride) const {
    if (!lie_side_by_side()) {
      for (std::int64_t line = 0; line < count_; ++line) along_depth(line, words, to + line * stride);
      return;
    }
    alignas(64) Word turned[lanes_max * word_band_rows];
    for (std::int64_t first = 0; first < words; first += lanes_max) {
      const std::int64_t count = std::min(lanes_max, words - first);
      for (std::int64_t i = 0; i < count; ++i) across_lines(first + i, turned + i * word_band_rows);
      vectors_.transpose(as_floats(turned), word_band_rows, count, count_, as_floats(to + first), stride);
    }
  }

  /// As [panel][word][line].
  void pack_panels(std::int64_t words, Word* to) const {
    const std::int64_t width = vectors_.tile_columns;
    alignas(64) Word staged[lanes_max * block_depth_max];
    Lookahead ahead = lookahead_of(lines_, {count_, depth_});
    ahead.prefetch_lines(64);
    if (lie_side_by_side()) {
      for (std::int64_t word = 0, pace = divide_up(ahead.lines(), words); word < words; ++word) {
        ahead.prefetch_lines(pace);
        across_lines(word, staged);
        vectors_.deal(as_floats(staged), count_, as_floats(to + word * width), words * width);
      }
      return;
    }
    for (std::int64_t first = 0, pace = divide_up(ahead.lines(), count_); first < count_;
         first += std::min(width, lanes_max)) {
      const std::int64_t count = std::min({width, lanes_max, count_ - first});
      for (std::int64_t i = 0; i < count; ++i) {
        ahead.prefetch_lines(pace);
        along_depth(first + i, words, staged + i * block_depth_max);
      }
      Word* place = to + (first - first % width) * words + first % width;
      vectors_.transpose(as_floats(staged), block_depth_max, count, words, as_floats(place), width);
    }
  }

 private:
  bool lie_side_by_side() const { return lines_.row_stride == 1 && lines_.column_stride != 1; }

  WordSource source(std::int64_t line, std::int64_t word, std::int64_t word_stride) const {
    const std::int64_t first = word * members_in(format_);
    const std::int64_t members = std::clamp<std::int64_t>(depth_ - first, 0, members_in(format_));
    return {format_,        lines_.from(line, members > 0 ? first : 0).data,
            lines_.element, makes_signed_,
            word_stride,    lines_.column_stride,
            members};
  }

  void along_depth(std::int64_t line, std::int64_t words, Word* to) const {
    const std::int64_t whole = depth_ / members_in(format_);
    vectors_.make_words(source(line, 0, members_in(format_) * lines_.column_stride), whole, to);
    if (whole == words) return;
    vectors_.make_words(source(line, whole, 0), 1, to + whole);
    std::fill(to + whole + 1, to + words, 0);
  }

  void across_lines(std::int64_t word, Word* to) const {
    vectors_.make_words(source(0, word, 1), count_, to);
  }

  const Vectors& vectors_;
  WordFormat format_;
  bool makes_signed_;
  Matrix lines_;
  std::int64_t count_;
  std::int64_t depth_;
};

/// Multiplies narrow factors on a WordUnit. Codes go in as they are, and a line of ones on each side has the
/// unit sum the other's lines, from which the zero points are taken out afterwards.
class WordProductKernel final : public TunedKernel {
 public:
  WordProductKernel(const Call& call, Threads threads, const WordUnit& unit)
      : TunedKernel(threads), unit_(unit), tasks_(call), ones_lines_(are_codes() ? 1 : 0) {
    const BlockSize block = BlockSize::of(divide_up(tasks_.depth, members_in(unit.format)), tasks_.columns);
    block_words_ = block.depth;
    tasks_.task_columns = block.columns;
    tasks_.task_rows = even_part(tasks_.rows, 4 * word_band_rows, tile_rows);
    tasks_.share_evenly(threads.count());
    padded_rows_ = round_up(std::min(tasks_.task_rows, tasks_.rows) + ones_lines_, word_tile_side);
    padded_columns_ = round_up(std::min(tasks_.task_columns, tasks_.columns) + ones_lines_, tile_columns_max);
    if (unit.for_small_right != nullptr && call.inputs[1].element == ElementType::int8)
      right_codes_ = gapless_count(call.inputs[1]);
  }

  Bytes workspace() const override { return Bytes{sizeof(Word) * scratch_words() * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t cost = divide_up<std::int64_t>(tasks_.task_rows, 16) *
                              std::min(tasks_.task_columns, tasks_.columns) * tasks_.depth;
    const bool is_small = right_codes_ > 0 && vectors_.are_small_codes(arguments.inputs[1], right_codes_);
    const WordUnit& unit = is_small ? *unit_.for_small_right : unit_;
    threads_.share(tasks_.count(), cost, [&](Share share) {
      Word* sums = reinterpret_cast<Word*>(arguments.workspace) + share.member * scratch_words();
      for (std::int64_t index = share.first; index < share.end; ++index) {
        const Task task = tasks_.task(arguments, index);
        are_codes() ? multiply_codes(unit, task, sums) : multiply_bfloat16s(task, sums);
      }
    });
  }

 private:
  using Task = ProductTasks::Task;

  bool are_codes() const { return unit_.format != WordFormat::bfloat16s; }
  std::int64_t sums_stride() const { return band_stride(padded_columns_); }

  /// The sums, then the panels, then a band.
  std::int64_t scratch_words() const {
    return padded_rows_ * sums_stride() + block_words_ * padded_columns_ +
           std::min(padded_rows_, word_band_rows) * band_stride(block_words_);
  }

  void multiply_bfloat16s(const Task& task, Word* sums) const {
    const Matrix& addend = task.others[0];
    if (addend.data != nullptr)
      unpack(vectors_, addend, task.rows, task.columns, as_floats(sums), sums_stride());
    multiply(unit_, task, task.columns, addend.data != nullptr, sums);
    for (std::int64_t row = 0; row < task.rows; ++row)
      vectors_.narrow(task.output.element, as_floats(sums + row * sums_stride()), task.columns,
                      task.output.from(row, 0).data);
  }

  void multiply_codes(const WordUnit& unit, const Task& task, Word* sums) const {
    const auto zero_at = [](const Matrix& place) {
      return portable::signed_code_at(place.data, place.element, 0);
    };
    Word right_zeros[block_columns_max];
    for (std::int64_t column = 0; column < task.columns; ++column)
      right_zeros[column] = zero_at(task.others[1].from(0, column));
    const bool sums_rows =
        std::any_of(right_zeros, right_zeros + task.columns, [](Word zero) { return zero != 0; });
    multiply(unit, task, task.columns + (sums_rows ? 1 : 0), false, sums);
    for (std::int64_t row = 0; row < task.rows; ++row) {
      const Word* own = sums + row * sums_stride();
      const Word zero = zero_at(task.others[0].from(row, 0)) + (unit.has_signed_left ? 0 : 128);
      const Word row_sum = sums_rows ? own[task.columns] - static_cast<Word>(tasks_.depth) * zero : 0;
      vectors_.correct_sums({zero, row_sum, right_zeros, sums + task.rows * sums_stride()}, own, task.columns,
                            reinterpret_cast<Word*>(task.output.from(row, 0).data));
    }
  }

  /// A row or a column beyond the task's own is ones.
  void multiply(const WordUnit& unit, const Task& task, std::int64_t columns, bool accumulates,
                Word* sums) const {
    Word* const panels = sums + padded_rows_ * sums_stride();
    Word* const band = panels + block_words_ * padded_columns_;
    const Word ones = unit.format == WordFormat::bytes ? 0x01010101 : 0x00010001;
    const std::int64_t width = vectors_.tile_columns;
    const std::int64_t stride = band_stride(block_words_);
    const std::int64_t members = members_in(unit.format);
    const Matrix right{task.right.data, task.right.element, task.right.column_stride, task.right.row_stride};
    for (std::int64_t first = 0; first < tasks_.depth; first += block_words_ * members) {
      const std::int64_t depth = std::min(block_words_ * members, tasks_.depth - first);
      const std::int64_t words = round_up(divide_up(depth, members), unit.depth_unit);
      Lines{vectors_, unit.format, true, right.from(0, first), task.columns, depth}.pack_panels(words,
                                                                                                panels);
      for (std::int64_t word = 0; columns > task.columns && word < words; ++word)
        panels[(task.columns / width * words + word) * width + task.columns % width] = ones;
      for (std::int64_t row = 0; row < task.rows + ones_lines_; row += word_band_rows) {
        const std::int64_t rows = std::min(word_band_rows, task.rows + ones_lines_ - row);
        const std::int64_t own_rows = std::min(rows, task.rows - row);
        Lines{vectors_, unit.format, unit.has_signed_left, task.left.from(row, first), own_rows, depth}
            .pack_rows(words, band, stride);
        if (own_rows < rows) std::fill_n(band + own_rows * stride, words, ones);
        unit.multiply({rows, columns, words, band, stride, panels, width, sums + row * sums_stride(),
                       sums_stride(), accumulates || first > 0});
      }
    }
  }

  WordUnit unit_;
  ProductTasks tasks_;
  std::int64_t ones_lines_;
  std::int64_t right_codes_ = 0;  ///< To look through, if small ones would be faster.
  std::int64_t block_words_ = 0;
  std::int64_t padded_rows_ = 0;
  std::int64_t padded_columns_ = 0;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_word_product(const Call& call, Threads threads, const WordUnit& unit) {
  return std::make_unique<WordProductKernel>(call, threads, unit);
}

}  // namespace troupe::kernels::host
