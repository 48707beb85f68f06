#include "cuda/calls/common.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "kernels/attention.h"
#include "kernels/sequence.h"

namespace troupe::gpu_tests {
namespace {

using kernels::aligned_operand;
using kernels::Call;
using kernels::Operand;
using Pass = kernels::Convolution::Pass;

Operand transposed(Operand matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

std::vector<ConvolutionShape> resnet50_layers() {
  std::vector<ConvolutionShape> layers{{3, 64, 224, 7, 2}};
  std::int64_t channels = 64;
  std::int64_t side = 56;
  for (const std::int64_t width : {64, 128, 256, 512}) {
    // A stage's first block and its shortcut, and then what its other blocks have besides.
    const std::int64_t stride = width == 64 ? 1 : 2;
    layers.insert(
        layers.end(),
        {{channels, width, side}, {width, width, side, 3, stride}, {channels, 4 * width, side, 1, stride}});
    side /= stride;
    channels = 4 * width;
    layers.push_back({channels, width, side});
    if (stride > 1) layers.insert(layers.end(), {{width, width, side, 3}, {width, channels, side}});
  }
  return layers;
}

}  // namespace

Call AttentionShape::serving() const {
  const kernels::AttentionSizes sizes{
      element, {batch, queries, heads.count, heads.size}, {batch, keys, heads.key_count, heads.size}};
  kernels::Attention attention{1 / std::sqrt(heads.size)};
  if (masking == Masking::causal) attention.diagonal = keys - queries;
  Call call{attention, {}, sizes.result()};
  for (const std::size_t input : {0, 1, 2}) call.inputs.push_back(aligned_operand(sizes.operand(input)));
  if (masking >= Masking::values) {
    const Strides strides =
        masking == Masking::values ? Strides{queries * keys, keys, 0, 1} : Strides{keys, 0, 0, 1};
    call.inputs.push_back({ElementType::float32, {batch, queries, heads.count, keys}, strides, true});
  }
  return call;
}

Call AttentionShape::training() const {
  Call call = serving();
  std::get<kernels::Attention>(call.primitive).keeps_statistics = true;
  call.output = kernels::AttentionSizes{call}.record();
  return call;
}

Call AttentionShape::gradient() const {
  Call call = training();
  const kernels::AttentionSizes sizes{call};
  call.inputs.insert(call.inputs.begin() + 3,
                     {aligned_operand(sizes.record()), aligned_operand(sizes.result())});
  return {kernels::AttentionGradient{std::get<kernels::Attention>(call.primitive)}, call.inputs,
          sizes.gradients()};
}

Call ConvolutionShape::call(Pass pass, std::int64_t batch, ElementType element) const {
  const kernels::Convolution convolution{
      pass, {{window, window}, {stride, stride}, {1, 1}, {window / 2, window / 2}}};
  const TensorType image{element, {batch, channels, side, side}};
  const TensorType weights{element, {features, channels, window, window}};
  const TensorType result{element, {batch, features, side / stride, side / stride}};
  const auto from = [&](const TensorType& first, const TensorType& second, const TensorType& output) {
    return Call{convolution, {aligned_operand(first), aligned_operand(second)}, output};
  };
  if (pass == Pass::forward) return from(image, weights, result);
  return pass == Pass::image_gradient ? from(result, weights, image) : from(image, result, weights);
}

std::vector<NamedCall> common_attention() {
  using enum AttentionShape::Masking;
  std::vector<NamedCall> calls;
  const auto train = [&](const std::string& name, const AttentionShape& shape) {
    calls.push_back({name + ", forward", shape.training()});
    calls.push_back({name + ", gradient", shape.gradient()});
  };
  const auto serve = [&](const std::string& name, const AttentionShape& shape) {
    calls.push_back({name, shape.serving()});
  };
  train("GPT-2 training", {gpt2_heads, 8, 1024, 1024});
  train("GPT-2 training with a mask", {gpt2_heads, 4, 301, 301, values});
  serve("GPT-2 prompt", {gpt2_heads, 1, 77, 77});
  serve("GPT-2 prompt in float16", {gpt2_heads, 2, 77, 77, values, ElementType::float16});
  serve("GPT-2 single query", {gpt2_heads, 1, 1, 1000});
  train("Llama training", {llama_heads, 1, 2048, 2048});
  serve("Llama prompt", {llama_heads, 1, 1500, 1500});
  serve("Llama prompt after a cache", {llama_heads, 1, 100, 1600});
  serve("Llama single query", {llama_heads, 1, 1, 4096});
  serve("Llama single queries with a mask", {llama_heads, 8, 1, 4001, values});
  train("Llama at 32,768 tokens", {llama_heads, 1, 32768, 32768});
  train("Llama at 16,384 tokens with padding", {llama_heads, 1, 16384, 16384, padding});
  return calls;
}

std::vector<NamedCall> common_convolutions() {
  std::vector<ConvolutionShape> layers = resnet50_layers();
  layers.push_back(vgg_layer);
  std::vector<NamedCall> calls;
  for (const ConvolutionShape& layer : layers) {
    const auto add = [&](Pass pass, std::int64_t batch, ElementType element, bool allows_tf32) {
      constexpr std::array passes{"forward", "image gradient", "weight gradient"};
      Call call = layer.call(pass, batch, element);
      call.allows_tf32 = allows_tf32;
      calls.push_back(
          {fmt::format(
               "{0}x{0} convolution by {1} of {2} to {3} features{4}, {5}", layer.window, layer.stride,
               to_string(TensorType{element, {batch, layer.channels, layer.side, layer.side}}),
               layer.features, allows_tf32 ? " in TF32" : "", passes.at(static_cast<std::size_t>(pass))),
           std::move(call)});
    };
    for (const Pass pass : {Pass::forward, Pass::image_gradient, Pass::weight_gradient}) {
      add(pass, 32, ElementType::bfloat16, false);
      for (const bool allows_tf32 : {true, false}) add(pass, 32, ElementType::float32, allows_tf32);
    }
    add(Pass::forward, 1, ElementType::float16, false);
  }
  return calls;
}

std::vector<NamedCall> common_products() {
  constexpr ElementType half = ElementType::bfloat16;
  constexpr std::int64_t tokens = 1024;
  constexpr std::pair<std::int64_t, std::int64_t> layers[] = {
      {768, 2304}, {3072, 768}, {768, 50257}, {4096, 1024}, {4096, 14336}};
  std::vector<NamedCall> calls;
  for (const auto& [width, features] : layers) {
    const auto add = [&, name = fmt::format("linear layer of {} to {}", width, features)](
                         std::string_view form, std::vector<Operand> inputs, ElementType element) {
      const TensorType output{element, {inputs[0].shape[0], inputs[1].shape[1]}};
      calls.push_back({fmt::format("{}, {}", name, form), {kernels::MatMul{}, std::move(inputs), output}});
    };
    const Operand x = aligned_operand({half, {tokens, width}});
    const Operand weights = aligned_operand({half, {features, width}});
    const Operand gradient = aligned_operand({half, {tokens, features}});
    add("forward", {x, transposed(weights), {half, {tokens, features}, {0, 1}, true}}, half);
    add("input gradient", {gradient, weights}, half);
    add("weight gradient", {transposed(gradient), x, aligned_operand({ElementType::float32, weights.shape})},
        ElementType::float32);
    add("single token", {aligned_operand({half, {1, width}}), transposed(weights)}, half);
  }
  return calls;
}

}  // namespace troupe::gpu_tests
