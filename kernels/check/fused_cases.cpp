#include <fmt/core.h>

#include <cfloat>
#include <cmath>
#include <utility>

#include "kernels/attention.h"
#include "kernels/check/cases.h"
#include "kernels/check/sampler.h"
#include "kernels/contracts.h"
#include "kernels/portable/storage.h"
#include "kernels/portable/walk.h"

namespace troupe::kernels::check {
namespace {

enum class Masking : std::uint8_t {
  none,
  bias,     ///< Any numbers, in any layout.
  padding,  ///< Hides both ends of each row of the batch from all heads, and some queries whole.
};

struct AttentionTrial {
  Shape queries;
  Shape values;
  std::optional<std::int64_t> diagonal;
  Masking masking = Masking::none;
  std::optional<ElementType> mask_element;  ///< If not that of the others.
  double soft_cap = 0;
  std::optional<Dropout> dropout;
};

class FusedCaseMaker {
 public:
  FusedCaseMaker(std::vector<Case>& cases, std::uint64_t seed) : cases_(cases), sampler_(seed) {}

  void add_all() {
    using enum ElementType;
    for (const ElementType element : {float32, float16, bfloat16, float64}) {
      for (const Shape& shape : {Shape{2, 3, 64}, {3, 1301}, {0, 5}}) add_rows(element, shape);
      add_attention(element, {{2, 5, 2, 7}, {2, 9, 1, 3}, -2, Masking::bias});
      add_attention(element, {{2, 1, 6, 8}, {2, 37, 2, 8}, 30, Masking::padding});
      add_attention(element, {{1, 27, 2, 16}, {1, 27, 2, 16}, 0});
      const Dropout dropout{{7, 100}, 0.25, 4.0 / 3};
      add_attention(element, {{2, 29, 4, 8}, {2, 40, 2, 8}, 11, Masking::none, {}, 1.5});
      add_attention(element, {{2, 1, 4, 8}, {2, 70, 2, 8}, {}, Masking::padding, {}, 0, dropout});
      add_attention(element, {{2, 29, 2, 8}, {2, 40, 1, 8}, 3, Masking::bias, {}, 1.5, dropout});
      add("AttentionDropout", AttentionDropout{dropout, {90, 30, 6, 1}, 12},
          {any(element, {2, 3, 2, 6}), key()}, {element, {2, 3, 2, 6}}, 0);
      add_grouped(element, {1, 5, 3}, 4);
      add_grouped(element, {37, 70, 133}, 5);
      if (element != float64) add_chains(element);
    }
    // What a GPU leaves to cuDNN.
    add_attention(bfloat16, {{1, 70, 2, 64}, {1, 70, 2, 64}, 0});
    add_attention(float16, {{2, 5, 4, 8}, {2, 19, 2, 16}, 14});
    add_attention(bfloat16, {{2, 9, 1, 16}, {2, 6, 1, 16}});
    add_attention(bfloat16, {{2, 31, 2, 8}, {2, 21, 1, 8}, std::nullopt, Masking::padding, float32});
    add_attention(float16, {{2, 15, 2, 8}, {2, 24, 2, 8}, std::nullopt, Masking::padding});
    add_attention(bfloat16, {{2, 5, 3, 16}, {2, 16, 3, 8}, std::nullopt, Masking::bias});
    for (const ElementType element : {float32, float16, bfloat16}) add_rows(element, {9, 67}, Spread::dense);
    add_rows(float32, {70, 132});
    add_grouped(float32, {400, 260, 20}, 1);
    add_grouped(float32, {5, 20, 1100}, 2);
    add_grouped(float32, {0, 4, 3}, 2);
    add_suppression();
    add("Bitcast", Bitcast{}, {any(float32, {3, 5})}, {int32, {3, 5}}, 0);
    add_attention(float32, {{2, 31, 2, 8}, {2, 75, 1, 33}, std::nullopt, Masking::padding});
    add_attention(float32, {{1, 259, 1, 4}, {1, 20, 1, 2}, -100});
  }

 private:
  Case& add(std::string_view name, Primitive primitive, std::vector<Sample> inputs, const TensorType& output,
            double noise) {
    Case added{fmt::format("{} {} (case {})", name, to_string(output), cases_.size()),
               {std::move(primitive), {}, output},
               std::move(inputs),
               noise};
    for (const Sample& input : added.inputs) added.call.inputs.push_back(input.operand);
    const auto input = static_cast<std::size_t>(sampler_.between(0, std::ssize(added.inputs) - 1));
    if (may_overwrite(added.call, input) && added.inputs[input].storage.size() == output.bytes().count())
      added.overwritten = input;
    return cases_.emplace_back(std::move(added));
  }

  Sample any(ElementType element, const Shape& shape, Range range = {}) {
    return sampler_.draw(element, shape, sampler_.any_spread(), range);
  }

