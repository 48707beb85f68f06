#include "kernels/check/cases.h"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "base/text.h"
#include "kernels/check/sampler.h"
#include "kernels/portable/storage.h"
#include "kernels/portable/walk.h"

namespace troupe::kernels::check {
namespace {

using enum ElementType;
using portable::with_axis;

constexpr std::array all_elements{float32, float16, bfloat16, float64, int8,   int16,  int32,
                                  int64,   uint8,   uint16,   uint32,  uint64, boolean};
constexpr std::array floating_elements{float32, float16, bfloat16, float64};

constexpr std::string_view unary_names =
    "negate absolute sign relu floor ceil round reciprocal sqrt exp expm1 log log1p logistic erf sin cos tan "
    "asin "
    "acos atan sinh cosh tanh asinh acosh atanh gelu gelu_tanh gelu_derivative gelu_tanh_derivative";
constexpr std::string_view binary_names =
    "add subtract multiply divide remainder modulo power minimum maximum bit_and bit_or bit_xor shift_left "
    "shift_right equal less less_equal";
constexpr std::array reduction_names{"sum", "product", "minimum", "maximum", "replace"};

constexpr Range wide{-6, 6, false, true};
constexpr Range tied{-3, 3, true, true};

/// Sizes cross the vector widths, tiles, blocks and chunks of the kernels, and some are worth several
/// threads.
class CaseMaker {
 public:
  explicit CaseMaker(std::uint64_t seed) : sampler_(seed) {}

  std::vector<Case> make() && {
    for (const ElementType element : all_elements) {
      add_unary(element);
      add_binary(element);
      add_casts(element);
      add_moves(element);
      add_lookups(element, {5, 7, 9}, sampler_.between(0, 2), 11, false);
      add_lookups(element, {23, 40}, 0, 50, true);
      add_folds(element, {3, 37, 19});
      if (element != boolean)
        add_product(element, {2}, 7, 19, 33, sampler_.any_spread(), sampler_.any_spread());
      if (element != boolean) add_pools(element, sampler_.between(1, 3));
    }
    for (const ElementType element : floating_elements) {
      add_products(element);
      add_convolutions(element);
      add_updates(element, 37);
      for (const Shape& shape : {Shape{4, 1}, {2, 3, 64}, {3, 1301}, {0, 5}, {5, 0}})
        add_rows(element, shape);
    }
    add_large();
    for (const ElementType element : {float32, float16, bfloat16}) add_dequantizations(element);
    add_empty();
    add_fast_paths();
    add("Random", Random{3, 50}, {Sampler::of(int64, {7, 2, 40})}, {float32, {21, 50}});
    return std::move(cases_);
  }

 private:
  Case& add(std::string_view name, Primitive primitive, std::vector<Sample> inputs, const TensorType& output,
            std::optional<double> noise = {}) {
    Case added{fmt::format("{} {} (case {})", name, to_string(output), cases_.size()),
               {std::move(primitive), {}, output},
               std::move(inputs),
               noise};
    for (const Sample& input : added.inputs) added.call.inputs.push_back(input.operand);
    return cases_.emplace_back(std::move(added));
  }

  Sample dense(ElementType element, const Shape& shape, Range range = {}) {
    return sampler_.draw(element, shape, Spread::dense, range);
  }

  Sample any(ElementType element, const Shape& shape, Range range = {}) {
    return sampler_.draw(element, shape, sampler_.any_spread(), range);
  }

  Shape any_shape() {
    return sampler_.one_of<Shape>({{3, 5, 7}, {2, 3, 20}, {131}, {9, 1, 16}, {2, 2, 3, 2, 5}});
  }

  void add_unary(ElementType element) {
    const std::vector<std::string_view> names = split(unary_names, ' ');
    for (std::size_t number = 0; number < (is_floating(element) ? names.size() : 4) && element != boolean;
         ++number) {
      const Shape shape = any_shape();
      add(fmt::format("Unary {}", names[number]), Unary{static_cast<UnaryFunction>(number)},
          {any(element, shape, wide)}, {element, shape}, 0.1);
    }
  }

