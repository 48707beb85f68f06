#pragma once

#include <array>
#include <cstdint>

#include "kernels/host/words.h"

// Products on AMX, whose eight registers are tiles of 16 by 16 words.
namespace troupe::kernels::host {

inline constexpr std::int64_t matrix_tile_side = 16;

/// Four tiles hold sums, two the left operand and two the right, so each that is loaded is used twice.
template <class Tiles>
void multiply_by_tiles(const WordProduct& product) {
  constexpr std::int64_t side = matrix_tile_side;
  const auto [rows, columns, depth, left, left_stride, panels, width, all_sums, stride, accumulates] =
      product;
  Tiles tiles;
  for (std::int64_t row = 0; row < rows; row += 2 * side) {
    for (std::int64_t column = 0; column < columns; column += 2 * side) {
      const auto right_of = [&product](std::int64_t first) {
        const std::int64_t within = first % product.panel_columns;
        return product.panels + (first - within) * product.depth + within;
      };
      const Word* const right[] = {right_of(column), right_of(column + side)};
      Word* const upper = all_sums + row * stride + column;
      Word* const lower = upper + side * stride;
      tiles.template start<0>(accumulates ? upper : nullptr, stride);
      tiles.template start<1>(accumulates ? upper + side : nullptr, stride);
      tiles.template start<2>(accumulates ? lower : nullptr, stride);
      tiles.template start<3>(accumulates ? lower + side : nullptr, stride);
      for (std::int64_t first = 0; first < depth; first += side) {
        tiles.template load<4>(left + row * left_stride + first, left_stride);
        tiles.template load<6>(right[0] + first * width, width);
        tiles.template add_product<0, 4, 6>();
        tiles.template load<7>(right[1] + first * width, width);
        tiles.template add_product<1, 4, 7>();
        tiles.template load<5>(left + (row + side) * left_stride + first, left_stride);
        tiles.template add_product<2, 5, 6>();
        tiles.template add_product<3, 5, 7>();
      }
      tiles.template store<0>(upper, stride);
      tiles.template store<1>(upper + side, stride);
      tiles.template store<2>(lower, stride);
      tiles.template store<3>(lower + side, stride);
    }
  }
}

#ifdef __x86_64__

/// The calling thread's tiles. The compiler's intrinsics take no template argument for a tile's number.
template <WordFormat Format>
class AmxTiles {
 public:
  AmxTiles() {
    struct alignas(64) Configuration {
      std::uint8_t palette = 1;
      std::array<std::uint8_t, 15> zeros{};
      std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration configuration;
    asm volatile("ldtilecfg %0" : : "m"(configuration));
  }

  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  /// Or the system would save 8 KiB more at each switch of threads.
  ~AmxTiles() { asm volatile("tilerelease"); }

  /// From zeros, if `from` is null.
  template <int Tile>
  void start(const Word* from, std::int64_t stride) {
    if (from != nullptr) return load<Tile>(from, stride);
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  void load(const Word* from, std::int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Tile>
  void store(Word* to, std::int64_t stride) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Sums, int Left, int Right>
  void add_product() {
    if constexpr (Format == WordFormat::bytes) {  // NOLINT(bugprone-branch-clone): it cannot read assembly.
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    }
  }
};

#endif

}  // namespace troupe::kernels::host