  void add_rows(ElementType element, const Shape& shape, std::optional<Spread> only = {}) {
    const TensorType output{element, shape};
    const std::int64_t length = shape.back();
    const TensorType column{element == ElementType::float64 ? element : ElementType::float32,
                            portable::with_axis(shape, std::ssize(shape) - 1, 1)};
    const auto spread = [&] { return only.value_or(sampler_.one_of({Spread::dense, Spread::transposed})); };
    const auto any = [&](ElementType type, const Shape& sizes, Range range = {}) {
      return sampler_.draw(type, sizes, only.value_or(sampler_.any_spread()), range);
    };
    for (const bool flag : {false, true}) {
      const Range weights = flag ? Range{-12, -6} : Range{0, 0.01};
      add("SoftmaxGradient", SoftmaxGradient{flag, 0.5}, {any(element, shape, weights), any(element, shape)},
          output, 1);

      // A broadcast row has no variance, which leaves only the rounding of its mean.
      std::vector inputs{sampler_.draw(element, shape, spread(), {-1, 3}), any(element, shape)};
      add("NormalizeGradient, scale terms", NormalizeGradient{{flag, 1e-3}, true}, inputs,
          {column.element, shape}, 1);
      for (auto count = sampler_.between(1, 2); count > 0; --count) inputs.push_back(any(element, shape));
      add("NormalizeGradient", NormalizeGradient{{flag, 1e-3}}, inputs, output, 1);

      const auto last = static_cast<double>(length - 1);
      inputs = {any(element, shape, {-9, 9}),
                any(ElementType::int64, column.shape, {flag ? -last : 0, last})};
      if (!flag && length > 1000) portable::at<std::int64_t>(inputs[1].data(), 0) = -1;
      add("LogLikelihood", LogLikelihood{flag}, inputs, column, 1);
      inputs.push_back(any(column.element, column.shape));
      add("LogLikelihoodGradient", LogLikelihoodGradient{{flag}}, inputs, output, 0.5);
      if (element == column.element || (!flag && length > 1000)) continue;
      std::byte* const scored[] = {inputs[0].data(), inputs[1].data()};
      const Tensor likelihoods =
          evaluate({LogLikelihood{flag}, {inputs[0].operand, inputs[1].operand}, column}, scored);
      inputs.push_back({Operand::dense(column), {likelihoods.bytes().begin(), likelihoods.bytes().end()}});
      add("LogLikelihoodGradient, from the likelihoods", LogLikelihoodGradient{{flag}}, inputs, output, 0.5);
    }
  }

  Sample mask_for(const AttentionSizes& sizes, Masking masking, ElementType element) {
    const Shape shape{sizes.batch, sizes.queries, sizes.heads, sizes.keys};
    if (masking == Masking::bias) return any(element, shape, {-3, 3});
    Sample mask = sampler_.draw(element, portable::with_axis(shape, 2, 1), Spread::dense, {0, 0});
    for (std::int64_t row = 0; row < sizes.batch * sizes.queries; ++row) {
      const bool is_finite = row >= sizes.queries && element == ElementType::float32;
      for (std::int64_t key = 0; key < sizes.keys; ++key) {
        if (row % 29 == 28 || key < sizes.keys / 2 || key > sizes.keys - 8)
          portable::convert(mask.data(), element, row * sizes.keys + key, is_finite ? -FLT_MAX : -INFINITY);
      }
    }
    return Sampler::broadcast(std::move(mask), shape);
  }

  void add_attention(ElementType element, const AttentionTrial& trial) {
    const AttentionSizes sizes{element, trial.queries, trial.values};
    Attention attention{0.4, trial.diagonal, false, trial.soft_cap, trial.dropout};
    std::vector<Sample> inputs;
    for (const std::size_t input : {0, 1, 2})
      inputs.push_back(any(element, sizes.operand(input).shape, {-2, 2}));
    if (trial.masking != Masking::none)
      inputs.push_back(mask_for(sizes, trial.masking, trial.mask_element.value_or(element)));
    if (trial.dropout) inputs.push_back(key());
    add("Attention", attention, inputs, sizes.result(), 2);

    attention.keeps_statistics = true;
    Case& recording = add("Attention, with statistics", attention, inputs, sizes.record(), 2);
    recording.float32_from = sizes.statistics_offset();
    std::vector<std::byte*> addresses;
    addresses.reserve(inputs.size());
    for (Sample& input : recording.inputs) addresses.push_back(input.data());
    const Tensor record = evaluate(recording.call, addresses);
    Sample kept{Operand::dense(record.type()), {record.bytes().begin(), record.bytes().end()}};
    inputs.insert(inputs.begin() + 3, {std::move(kept), any(element, sizes.result().shape)});
    add("AttentionGradient", AttentionGradient{attention}, inputs, sizes.gradients(), 8);

    const Shape scores{sizes.batch, sizes.heads, sizes.queries, sizes.keys};
    add("AttentionWeights", AttentionWeights{attention},
        {any(element, scores, {-9, 9}), any(element, scores)}, {element, scores}, 0.1);
  }