  void add_binary(ElementType element) {
    using enum BinaryFunction;
    const std::vector<std::string_view> names = split(binary_names, ' ');
    for (std::size_t number = 0; number < names.size(); ++number) {
      const auto function = static_cast<BinaryFunction>(number);
      const bool compares = is_comparison(function);
      if (is_floating(element) && function >= bit_and && !compares) continue;
      if (element == boolean && (function < bit_and || function > bit_xor) && !compares) continue;
      const Shape shape = any_shape();
      const Range range = compares || function == power ? tied : wide;
      const bool is_in_place = !compares && sampler_.between(0, 2) == 0;
      Case& added = this->add(fmt::format("Binary {}", names[number]), Binary{function},
                              {is_in_place ? dense(element, shape, range) : any(element, shape, range),
                               any(element, shape, range)},
                              {compares ? boolean : element, shape},
                              function == power ? std::optional{0.0} : std::nullopt);
      if (is_in_place) added.overwritten = 0;
    }
  }

  void add_casts(ElementType from) {
    for (const ElementType to : all_elements) {
      const Shape shape = any_shape();
      add("Cast from " + to_string(from), Cast{}, {any(from, shape, {-300, 300, false, true})}, {to, shape});
    }
    if (from == float32 || from == int32) {
      for (const double bound : {2e9, from == int32 ? 3e7 : 2.2e9})
        add("Cast of large numbers", Cast{}, {dense(from, {3, 70}, {-bound, bound})},
            {from == int32 ? float32 : int32, {3, 70}});
    }
    add("Cast of a scalar", Cast{}, {dense(from, {})}, {float32, {}});
    if (from != boolean) add("Iota", Iota{}, {}, {from, {3, 100}});
  }

  void add_moves(ElementType element) {
    const Shape shape = any_shape();
    add("Select", Select{}, {any(boolean, shape), any(element, shape, wide), any(element, shape, wide)},
        {element, shape});
    add("Pad", Pad{{1, 0, 2}, {1, 1, 1}}, {any(element, {2, 3, 9}, wide), dense(element, {})},
        {element, {4, 3, 14}});
    add("Pad with steps and cropping", Pad{{-1, 6, 1}, {1, -2, 3}},
        {any(element, {4, 3, 5}, wide), dense(element, {})}, {element, {2, 8, 12}});
    const std::int64_t axis = sampler_.between(0, 2);
    std::vector<Sample> parts;
    for (const std::int64_t size : {2, 0, 1, 7, 3, 1})
      parts.push_back(any(element, with_axis({3, 4, 5}, axis, size), wide));
    add("Concat", Concat{axis}, std::move(parts), {element, with_axis({3, 4, 5}, axis, 14)});
  }

  /// With `by_rows`, one index serves a whole row, as in an embedding.
  void add_lookups(ElementType element, const Shape& shape, std::int64_t axis, std::int64_t count,
                   bool by_rows) {
    const Shape chosen = with_axis(shape, axis, count);
    const auto size = static_cast<double>(shape[axis]);
    const auto indices = [&](std::optional<std::int64_t> stray, double low) {
      Sample drawn = by_rows
                         ? Sampler::broadcast(dense(int64, with_axis(chosen, 1, 1), {low, size - 1}), chosen)
                         : any(int64, chosen, {low, size - 1});
      if (stray) portable::at<std::int64_t>(drawn.data(), 0) = *stray;
      return drawn;
    };
    const auto values = [&](const Shape& of) {
      return by_rows ? dense(element, of, {-2, 2}) : any(element, of, {-2, 2});
    };
    add("Gather", Gather{axis}, {any(element, shape, wide), indices({}, -size)}, {element, chosen});
    add("Gather out of range", Gather{axis}, {values(shape), indices(shape[axis], -size)}, {element, chosen});
    add("Gather below 0", Gather{axis, false}, {values(shape), indices(-1, 0)}, {element, chosen});
    for (std::size_t number = element == boolean ? 2 : 0; number < reduction_names.size(); ++number) {
      add(fmt::format("Scatter {}", reduction_names[number]), Scatter{axis, static_cast<Reduction>(number)},
          {any(element, shape, {-2, 2}), indices({}, -size), values(chosen)}, {element, shape});
    }
    add("Scatter in place, out of range",
        Scatter{axis, element == boolean ? Reduction::replace : Reduction::sum},
        {dense(element, shape), indices(-shape[axis] - 1, -size), values(chosen)}, {element, shape})
        .overwritten = 0;
  }

