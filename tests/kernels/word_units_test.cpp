// Few processors have every unit for narrow factors, so these follow the instructions' definitions.

#include <gtest/gtest.h>

#include <bit>

#include "base/half.h"
#include "kernels/check/kernel_checker.h"
#include "kernels/check/sampler.h"
#include "kernels/host/matrix_tiles.h"
#include "kernels/host/tuned.h"
#include "memory/host_backend.h"

namespace troupe::kernels::host {
namespace {

template <WordFormat Format, bool HasSignedLeft = false>
class ModelledTiles {
 public:
  static constexpr WordUnit unit{Format, multiply_by_tiles<ModelledTiles>, matrix_tile_side, HasSignedLeft};

  template <int Tile>
  void start(const Word* from, std::int64_t stride) {
    tiles_[Tile] = {};
    if (from != nullptr) load<Tile>(from, stride);
  }

  template <int Tile>
  void load(const Word* from, std::int64_t stride) {
    for (std::int64_t row = 0; row < side; ++row)
      std::copy_n(from + row * stride, side, tiles_[Tile][row].begin());
  }

  template <int Tile>
  void store(Word* to, std::int64_t stride) {
    for (std::int64_t row = 0; row < side; ++row) std::ranges::copy(tiles_[Tile][row], to + row * stride);
  }

  template <int Sums, int Left, int Right>
  void add_product() {
    for (std::int64_t i = 0; i < side * side * side; ++i) {
      const std::int64_t row = i / side / side, word = i / side % side, column = i % side;
      add_dot(tiles_[Sums][row][column], tiles_[Left][row][word], tiles_[Right][word][column]);
    }
  }

 private:
  static constexpr std::int64_t side = matrix_tile_side;

  static void add_dot(Word& sum, Word left, Word right) {
    for (unsigned shift = 0; shift < 32; shift += 32 / members_in(Format)) {
      if constexpr (Format == WordFormat::bytes) {
        const int factor = HasSignedLeft ? static_cast<std::int8_t>(left >> shift)
                                         : static_cast<std::uint8_t>(left >> shift);
        sum += factor * static_cast<std::int8_t>(right >> shift);
      } else {
        sum = std::bit_cast<Word>(std::bit_cast<float>(sum) +
                                  from_bfloat16(left >> shift) * from_bfloat16(right >> shift));
      }
    }
  }

  std::array<std::array<std::array<Word, side>, side>, 8> tiles_{};
};

/// Gives the kernel a workspace of its own, since plans count the one of this processor's unit.
class OnUnit final : public Library {
 public:
  explicit OnUnit(const WordUnit& unit) : unit_(unit) {}

  std::unique_ptr<Kernel> prepare(const Call& call) override {
    auto kernel = std::make_unique<Guarded>();
    kernel->inner = tune_word_product(call, Threads{2}, unit_);
    return kernel;
  }

 private:
  struct Guarded final : Kernel {
    std::unique_ptr<TunedKernel> inner;

    void launch(const Arguments& arguments) const override {
      std::vector<Word> workspace(inner->workspace().count() / sizeof(Word) + 1, ~Word{0});
      inner->launch({arguments.inputs, arguments.output, reinterpret_cast<std::byte*>(workspace.data())});
      EXPECT_EQ(workspace.back(), ~Word{0});
    }
  };

  WordUnit unit_;
};

template <class Make>
void expect_right_on(const WordUnit& unit, const Make& make_case) {
  ASSERT_EQ(best_vectors().tile_columns % matrix_tile_side, 0);
  memory::HostBackend backend{Device{.threads = 1}};
  const auto stream = backend.make_stream("test");
  OnUnit library{unit};
  check::Sampler sampler{9};
  using check::Spread;
  for (const Shape& sizes :
       {Shape{1, 1, 1, 1}, {2, 33, 67, 64}, {1, 96, 7, 33}, {1, 3, 1101, 19}, {1, 400, 5, 70}}) {
    for (const Spread left : {Spread::dense, Spread::transposed, Spread::odd}) {
      const check::Case given = make_case(sampler, sizes, left, sampler.any_spread());
      EXPECT_EQ(check::examine(given, backend, *stream, library), "") << to_string(sizes);
    }
  }
}

TEST(WordUnits, MultiplyBytesExactly) {
  expect_right_on(ModelledTiles<WordFormat::bytes>::unit, check::integer_product_case);
  expect_right_on(ModelledTiles<WordFormat::bytes, true>::unit, check::integer_product_case);
}

TEST(WordUnits, MultiplyBfloat16IntoEitherType) {
  const auto make_case = [](check::Sampler& sampler, const Shape& sizes, check::Spread left,
                            check::Spread right) {
    const TensorType output{sampler.one_of({ElementType::bfloat16, ElementType::float32}),
                            {sizes[0], sizes[1], sizes[3]}};
    check::Case given{.call = {MatMul{}, {}, output}, .noise = 1 + std::sqrt(sizes[2]) / 3};
    given.inputs = {sampler.draw(ElementType::bfloat16, {sizes[0], sizes[1], sizes[2]}, left),
                    sampler.draw(ElementType::bfloat16, {sizes[0], sizes[2], sizes[3]}, right)};
    if (left != check::Spread::odd) given.inputs.push_back(sampler.draw(output.element, output.shape, left));
    if (left == check::Spread::dense) given.overwritten = 2;
    for (const check::Sample& input : given.inputs) given.call.inputs.push_back(input.operand);
    return given;
  };
  expect_right_on(ModelledTiles<WordFormat::bfloat16s>::unit, make_case);
}

}  // namespace
}  // namespace troupe::kernels::host
