#include <cmath>
#include <limits>

#include "base/errors.h"
#include "base/shapes.h"
#include "base/text.h"
#include "troupe/expression.h"

namespace troupe::nn {
namespace {

constexpr double norm_epsilon = 1e-5;

/// PyTorch's start for the weights and bias of a layer that sums over `fan_in` inputs.
Uniform within_root_of(const std::string& layer, std::int64_t fan_in) {
  if (fan_in < 1) refuse("the layer {} has no inputs", quote(layer));
  const float bound = 1 / std::sqrt(static_cast<float>(fan_in));
  return {-bound, bound};
}

Expression hide_later_keys(const Expression& scores) {
  const Expression order = positions(scores, -1);
  const Expression queries = op("Unsqueeze", {order, constant(Tensor::of<std::int64_t>({1}, {1}))});
  const auto number = [](float value) { return constant(Tensor::of<float>({}, {value})); };
  return scores + op("Where", {op("Less", {queries, order}), number(-std::numeric_limits<float>::infinity()),
                               number(0)});
}

}  // namespace

Expression linear(const std::string& name, const Expression& x, std::int64_t inputs, std::int64_t outputs) {
  const Uniform start = within_root_of(name, inputs);
  return matmul(x, transpose(parameter(name + ".weight", {outputs, inputs}, start), {1, 0})) +
         parameter(name + ".bias", {outputs}, start);
}

Expression embedding(const std::string& name, const Expression& ids, std::int64_t count, std::int64_t width) {
  // Smaller than PyTorch's start, so that an output layer can share it.
  return op("Gather", {parameter(name + ".weight", {count, width}, within_root_of(name, width)), ids});
}

Expression layer_norm(const std::string& name, const Expression& x, std::int64_t width) {
  return op("LayerNormalization",
            {x, parameter(name + ".weight", {width}, {1, 1}), parameter(name + ".bias", {width}, {})},
            {{"epsilon", norm_epsilon}});
}

Expression rms_norm(const std::string& name, const Expression& x, std::int64_t width) {
  const Expression squares = op("ReduceMean", {x * x, constant(Tensor::of<std::int64_t>({1}, {-1}))});
  return x / sqrt(squares + norm_epsilon) * parameter(name + ".weight", {width}, {1, 1});
}

Expression dropout(const Expression& x, double ratio) {
  return op("Dropout", {x, constant(Tensor::of<float>({}, {static_cast<float>(ratio)}))});
}

Expression attention(const std::string& name, const Expression& x, const Attention& sizes) {
  const std::int64_t width = sizes.width;
  if (sizes.heads < 1 || width % sizes.heads != 0) {
    refuse("the layer {} cannot divide a width of {} among {} heads", quote(name), width, sizes.heads);
  }
  const std::int64_t head_width = width / sizes.heads;
  const Expression qkv = linear(name + ".qkv", x, width, 3 * width);
  const auto heads = [&](std::int64_t part, const Axes& order) {
    return transpose(
        reshape(slice(qkv, 2, part * width, (part + 1) * width), {0, 0, sizes.heads, head_width}), order);
  };
  const Expression scores =
      matmul(heads(0, {0, 2, 1, 3}) * (1 / std::sqrt(head_width)), heads(1, {0, 2, 3, 1}));
  const Expression mixed =
      matmul(softmax(sizes.causal ? hide_later_keys(scores) : scores), heads(2, {0, 2, 1, 3}));
  return linear(name + ".out", reshape(transpose(mixed, {0, 2, 1, 3}), {0, 0, width}), width, width);
}

Expression convolution(const std::string& name, const Expression& x, const Convolution& sizes) {
  const Uniform start = within_root_of(name, sizes.inputs * element_count(sizes.window));
  Shape shape{sizes.outputs, sizes.inputs};
  shape.insert(shape.end(), sizes.window.begin(), sizes.window.end());
  return op("Conv",
            {x, parameter(name + ".weight", shape, start), parameter(name + ".bias", {sizes.outputs}, start)},
            {{"strides", Shape(sizes.window.size(), sizes.stride)},
             {"pads", Shape(2 * sizes.window.size(), sizes.padding)}});
}

}  // namespace troupe::nn