  void add_reduce(Reduction reduction, Sample x, const Axes& axes, bool squares = false) {
    TensorType output{x.operand.element, x.operand.shape};
    double length = 1;
    for (const std::int64_t axis : axes) length *= static_cast<double>(std::exchange(output.shape[axis], 1));
    const std::string name = fmt::format("Reduce {} of {}{}", reduction_names[static_cast<int>(reduction)],
                                         squares ? "the squares of " : "", to_string(x.operand.shape));
    add(name, Reduce{reduction, axes, squares}, {std::move(x)}, output,
        reduction <= Reduction::product ? std::optional{std::sqrt(length)} : std::nullopt);
  }

  void add_folds(ElementType element, const Shape& shape) {
    using enum Reduction;
    const auto any_axis = [&] { return sampler_.between(0, 2); };
    for (const Reduction reduction : {sum, product, minimum, maximum}) {
      const bool selects = reduction >= minimum;
      if (element == boolean && !selects) continue;
      const Range range = reduction != product   ? Range{-2, 2}
                          : is_floating(element) ? Range{0.9, 1.1}
                                                 : Range{1, 3};
      add_reduce(reduction, any(element, shape, range),
                 sampler_.one_of<Axes>({{}, {1}, {0, 1}, {0, 2}, {0, 1, 2}}));
      add_reduce(reduction, any(element, shape, selects ? wide : range), {any_axis()});
      add_reduce(reduction, dense(element, {2, 0}), {1});
      const std::int64_t axis = any_axis();
      if (selects) {
        add("ArgReduce of " + to_string(element), ArgReduce{reduction, axis, sampler_.between(0, 1) == 1},
            {any(element, shape, tied)}, {int64, with_axis(shape, axis, 1)});
      } else {
        add("Scan", Scan{reduction, axis}, {any(element, shape, range)}, {element, shape}, 1);
      }
    }
    for (const bool descending : {false, true}) {
      add("Sort of " + to_string(element), Sort{any_axis(), descending}, {any(element, shape, tied)},
          {int64, shape});
    }
  }

  void add_dequantizations(ElementType element) {
    for (const int packing : {1, 2, 4}) {
      for (const Shape& shape : {Shape{5, 37}, {2, 3, 16}, {2, 1301}}) {
        const std::int64_t last = std::ssize(shape) - 1;
        const Dequantize kind{packing, sampler_.one_of<std::int64_t>({0, last, last}),
                              sampler_.one_of<std::int64_t>({1, 2, 16, 48})};
        const bool is_signed = sampler_.between(0, 1) == 1;
        Sample bytes = sampler_.draw(is_signed ? int8 : uint8,
                                     with_axis(shape, last, divide_up<std::int64_t>(shape[last], packing)),
                                     sampler_.one_of({Spread::dense, Spread::dense, Spread::odd}),
                                     is_signed ? Range{-128, 127, true} : Range{0, 255, true});
        const Shape blocks = with_axis(shape, kind.axis, divide_up(shape[kind.axis], kind.block));
        add("Dequantize", kind, {std::move(bytes), any(element, blocks), any(element, blocks, {0, 15, true})},
            {element, shape});
      }
    }
  }

