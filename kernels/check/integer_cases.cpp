#include <fmt/core.h>

#include "kernels/check/sampler.h"

namespace troupe::kernels::check {
namespace {

Case exact_case(std::string_view name, const Primitive& primitive, std::vector<Sample> inputs,
                const TensorType& output) {
  Call call{primitive, {}, output};
  for (const Sample& input : inputs) call.inputs.push_back(input.operand);
  return {fmt::format("{} to {}", name, to_string(output)), std::move(call), std::move(inputs)};
}

Sample draw_codes(Sampler& sampler, ElementType element, const Shape& shape, Spread spread) {
  return sampler.draw(element, shape, spread,
                      element == ElementType::int8 ? Range{-128, 127} : Range{0, 255});
}

/// The largest pairs of products that 16 bits hold, and those just beyond.
Case extreme_product_case(Sampler& sampler, double weight, Spread right) {
  const Shape shape{7, 20};
  const auto zero_points = [&](ElementType code) {
    return Sampler::broadcast(draw_codes(sampler, code, {1, 1}, Spread::dense), shape);
  };
  return exact_case(fmt::format("IntegerMatMul by codes near {}", weight), IntegerMatMul{},
                    {sampler.draw(ElementType::uint8, {7, 1101}, Spread::dense, {254, 255}),
                     sampler.draw(ElementType::int8, {1101, 20}, right, {weight - 1, weight + 1}),
                     zero_points(ElementType::uint8), zero_points(ElementType::int8)},
                    {ElementType::int32, shape});
}

/// From sums to codes and back, as between the layers of a quantised model.
Case requantizing_case(Sampler& sampler, ElementType code, ElementType output) {
  using Kind = Chain::Link::Kind;
  const Shape shape{5, 24};
  Chain chain{{{.kind = Kind::cast},
               {.kind = Kind::binary, .binary = BinaryFunction::divide},
               {.kind = Kind::unary, .unary = UnaryFunction::round},
               {.kind = Kind::cast, .element = code}}};
  if (output != code) chain.links.push_back({.kind = Kind::cast, .element = output});
  return exact_case(
      "Chain over integers", chain,
      {sampler.draw(ElementType::int32, shape, Spread::dense, {-999, 999}),
       Sampler::broadcast(sampler.draw(ElementType::float32, {1, 24}, Spread::dense, {1, 6, true}), shape)},
      {output, shape});
}

}  // namespace

Case integer_product_case(Sampler& sampler, const Shape& sizes, Spread left, Spread right) {
  const std::int64_t count = sizes[0], rows = sizes[1], depth = sizes[2], columns = sizes[3];
  const Shape shape{count, rows, columns};
  const ElementType left_code = sampler.one_of({ElementType::uint8, ElementType::int8});
  const ElementType right_code = sampler.one_of({ElementType::uint8, ElementType::int8});
  const auto zero_points = [&](ElementType code, const Shape& each) {
    const double middle = code == ElementType::uint8 ? 128 : 0;
    return Sampler::broadcast(sampler.between(0, 2) == 0
                                  ? sampler.draw(code, {1, 1, 1}, Spread::dense, {middle, middle})
                                  : draw_codes(sampler, code, each, Spread::dense),
                              shape);
  };
  return exact_case(fmt::format("IntegerMatMul of depth {}", depth), IntegerMatMul{},
                    {draw_codes(sampler, left_code, {count, rows, depth}, left),
                     draw_codes(sampler, right_code, {count, depth, columns}, right),
                     zero_points(left_code, {count, rows, 1}), zero_points(right_code, {count, 1, columns})},
                    {ElementType::int32, shape});
}

void add_integer_cases(std::vector<Case>& cases, std::uint64_t seed) {
  Sampler sampler{seed};
  for (const Shape& sizes :
       {Shape{1, 1, 1, 1}, {3, 7, 33, 16}, {1, 96, 18, 70}, {2, 5, 1101, 19}, {1, 3, 0, 2}}) {
    for (const Spread right : {Spread::dense, Spread::transposed, Spread::odd})
      cases.push_back(integer_product_case(sampler, sizes, sampler.any_spread(), right));
  }
  for (const double weight : {-64, -63, 63, 64}) {
    for (const Spread right : {Spread::dense, Spread::transposed})
      cases.push_back(extreme_product_case(sampler, weight, right));
  }
  for (const ElementType code : {ElementType::uint8, ElementType::int8}) {
    for (const ElementType output : {code, ElementType::float32})
      cases.push_back(requantizing_case(sampler, code, output));
  }
}

}  // namespace troupe::kernels::check
