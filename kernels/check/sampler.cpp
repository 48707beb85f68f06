#include "kernels/check/sampler.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/portable/scalars.h"

namespace troupe::kernels::check {

std::uint64_t Sampler::next() { return state_ = portable::scramble(state_); }

std::int64_t Sampler::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(high - low + 1));
}

Sample Sampler::draw(ElementType element, const Shape& shape, Spread spread, Range range) {
  const std::int64_t rank = std::ssize(shape);
  Axes inner_first(rank);
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (spread == Spread::transposed && rank > 1) std::swap(inner_first[0], inner_first[1]);
  for (std::int64_t i = 1; spread == Spread::odd && i < rank; ++i)
    std::swap(inner_first[i], inner_first[between(0, i)]);

  Sample sample{{element, shape, Strides(rank)}};
  std::int64_t extent = 1;
  for (const std::int64_t axis : inner_first) {
    const std::int64_t step = spread == Spread::odd ? one_of({1, 1, 1, 2, -1, 0}) : 1;
    sample.operand.strides[axis] = step * extent;
    if (step < 0 && shape[axis] > 0) sample.first += (shape[axis] - 1) * extent;
    if (step != 0)
      extent = extent * std::abs(step) * shape[axis] + (spread == Spread::odd ? between(0, 1) : 0);
  }
  if (element_count(shape) == 0) sample.first = extent = 0;
  sample.storage.resize(extent * byte_width(element));
  for (std::int64_t index = 0; index < extent; ++index) fill(sample, index, range);
  return sample;
}

void Sampler::fill(Sample& sample, std::int64_t index, Range range) {
  const ElementType element = sample.operand.element;
  std::byte* data = sample.storage.data();
  const bool is_extreme = range.has_extremes && between(0, 11) == 0;
  if (element == ElementType::boolean) {
    portable::store_bits(data, element, index, between(0, 1));
  } else if (is_extreme && is_floating(element)) {
    portable::convert(data, element, index, one_of({NAN, INFINITY, -INFINITY, 0.0F, -0.0F, 1.0F}));
  } else if (is_extreme) {
    const std::uint64_t top = std::uint64_t{1} << (8 * byte_width(element) - 1);
    portable::store_bits(data, element, index, one_of({top, top - 1, UINT64_MAX, next()}));
  } else if (range.is_whole || !is_floating(element)) {
    portable::convert(data, element, index, between(std::llround(range.low), std::llround(range.high)));
  } else {
    const double fraction = static_cast<double>(next() >> 11U) * 0x1p-53;
    portable::convert(data, element, index, range.low + fraction * (range.high - range.low));
  }
}

Sample Sampler::of(ElementType element, std::initializer_list<double> values) {
  Sample sample{Operand::dense({element, {std::ssize(values)}})};
  sample.storage.resize(values.size() * byte_width(element));
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    portable::convert(sample.data(), element, i, values.begin()[i]);
  return sample;
}

Sample Sampler::broadcast(Sample sample, const Shape& shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (std::exchange(sample.operand.shape[axis], shape[axis]) == 1) sample.operand.strides[axis] = 0;
  }
  return sample;
}

double value_at(const std::byte* data, ElementType element, std::int64_t index) {
  auto* bytes = const_cast<std::byte*>(data);
  if (element == ElementType::float64) return portable::load<double>(bytes, element, index);
  if (is_floating(element)) return portable::load<float>(bytes, element, index);
  if (element == ElementType::uint64)
    return static_cast<double>(portable::load<std::uint64_t>(bytes, element, index));
  return static_cast<double>(portable::load<std::int64_t>(bytes, element, index));
}

}  // namespace troupe::kernels::check