  void add_rows(ElementType element, const Shape& shape) {
    for (const bool flag : {false, true}) {
      Sample scores = any(element, shape, {-30, 30});
      if (scores.storage.size() > 64) portable::convert(scores.data(), element, 0, -INFINITY);
      add(flag ? "Softmax, logarithm" : "Softmax", Softmax{flag}, {std::move(scores)}, {element, shape},
          flag ? 1 : 0.01);
      // A broadcast row has no variance, which leaves only the rounding of its mean.
      std::vector inputs{
          sampler_.draw(element, shape, sampler_.one_of({Spread::dense, Spread::transposed}), {-1, 3})};
      for (auto count = sampler_.between(1, 2); count > 0; --count)
        inputs.push_back(any(element, {shape.back()}));
      add(flag ? "Normalize, centered" : "Normalize", Normalize{flag, 1e-3}, std::move(inputs),
          {element, shape}, 1);
    }
  }

  Activation any_activation() {
    return sampler_.one_of<Activation>({{}, {}, {}, UnaryFunction::relu, UnaryFunction::gelu_tanh});
  }

  void add_product(ElementType element, const Shape& batch, std::int64_t rows, std::int64_t depth,
                   std::int64_t columns, Spread left, Spread right) {
    const auto shape = [&](Shape leading, std::int64_t height, std::int64_t width) {
      leading.insert(leading.end(), {height, width});
      return leading;
    };
    const Shape ones(batch.size(), 1);
    const Shape output = shape(batch, rows, columns);
    const Range range = is_floating(element) ? Range{} : wide;
    std::vector inputs{
        sampler_.draw(element, shape(batch, rows, depth), left, range),
        Sampler::broadcast(
            sampler_.draw(element, shape(sampler_.one_of({batch, ones}), depth, columns), right, range),
            shape(batch, depth, columns))};
    constexpr std::array names{"MatMul", "MatMul with bias", "MatMul with addend", "MatMul in place"};
    const std::size_t kind = cases_.size() % names.size();
    if (kind == 1) inputs.push_back(Sampler::broadcast(dense(element, shape(ones, 1, columns)), output));
    if (kind > 1) inputs.push_back(kind == 2 ? any(element, output) : dense(element, output));
    const MatMul product{is_floating(element) ? any_activation() : Activation{}};
    Case& added = add(names[kind], product, std::move(inputs), {element, output}, 1 + std::sqrt(depth) / 3);
    if (kind == 3) added.overwritten = 2;
  }

  void add_products(ElementType element) {
    constexpr std::array spreads{Spread::dense, Spread::transposed, Spread::odd};
    for (const Spread left : spreads) {
      for (const Spread right : spreads) {
        add_product(element, {}, sampler_.between(1, 40), sampler_.between(1, 40), sampler_.between(1, 80),
                    left, right);
        add_product(element, {2, 3}, 8, 16, 24, left, right);
        add_product(element, {3}, sampler_.between(1, 2), sampler_.between(1, 9), sampler_.between(1, 2),
                    left, right);
        if (element == float32 || left == right) add_product(element, {}, 29, 261, 201, left, right);
      }
    }
    for (int kind = 0; kind < 4; ++kind) add_product(element, {}, 3, 0, 5, Spread::dense, Spread::dense);
    add_product(element, {2}, 801, 5, 17, Spread::dense, Spread::dense);
  }

  /// Also appends the spatial sizes of an image and its result. Some windows stop short or hang over.
  Window any_window(std::int64_t rank, Shape& image, Shape& result) {
    Window window;
    for (std::int64_t axis = 0; axis < rank; ++axis) {
      const std::int64_t size = window.size.emplace_back(sampler_.between(1, 3));
      const std::int64_t stride = window.strides.emplace_back(sampler_.one_of({1, 1, 2, 3}));
      const std::int64_t reach = (size - 1) * window.dilations.emplace_back(sampler_.one_of({1, 1, 2})) + 1;
      const std::int64_t before = window.padding_before.emplace_back(sampler_.between(0, size - 1));
      const std::int64_t length = image.emplace_back(sampler_.between(5, rank == 1 ? 40 : 8));
      result.push_back((length + before + sampler_.between(reach == 1 ? -1 : 0, size) - reach) / stride + 1);
    }
    return window;
  }

