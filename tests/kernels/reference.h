#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <vector>

#include "kernels/check/cases.h"

namespace troupe::kernels {

using check::Sample;
using Values = std::vector<double>;

/// The primitives that find their operands by index, as plain loops over coordinates.
class Reference {
 public:
  explicit Reference(check::Case& given) : inputs_(given.inputs), shape_(given.call.output.shape) {}

  Values values;

  void operator()(const auto& /*other*/) {}

  void operator()(const Select& /*select*/) {
    fill([&](const Shape& at) { return read(0, at) != 0 ? read(1, at) : read(2, at); });
  }

  void operator()(const Binary& binary) {
    if (binary.function == BinaryFunction::multiply)
      fill([&](const Shape& at) { return read(0, at) * read(1, at); });
  }

  void operator()(const Cast& /*cast*/) {
    fill([&](const Shape& at) { return read(0, at); });
  }

  void operator()(const Pad& pad) {
    fill([&](const Shape&) { return read(1, {}); });
    for_each(shape_of(0), [&](const Shape& from) {
      Shape to = from;
      for (std::size_t axis = 0; axis < to.size(); ++axis) {
        to[axis] = pad.before[axis] + from[axis] * pad.step[axis];
        if (to[axis] < 0 || to[axis] >= shape_[axis]) return;
      }
      output(to) = read(0, from);
    });
  }

  void operator()(const Concat& concat) {
    fill([&](Shape at) {
      int part = 0;
      while (at[concat.axis] >= shape_of(part)[concat.axis]) at[concat.axis] -= shape_of(part++)[concat.axis];
      return read(part, at);
    });
  }

  void operator()(const Gather& gather) {
    fill([&](Shape at) { return redirect(at, gather.axis, gather.wraps) ? read(0, at) : 0; });
  }

  void operator()(const GroupedMatMul& grouped) {
    if (grouped.quantization) return;
    const auto group_of = [&](std::int64_t row) { return static_cast<std::int64_t>(read(1, {row, 0})); };
    fill([&](const Shape& at) {
      double total = inputs_.size() > 3 ? read(3, at) : 0;
      if (grouped.pass == GroupedMatMul::Pass::weight_gradient) {
        for (std::int64_t row = 0; row < shape_of(0)[0]; ++row)
          total += group_of(row) == at[0] ? read(0, {row, at[1]}) * read(2, {row, at[2]}) : 0;
      } else if (const std::int64_t group = group_of(at[0]); group >= 0 && group < shape_of(2)[0]) {
        for (std::int64_t i = 0; i < shape_of(0)[1]; ++i)
          total += read(0, {at[0], i}) * read(2, {group, i, at[1]});
      }
      return total;
    });
  }

  void operator()(const Dequantize& kind) {
    const bool is_signed = inputs_[0].operand.element == ElementType::int8;
    const int levels = 1 << (8 / kind.packing);
    fill([&](const Shape& at) {
      Shape byte = at;
      byte.back() /= kind.packing;
      int code = (static_cast<int>(read(0, byte)) + 256) % 256;
      for (std::int64_t place = 0; place < at.back() % kind.packing; ++place) code /= levels;
      code %= levels;
      if (is_signed && code >= levels / 2) code -= levels;
      Shape block = at;
      block[kind.axis] /= kind.block;
      return (code - read(2, block)) * read(1, block);
    });
  }

  void operator()(const Scatter& scatter) {
    fill([&](const Shape& at) { return read(0, at); });
    for_each(shape_of(1), [&](const Shape& from) {
      Shape to = from;
      if (redirect(to, scatter.axis, true)) fold(scatter.reduction, output(to), read(2, from));
    });
  }

  void operator()(const Reduce& reduce) {
    constexpr double identities[] = {0, 1, INFINITY, -INFINITY};
    fill([&](const Shape&) { return identities[static_cast<int>(reduce.reduction)]; });
    for_each(shape_of(0), [&](const Shape& from) {
      Shape to = from;
      for (const std::int64_t axis : reduce.axes) to[axis] = 0;
      fold(reduce.reduction, output(to), read(0, from) * (reduce.squares ? read(0, from) : 1));
    });
  }

  void operator()(const ArgReduce& choice) {
    fill([&](const Shape& at) {
      const Values x = line(at, choice.axis);
      double best = x[0];
      for (const double value : x) fold(choice.reduction, best, value);
      const auto is_best = [&](double value) { return value == best || std::isnan(value); };
      return choice.prefers_last ? x.rend() - std::find_if(x.rbegin(), x.rend(), is_best) - 1
                                 : std::ranges::find_if(x, is_best) - x.begin();
    });
  }

  void operator()(const Scan& scan) {
    fill([&](const Shape& at) {
      Values x = line(at, scan.axis);
      for (std::int64_t i = 1; i <= at[scan.axis]; ++i) fold(scan.reduction, x[0], x[i]);
      return x[0];
    });
  }

  void operator()(const Sort& sort) {
    fill([&](const Shape& at) {
      const Values x = line(at, sort.axis);
      std::vector<int> order(x.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) {
        if (sort.descending) std::swap(a, b);
        return x[a] < x[b] || (std::isnan(x[b]) && !std::isnan(x[a]));
      });
      return order[at[sort.axis]];
    });
  }

