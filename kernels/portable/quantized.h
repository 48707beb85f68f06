#pragma once

#include "kernels/portable/dequantize.h"

// A QuantizedMatMul goes by words: four bytes of codes, which have one scale and zero point.
namespace troupe::kernels::portable {

/// The inputs 1 to 3 of the call.
struct PackedWeights {
  using Numbers = Lanes<float, octet_size>;

  PackedWeights(const QuantizedMatMul& primitive, const std::vector<Operand>& inputs)
      : element(inputs[0].element),
        is_signed(inputs[1].element == ElementType::int8),
        packs_zero_points(!is_floating(inputs[3].element)),
        packing(primitive.packing),
        columns(inputs[1].shape[0]),
        words(inputs[1].shape[1] / 4),
        words_in_block(primitive.block / codes_in_word()),
        code_stride(inputs[1].strides[0]),
        scale_strides{{inputs[2].strides[0], inputs[2].strides[1]}},
        zero_strides{{inputs[3].strides[0], inputs[3].strides[1]}} {}

  TROUPE_HOST_DEVICE int codes_in_word() const { return 4 * packing; }

  TROUPE_HOST_DEVICE std::int64_t block_of(std::int64_t word) const {
    peel(word, words_in_block);
    return word;
  }

  TROUPE_HOST_DEVICE float scale(const Buffers& buffers, std::int64_t column, std::int64_t block) const {
    return load<float>(buffers.inputs[2], element, column * scale_strides[0] + block * scale_strides[1]);
  }

  /// The codes of a word, less their zero point. If it has only four, they come twice.
  TROUPE_HOST_DEVICE Numbers steps(const Buffers& buffers, std::int64_t column, std::int64_t word,
                                   std::int64_t block) const {
    std::byte* bytes = buffers.inputs[1] + column * code_stride + 4 * word;
    std::uint32_t bits = 0;
    if (reinterpret_cast<std::uintptr_t>(bytes) % 4 == 0) {
      bits = at<std::uint32_t>(bytes, 0);
    } else {
      for (int i = 0; i < 4; ++i) bits |= std::uint32_t{at<std::uint8_t>(bytes, i)} << 8 * i;
    }
    // A code in the low bits of 2^23 is a float already, and converting is slow on a GPU.
    const std::uint32_t width = packing == 2 ? 4 : 8;
    if (is_signed) bits ^= packing == 2 ? 0x88888888U : 0x80808080U;
    const float bias = 0x1p23F + static_cast<float>(is_signed ? 1U << (width - 1) : 0);
    const float zero = zero_point(buffers, column, block);
    return Numbers::from([&](int i) {
      return same_bits<float>(0x4b000000U | (bits >> (i * width % 32) & ((1U << width) - 1))) - bias - zero;
    });
  }

  TROUPE_HOST_DEVICE float zero_point(const Buffers& buffers, std::int64_t column, std::int64_t block) const {
    const std::int64_t row = column * zero_strides[0];
    if (!packs_zero_points) return load<float>(buffers.inputs[3], element, row + block * zero_strides[1]);
    const std::uint8_t byte =
        at<std::uint8_t>(buffers.inputs[3], row + (block >> (packing - 1)) * zero_strides[1]);
    return static_cast<float>(
        code_in(byte, static_cast<int>(block & (packing - 1)), packing == 2 ? 4 : 8, is_signed));
  }

  ElementType element;
  bool is_signed;
  bool packs_zero_points;
  int packing;
  std::int64_t columns;
  std::int64_t words;  ///< In a column.
  std::int64_t words_in_block;
  std::int64_t code_stride;
  Offsets<2> scale_strides;
  Offsets<2> zero_strides;
};

/// A team gives a tile of columns in one row. Its members take neighbouring words, so that a warp reads whole
/// lines of each column, and neighbouring teams take the other rows, which then find those lines in the
/// cache.
struct QuantizedProductWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::single;
  static constexpr int tile = 8;

  PackedWeights weights;
  std::int64_t rows;
  Offsets<2> left_strides;
  bool has_addend;
  Offsets<2> addend_strides;

  template <class T, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    using Sums = Lanes<float, tile>;
    const std::int64_t own = peel(index, rows);
    const std::int64_t first = index * tile;
    const auto products = [&](std::int64_t word) {
      const Tile<float, octet_size, 1> left([&](int) {
        const std::int64_t start = own * left_strides[0] + word * weights.codes_in_word() * left_strides[1];
        return Strip{buffers.inputs[0], weights.element, start, weights.codes_in_word(),
                     static_cast<int>(left_strides[1])};
      });
      const std::int64_t block = weights.block_of(word);
      return Sums::from([&](int i) {
        const std::int64_t column = smaller(first + i, weights.columns - 1);
        const PackedWeights::Numbers steps = weights.steps(buffers, column, word, block);
        float sum = 0;
        TROUPE_UNROLL
        for (int code = 0; code < octet_size; ++code) sum += left[0][code] * steps[code];
        return sum * weights.scale(buffers, column, block);
      });
    };
    const Sums sums = team.fold(weights.words, Sums{}, products, [](const Sums& a, const Sums& b) {
      return combine_lanes(Reduction::sum, a, b);
    });
    team.each(1, [&](std::int64_t) {
      TROUPE_UNROLL
      for (int i = 0; i < tile; ++i) {
        if (first + i >= weights.columns) break;
        const std::int64_t place = own * addend_strides[0] + (first + i) * addend_strides[1];
        store(buffers.output, weights.element, own * weights.columns + first + i,
              sums[i] + (has_addend ? load<float>(buffers.inputs[4], weights.element, place) : 0));
      }
    });
  }
};

/// An item gives the weights of one word.
struct QuantizedWeightsWork {
  static constexpr Form form = Form::items;
  static constexpr Types types = Types::single;

  PackedWeights weights;

  template <class T>
  TROUPE_HOST_DEVICE void item(const Buffers& buffers, std::int64_t index) const {
    std::int64_t column = index;
    const std::int64_t word = peel(column, weights.words);
    const std::int64_t block = weights.block_of(word);
    const PackedWeights::Numbers steps = weights.steps(buffers, column, word, block);
    const float scale = weights.scale(buffers, column, block);
    PackedWeights::Numbers::from([&](int i) {
      return steps[i] * scale;
    }).write({buffers.output, weights.element, index * weights.codes_in_word(), weights.codes_in_word()});
  }
};

}  // namespace troupe::kernels::portable