  void add_passes(ElementType element, const Window& window, std::int64_t groups, const Shape& image,
                  const Shape& result) {
    using enum Convolution::Pass;
    Shape weights{result[1], image[1] / groups};
    weights.insert(weights.end(), window.size.begin(), window.size.end());
    const Spread spread = sampler_.one_of({Spread::dense, Spread::dense, Spread::odd});
    const auto draw = [&](const Shape& shape) { return sampler_.draw(element, shape, spread); };
    const auto noise = [](const Shape& terms) { return 1 + std::sqrt(element_count(terms)); };
    std::vector inputs{draw(image), draw(weights)};
    const std::int64_t extras = sampler_.between(0, 2);
    if (extras > 0) inputs.push_back(draw({result[1]}));
    if (extras > 1) inputs.push_back(draw(result));
    add("Convolution", Convolution{forward, window, groups, any_activation()}, std::move(inputs),
        {element, result}, noise(with_axis(weights, 0, 1)));
    add("Convolution, image gradient", Convolution{image_gradient, window, groups},
        {draw(result), draw(weights)}, {element, image}, noise(with_axis(weights, 1, 1)));
    add("Convolution, weight gradient", Convolution{weight_gradient, window, groups},
        {draw(image), draw(result)}, {element, weights}, noise(with_axis(result, 1, 1)));
  }

  void add_convolutions(ElementType element) {
    for (std::int64_t rank = 1; rank <= 3; ++rank) {
      for (const std::int64_t groups : {1, 2, 6}) {
        Shape image{2, 6};
        Shape result{2, groups * sampler_.one_of({1, 3})};
        const Window window = any_window(rank, image, result);
        add_passes(element, window, groups, image, result);
      }
    }
    add_passes(element, {{3, 3}, {1, 1}, {1, 1}, {1, 1}}, 1, {2, 16, 7, 7}, {2, 24, 7, 7});
    add_passes(element, {{3, 3}, {2, 2}, {1, 1}, {1, 1}}, 16, {2, 16, 9, 9}, {2, 16, 5, 5});
    add_passes(element, {{1, 1}, {1, 1}, {1, 1}, {0, 0}}, 1, {2, 20, 5, 7}, {2, 9, 5, 7});
    add_passes(element, {{1, 1}, {2, 2}, {1, 1}, {0, 0}}, 1, {1, 16, 8, 8}, {1, 8, 4, 4});
    add_passes(element, {{2}, {2}, {1}, {-1}}, 1, {1, 2, 12}, {1, 3, 3});
  }

  void add_pools(ElementType element, std::int64_t rank) {
    using enum Pool::Kind;
    Shape image{2, 3};
    Shape result{2, 3};
    const Window window = any_window(rank, image, result);
    add("Pool sum", Pool{sum, window}, {any(element, image)}, {element, result}, 3);
    add("Pool maximum", Pool{maximum, window}, {any(element, image, wide)}, {element, result});
    add("Pool position", Pool{position_of_maximum, window}, {any(element, image, tied)}, {int64, result});
  }

  void add_updates(ElementType element, std::int64_t count) {
    using enum Update::Rule;
    for (const auto& [rule, moments, factor] : {std::tuple{sgd, 0, 0.5},
                                                {sgd, 1, 0.5},
                                                {nesterov, 1, 0.5},
                                                {adam, 2, 0.5},
                                                {adamw, 2, 0.5},
                                                {adamw, 2, -1}}) {
      const Update update{rule, 1};
      std::vector inputs{dense(element, {count}),
                         Sampler::of(float64, {3, factor, 0, 0, 0, 0, 0, 0.05, 0.1, 0.9, 0.999, 1e-8})};
      if (moments > 0) inputs.push_back(dense(element, {count}));
      if (moments > 1) inputs.push_back(dense(element, {count}, {0.01, 1}));
      Sample weight = dense(element, {count});
      add(moments == 2 ? "Update, Adam" : "Update, SGD", update, std::move(inputs), {element, {count}}, 1)
          .weight = std::move(weight);
    }
  }