  void operator()(const MatMul& product) {
    fill([&](const Shape& at) {
      double total = inputs_.size() > 2 ? read(2, at) : 0;
      Shape left = at;
      Shape right = at;
      for (std::int64_t k = 0; k < shape_of(0).back(); ++k) {
        left.back() = right[at.size() - 2] = k;
        total += read(0, left) * read(1, right);
      }
      return total;
    });
    activate(product.activation);
  }

  void operator()(const Convolution& convolution) {
    using enum Convolution::Pass;
    const Convolution::Pass pass = convolution.pass;
    const Shape& image = pass == image_gradient ? shape_ : shape_of(0);
    const Shape& weights = pass == weight_gradient ? shape_ : shape_of(1);
    const Shape& result = pass == forward ? shape_ : shape_of(pass == image_gradient ? 0 : 1);
    fill([&](const Shape& at) {
      return (inputs_.size() > 2 ? read(2, {at[1]}) : 0) + (inputs_.size() > 3 ? read(3, at) : 0);
    });
    for_each(result, [&](const Shape& spot) {
      for_each_tap(convolution.window, image, spot, [&](Shape tap, Shape pixel) {
        for (tap[0] = spot[1]; tap[1] < weights[1]; ++tap[1]) {
          pixel[1] = spot[1] / (result[1] / convolution.groups) * weights[1] + tap[1];
          if (pass == forward) output(spot) += read(0, pixel) * read(1, tap);
          if (pass == image_gradient) output(pixel) += read(0, spot) * read(1, tap);
          if (pass == weight_gradient) output(tap) += read(0, pixel) * read(1, spot);
        }
      });
    });
    activate(convolution.activation);
  }

  void operator()(const Pool& pool) {
    fill([&](const Shape& spot) {
      double total = pool.kind == Pool::Kind::sum ? 0 : -INFINITY;
      const auto taps = [&](auto visit) { for_each_tap(pool.window, shape_of(0), spot, visit); };
      taps([&](const Shape&, const Shape& pixel) {
        fold(pool.kind == Pool::Kind::sum ? Reduction::sum : Reduction::maximum, total, read(0, pixel));
      });
      if (pool.kind != Pool::Kind::position_of_maximum) return total;
      const Strides strides = dense_strides(shape_of(0));
      Values positions;
      taps([&](const Shape&, const Shape& pixel) {
        if (read(0, pixel) == total || std::isnan(read(0, pixel)))
          positions.push_back(offset(pixel, strides) % strides[1]);
      });
      return positions.empty() ? 0 : positions[0];
    });
  }

 private:
  void activate(const Activation& activation) {
    for (double& x : values) {
      if (activation == UnaryFunction::relu) x = std::max(x, 0.0);
      if (activation == UnaryFunction::gelu_tanh)
        x *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    }
  }

  static std::int64_t offset(const Shape& at, const Strides& strides) {
    return std::inner_product(at.begin(), at.end(), strides.begin(), std::int64_t{0});
  }

  static void for_each(const Shape& shape, const std::function<void(const Shape&)>& visit) {
    Shape at(shape.size());
    for (std::int64_t left = element_count(shape); left > 0; --left) {
      visit(at);
      for (auto axis = std::ssize(shape) - 1; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
    }
  }

  static void for_each_tap(const Window& window, const Shape& image, const Shape& spot,
                           const std::function<void(const Shape&, const Shape&)>& visit) {
    Shape taps{1, 1};
    taps.insert(taps.end(), window.size.begin(), window.size.end());
    for_each(taps, [&](const Shape& tap) {
      Shape pixel = spot;
      for (std::size_t i = 0; i < window.size.size(); ++i) {
        pixel[i + 2] =
            spot[i + 2] * window.strides[i] + tap[i + 2] * window.dilations[i] - window.padding_before[i];
        if (pixel[i + 2] < 0 || pixel[i + 2] >= image[i + 2]) return;
      }
      visit(tap, pixel);
    });
  }

  static void fold(Reduction reduction, double& total, double value) {
    const bool has_nan = std::isnan(total) || std::isnan(value);
    const double results[] = {total + value, total * value, has_nan ? NAN : std::min(total, value),
                              has_nan ? NAN : std::max(total, value), value};
    total = results[static_cast<int>(reduction)];
  }

  void fill(const std::function<double(const Shape&)>& value) {
    for_each(shape_, [&](const Shape& at) { values.push_back(value(at)); });
  }

  const Shape& shape_of(int input) const { return inputs_[input].operand.shape; }

  double read(int input, const Shape& at) const {
    Sample& sample = inputs_[input];
    return check::value_at(sample.data(), sample.operand.element, offset(at, sample.operand.strides));
  }

  double& output(const Shape& at) { return values[offset(at, strides_)]; }

  Values line(Shape at, std::int64_t axis) const {
    Values x;
    for (at[axis] = 0; at[axis] < shape_of(0)[axis]; ++at[axis]) x.push_back(read(0, at));
    return x;
  }

  bool redirect(Shape& at, std::int64_t axis, bool wraps) const {
    at[axis] = static_cast<std::int64_t>(read(1, at));
    if (wraps && at[axis] < 0) at[axis] += shape_of(0)[axis];
    return at[axis] >= 0 && at[axis] < shape_of(0)[axis];
  }

  std::vector<Sample>& inputs_;
  Shape shape_;
  Strides strides_ = dense_strides(shape_);
};

}  // namespace troupe::kernels
