#pragma once

#include <cstddef>
#include <cstdint>

#include "troupe/tensor_type.h"

// Every unit for narrow factors takes them in words: 32 bits that hold neighbours along the depth. It
// multiplies two words member by member, and adds all of that to one sum of 32 bits.
namespace troupe::kernels::host {

using Word = std::uint32_t;

enum class WordFormat : std::uint8_t {
  shorts,     ///< Two codes, widened so that no sum of their products saturates.
  bytes,      ///< Four codes.
  bfloat16s,  ///< Two, whose sums are float32.
};

constexpr std::int64_t members_in(WordFormat format) { return format == WordFormat::bytes ? 4 : 2; }

/// A unit may read and write as if the rows and columns of a product were rounded up to multiples of this.
inline constexpr std::int64_t word_tile_side = 32;

/// sums = left * right, or += if it `accumulates`.
struct WordProduct {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;  ///< In words.
  const Word* left = nullptr;
  std::int64_t left_stride = 0;
  const Word* panels = nullptr;  ///< The right operand, as [panel][depth][panel_columns].
  std::int64_t panel_columns = 0;
  Word* sums = nullptr;
  std::int64_t sums_stride = 0;
  bool accumulates = false;
};

/// Exporters keep weights within this, so that two products with unsigned bytes add up to an int16.
inline constexpr int small_code_max = 64;

struct WordUnit {
  WordFormat format;
  void (*multiply)(const WordProduct& product);
  std::int64_t depth_unit = 1;                ///< Divides 16 and the depth of each product.
  bool has_signed_left = false;               ///< The right's codes always are.
  const WordUnit* for_small_right = nullptr;  ///< A faster one, if the right's codes are small.
};

/// Elements that become words. Strides are in elements.
struct WordSource {
  WordFormat format;
  const std::byte* data;
  ElementType element;
  bool makes_signed;  ///< Codes of the other sign move by 128.
  std::int64_t word_stride;
  std::int64_t member_stride;
  std::int64_t members;  ///< The rest of each word is zeros.
};

/// What takes zero points out of one row of sums.
struct Correction {
  Word left_zero;
  Word row_sum;  ///< Of the left's codes less their zero point.
  const Word* right_zeros;
  const Word* column_sums;
};

}  // namespace troupe::kernels::host