  void add_large() {
    const Shape shape{3, 131, 132};
    for (const ElementType element : {float32, bfloat16}) {
      add("Unary gelu", Unary{UnaryFunction::gelu}, {dense(element, shape, wide)}, {element, shape}, 0.1);
      for (const Shape& right : {Shape{1, 1, 132}, {3, 131, 1}}) {
        add("Binary multiply, broadcast", Binary{BinaryFunction::multiply},
            {dense(element, shape), Sampler::broadcast(dense(element, right), shape)}, {element, shape})
            .overwritten = 0;
      }
      for (const Spread spread : {Spread::dense, Spread::transposed, Spread::odd}) {
        add("Cast, a copy", Cast{}, {sampler_.draw(element, shape, spread)}, {element, shape});
      }
      for (const Axes& axes : {Axes{0, 1}, {0}, {2}, {1, 2}, {0, 1, 2}})
        add_reduce(Reduction::sum, dense(element, shape), axes);
      for (const Axes& axes : {Axes{0, 1}, {0, 1, 2}})
        add_reduce(Reduction::sum, dense(element, shape, {-0.5, 0.5}), axes, /*squares=*/true);
      add_rows(element, {131, 132});
      add_updates(element, 20011);
    }
    add_lookups(float32, {40, 132}, 0, 400, true);
    add("Sort", Sort{1, true}, {dense(float32, {2, 1500}, {-400, 400, true})}, {int64, {2, 1500}});
    add("ArgReduce", ArgReduce{Reduction::maximum, 1}, {dense(float32, {2, 5003}, {0, 900, true})},
        {int64, {2, 1}});
    add("Pool maximum", Pool{Pool::Kind::maximum, {{3, 3}, {2, 2}, {1, 1}, {1, 1}}},
        {dense(float32, {2, 8, 56, 56})}, {float32, {2, 8, 28, 28}});
    for (const std::int64_t rank : {1, 2, 3}) add_pools(float32, rank);
  }