  static Sample key() { return Sampler::of(ElementType::int64, {5, 9, 2}); }

  /// `sizes` are the rows, the depth and the columns. Some rows have groups that are out of range.
  void add_grouped(ElementType element, const Shape& sizes, std::int64_t count) {
    const std::int64_t rows = sizes[0];
    const TensorType matrices{element, {count, sizes[1], sizes[2]}};
    const TensorType result{element, {rows, sizes[2]}};
    const Sample left = any(element, {rows, sizes[1]});
    const Sample groups = sampler_.draw(ElementType::int64, {rows, 1}, Spread::dense,
                                        {rows > 100 ? 0.0 : -1.0, static_cast<double>(count)});
    for (const Spread spread : {Spread::dense, Spread::transposed, Spread::odd})
      add("GroupedMatMul", GroupedMatMul{}, {left, groups, sampler_.draw(element, matrices.shape, spread)},
          result, 5);

    const GroupedMatMul gradient{GroupedMatMul::Pass::weight_gradient};
    std::vector inputs{left, groups, any(element, result.shape)};
    add("GroupedMatMul, weight gradient", gradient, inputs, matrices, 5);
    inputs.push_back(sampler_.draw(element, matrices.shape, Spread::dense));
    add("GroupedMatMul, onto an addend", gradient, inputs, matrices, 5).overwritten = 3;
    if (element == ElementType::float64) return;

    // Scales are powers of two, so that no type rounds a weight.
    const Dequantize kind{sampler_.one_of({1, 2, 4}), 2, 16};
    const Shape settings{count, sizes[2], divide_up(sizes[1], kind.block)};
    const Shape bytes{count, sizes[2], divide_up<std::int64_t>(sizes[1], kind.packing)};
    add("GroupedMatMul, quantised", GroupedMatMul{.quantization = kind},
        {left, groups,
         sampler_.draw(sampler_.one_of({ElementType::uint8, ElementType::int8}), bytes, Spread::dense,
                       {0, 127}),
         any(element, settings, {1, 2, true}), any(element, settings, {0, 3, true})},
        result, 2000);
  }

  /// Corners are whole numbers, so that no rounding decides an overlap.
  void add_suppression() {
    for (const std::int64_t count : {9, 700}) {
      Sample boxes = sampler_.draw(ElementType::float32, {3, count, 4}, Spread::dense, {0, 99, true});
      for (std::int64_t corner = 0; corner < 3 * count * 4; ++corner) {
        auto* sides = &portable::at<float>(boxes.data(), corner);
        if (corner % 4 >= 2) *sides = sides[-2] + static_cast<float>(sampler_.between(0, 30));
      }
      const Sample counts =
          sampler_.draw(ElementType::int64, {3, 1}, Spread::dense, {4, static_cast<double>(count + 2)});
      for (const std::int64_t kept_max : {std::int64_t{3}, count})
        add("Suppress", Suppress{0.25}, {boxes, counts}, {ElementType::int64, {3, kept_max}}, 0);
    }
  }

  void add_chains(ElementType element) {
    using Link = Chain::Link;
    using enum Link::Kind;
    constexpr ElementType truth = ElementType::boolean;
    const auto map = [&](UnaryFunction function) { return Link{unary, function, {}, 0, element}; };
    const auto join = [&](BinaryFunction function, std::uint8_t position) {
      return Link{binary, {}, function, position, is_comparison(function) ? truth : element};
    };
    const auto choose = [&](std::uint8_t position) { return Link{select, {}, {}, position, element}; };
    for (const Shape& shape : {Shape{3, 5, 7}, {33, 136}}) {
      const auto x = [&] {
        return shape.size() == 2 ? sampler_.draw(element, shape, Spread::dense) : any(element, shape);
      };
      const auto check = [&](std::vector<Link> links, std::vector<Sample> inputs) {
        const TensorType output{links.back().element, shape};
        add("Chain", Chain{std::move(links)}, std::move(inputs), output, 2);
      };
      using enum UnaryFunction;
      using enum BinaryFunction;
      const Sample condition = sampler_.draw(truth, shape, Spread::dense, {0, 1});
      check({map(gelu_derivative), join(multiply, 1)}, {x(), x()});
      check({map(logistic), join(multiply, 0), join(subtract, 1), join(maximum, 0), map(negate)},
            {x(), x(), x(), x()});
      check({join(less, 1), choose(0), map(absolute), map(UnaryFunction::sqrt)}, {x(), x(), x(), x()});
      check({map(UnaryFunction::exp), choose(2), Link{.element = ElementType::float32}},
            {x(), condition, x()});
      check({map(relu), choose(1), join(less_equal, 0)}, {x(), condition, x(), x()});
    }
  }

  std::vector<Case>& cases_;
  Sampler sampler_;
};

}  // namespace

void add_fused_cases(std::vector<Case>& cases, std::uint64_t seed) { FusedCaseMaker{cases, seed}.add_all(); }

}  // namespace troupe::kernels::check