  /// Dense operands in multiples of 16 bytes, as a GPU's fast paths want them.
  void add_fast_paths() {
    const Shape shape{24, 32};
    for (const ElementType element : {float32, float16, bfloat16}) {
      const TensorType output{element, shape};
      const Sample row = Sampler::broadcast(dense(element, {1, 32}), shape);
      add("Unary, wide", Unary{UnaryFunction::gelu_tanh}, {dense(element, shape, wide)}, output, 0.1);
      add("Binary, wide", Binary{BinaryFunction::subtract}, {dense(element, shape, wide), row}, output);
      for (const ElementType from : {float32, float16, bfloat16})
        add("Cast, wide", Cast{}, {dense(from, shape, wide)}, output);
      add("Concat, wide", Concat{1}, {dense(element, {24, 8}), dense(element, {24, 24})}, output);
      add("Gather, wide", Gather{0},
          {dense(element, {9, 32}), Sampler::broadcast(dense(int64, {24, 1}, {-9, 8}), shape)}, output);
      add("Scatter, wide", Scatter{0, Reduction::sum},
          {dense(element, {9, 32}), Sampler::broadcast(dense(int64, {24, 1}, {-9, 8}), shape),
           dense(element, shape)},
          {element, {9, 32}});
      add("Scatter, sorted", Scatter{0, Reduction::sum},
          {dense(element, {90, 16}), Sampler::broadcast(dense(int64, {601, 1}, {-90, 89}), {601, 16}),
           dense(element, {601, 16})},
          {element, {90, 16}});
      add("Concat, wide and ragged", Concat{1}, {dense(element, {9, 13}), dense(element, {9, 30})},
          {element, {9, 43}});
      for (const std::int64_t rows : {7, 40, 601})
        add_reduce(Reduction::sum, dense(element, {rows, 24}), {0});
      add("Softmax, wide", Softmax{}, {dense(element, {9, 67}, {-30, 30})}, {element, {9, 67}}, 0.01);
      add("Normalize, wide", Normalize{true, 1e-3},
          {dense(element, shape), dense(element, {32}), dense(element, {32})}, output, 1);

      const auto factors_and = [&](Sample addend) {
        return std::vector{dense(element, {24, 40}), dense(element, {40, 32}), std::move(addend)};
      };
      for (const UnaryFunction activation : {UnaryFunction::relu, UnaryFunction::gelu_tanh})
        add("MatMul with an epilogue", MatMul{activation}, factors_and(row), output, 3);
      add("MatMul onto another's memory", MatMul{}, factors_and(dense(element, shape)), output, 3);
      // Tensor cores cut off the low bits of each partial sum.
      add("MatMul into float32", MatMul{}, factors_and(dense(float32, shape)), {float32, shape}, 10)
          .overwritten = 2;
    }
    add("MatMul with padded rows", MatMul{},
        {dense(bfloat16, {128, 129}), dense(bfloat16, {129, 131}),
         Sampler::broadcast(dense(bfloat16, {1, 131}), {128, 131})},
        {bfloat16, {128, 131}}, 5);
    constexpr double tf32_noise = 1000;
    add("MatMul in TF32", MatMul{}, {dense(float32, {24, 40}), dense(float32, {40, 32})}, {float32, shape},
        tf32_noise)
        .call.allows_tf32 = true;
    add("Convolution in TF32", Convolution{.window = {{2}, {1}, {1}, {0}}},
        {dense(float32, {2, 8, 9}), dense(float32, {8, 8, 2})}, {float32, {2, 8, 8}}, tf32_noise)
        .call.allows_tf32 = true;
  }

  void add_empty() {
    const Shape none{2, 0, 3};
    const TensorType output{float32, none};
    const Sample empty = dense(float32, none);
    add("Unary of nothing", Unary{UnaryFunction::exp}, {empty}, output);
    add("Binary of nothing", Binary{BinaryFunction::add}, {empty, empty}, output);
    add("Cast of nothing", Cast{}, {empty}, output);
    add("Pad of nothing", Pad{{0, 1, 0}, {1, 1, 1}}, {empty, dense(float32, {})}, {float32, {2, 2, 3}});
    add("Gather of nothing", Gather{1}, {dense(float32, {2, 4, 3}), dense(int64, none)}, output);
    add("Gather from nothing", Gather{1}, {empty, dense(int64, {2, 1, 3}, {0, 0})}, {float32, {2, 1, 3}});
    add("Scatter of nothing", Scatter{1}, {dense(float32, {2, 4, 3}), dense(int64, none), empty},
        {float32, {2, 4, 3}});
    add("Scan of nothing", Scan{Reduction::sum, 1}, {empty}, output);
    add("Sort of nothing", Sort{1}, {empty}, {int64, none});
    add_reduce(Reduction::sum, empty, {2});
    add_product(float32, {2}, 0, 4, 3, Spread::dense, Spread::dense);
    add_passes(float32, {{3}, {1}, {1}, {1}}, 1, {0, 2, 5}, {0, 3, 5});
    add_updates(float32, 0);
  }

  Sampler sampler_;
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Case> make_cases(std::uint64_t seed) {
  std::vector<Case> cases = CaseMaker{seed}.make();
  add_fused_cases(cases, seed);
  add_generation_cases(cases, seed);
  add_integer_cases(cases, seed);
  return cases;
}

}  // namespace troupe::kernels::check
