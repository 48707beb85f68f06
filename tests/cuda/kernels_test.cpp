// The GPU's kernels on the double, against the host's plain loops.
#include <cfloat>
#include <cstring>
#include <numeric>

#include "base/elements.h"
#include "cuda/expectations.h"
#include "kernels/check.h"
#include "kernels/host/loops.h"
#include "kernels/portable/plan.h"
#include "memory/host_backend.h"

namespace troupe::gpu_tests {
namespace {

using kernels::Convolution;
using kernels::Operand;
using Counted = cuda_double::Call;

/// An input among other elements, all small integers, so that sums are exact in any order.
struct View {
  Operand operand;
  std::size_t offset = 0;
  Content content;
};

Content run_on_host(const kernels::Call& call, const std::vector<std::byte*>& inputs) {
  Content output(call.output.bytes().count());
  const memory::Allocation workspace =
      memory::HostBackend::allocate_host(kernels::portable::workspace_bytes(call));
  kernels::host::prepare_loops(call, kernels::host::Threads{1})
      ->launch({inputs, output.data(), workspace.get()});
  return output;
}

class Drawer {
 public:
  explicit Drawer(std::uint64_t seed) : random_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution{low, high}(random_);
  }

  ElementType floating_type() { return static_cast<ElementType>(between(0, 3)); }

  /// Dense, or else with axes that are swapped, padded, repeated or reversed.
  View view(ElementType element, const Shape& shape) {
    if (between(0, 2) == 0) return view(element, shape, dense_strides(shape));
    Axes order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (between(0, 1) == 0) std::ranges::shuffle(order, random_);
    Strides strides(shape.size());
    std::int64_t stride = 1;
    for (const std::int64_t axis : order) {
      const std::int64_t twist = between(0, 9);
      strides[axis] = twist <= 1 ? 0 : twist == 2 ? -stride : stride;
      if (twist > 1) stride *= shape[axis] + (twist == 3 ? 1 : 0);
    }
    return view(element, shape, strides, between(0, 1));
  }

  View view(ElementType element, const Shape& shape, const Strides& strides, std::int64_t first = 0) {
    std::int64_t count = first + 1;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      first += std::max<std::int64_t>(-strides[axis], 0) * (shape[axis] - 1);
      count += std::abs(strides[axis]) * (shape[axis] - 1);
    }
    std::vector<std::int64_t> values(count);
    std::ranges::generate(values, [&] { return between(-2, 2); });
    const kernels::Call cast{
        kernels::Cast{}, {Operand::dense({ElementType::int64, {count}})}, {element, {count}}};
    const std::size_t offset = first * byte_width(element);
    return {{element, shape, strides, offset % kernels::vector_alignment == 0},
            offset,
            run_on_host(cast, {reinterpret_cast<std::byte*>(values.data())})};
  }

 private:
  std::mt19937_64 random_;
};

struct Case {
  kernels::Primitive primitive;
  std::vector<View> inputs;
  TensorType output;

  kernels::Call call() const {
    kernels::Call call{primitive, {}, output};
    for (const View& input : inputs) call.inputs.push_back(input.operand);
    return call;
  }
};

/// A GPU with its kernels.
struct Lab : Bench {
  Lab() : Bench(0) {}

  void expect_like_host(Case test) {
    const kernels::Call call = test.call();
    std::vector<std::byte*> on_host;
    std::vector<std::byte*> on_gpu;
    for (View& input : test.inputs) {
      on_host.push_back(&input.content[input.offset]);
      on_gpu.push_back(&put(input.content)[input.offset]);
    }
    const auto output = allocate(call.output.bytes().count());
    const auto workspace = allocate(kernels::workspace_bytes(backend->device(), call).count());
    library->prepare(call)->launch({on_gpu, output.data(), workspace.data()});
    stream->synchronize();
    // As float64, since the two may differ in the sign of a zero.
    const auto values_of = [&](Content content) {
      const Content wide = run_on_host(
          {kernels::Cast{}, {Operand::dense(call.output)}, {ElementType::float64, call.output.shape}},
          {content.data()});
      const auto* first = reinterpret_cast<const double*>(wide.data());
      return std::vector(first, first + element_count(call.output.shape));
    };
    EXPECT_EQ(values_of(get(output)), values_of(run_on_host(call, on_host)));
    allocations.clear();
  }

  std::unique_ptr<kernels::Library> library = kernels::open_library(*backend, *stream);
};

Case random_product(Drawer& draw) {
  const ElementType element = draw.floating_type();
  Shape batch(draw.between(0, 2));
  std::ranges::generate(batch, [&] { return draw.between(1, 3); });
  const auto matrices = [&](std::int64_t rows, std::int64_t columns) {
    Shape shape = batch;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  const auto [m, k, n] = std::array{draw.between(1, 4), draw.between(1, 5), draw.between(1, 4)};
  const Shape shape = matrices(m, n);
  Case test{kernels::MatMul{},
            {draw.view(element, matrices(m, k)), draw.view(element, matrices(k, n))},
            {element, shape}};
  Strides bias(shape.size());
  bias.back() = 1;
  const std::int64_t addend = draw.between(0, 2);
  if (addend == 1) test.inputs.push_back(draw.view(element, shape));
  if (addend == 2) test.inputs.push_back(draw.view(element, shape, bias, draw.between(0, 1)));
  return test;
}

/// The result's size is drawn too, so the padding at the end is anything, negative included.
Case random_convolution(Drawer& draw) {
  const ElementType element = draw.floating_type();
  Convolution convolution{static_cast<Convolution::Pass>(draw.between(0, 2)), {}, draw.between(1, 2)};
  auto& [size, strides, dilations, padding] = convolution.window;
  Shape weights{convolution.groups * draw.between(1, 2), draw.between(1, 2)};
  Shape image{draw.between(1, 2), convolution.groups * weights[1]};
  Shape result{image[0], weights[0]};
  const std::int64_t unevenness = draw.between(0, 1);
  for (std::int64_t axes = draw.between(1, 3); axes > 0; --axes) {
    size.push_back(draw.between(1, 3));
    strides.push_back(draw.between(1, 2));
    dilations.push_back(draw.between(1, 2));
    padding.push_back(draw.between(0, size.back() - 1 + unevenness));
    weights.push_back(size.back());
    image.push_back(draw.between(2, 5));
    const std::int64_t travel = image.back() + 2 * padding.back() - (size.back() - 1) * dilations.back() - 1;
    result.push_back(
        std::max<std::int64_t>(travel / strides.back() + 1 + draw.between(-unevenness, unevenness), 1));
  }
  const auto pass = [&](const Shape& first, const Shape& second, const Shape& output) {
    return Case{convolution, {draw.view(element, first), draw.view(element, second)}, {element, output}};
  };
  if (convolution.pass == Convolution::Pass::image_gradient) return pass(result, weights, image);
  if (convolution.pass == Convolution::Pass::weight_gradient) return pass(image, result, weights);
  Case test = pass(image, weights, result);
  if (draw.between(0, 1) == 0) test.inputs.push_back(draw.view(element, {weights[0]}));
  return test;
}

void expect_all_by_library(Counted library_call, Case (*draw_case)(Drawer&)) {
  constexpr int cases = 300;
  const Gpus gpus;
  Lab lab;
  for (int seed = 0; seed < cases && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Drawer draw(seed);
    lab.expect_like_host(draw_case(draw));
  }
  EXPECT_EQ(gpus.count(library_call), cases);
}

TEST(GpuKernels, MultiplyMatricesOfAnyLayoutWithCublas) {
  expect_all_by_library(Counted::matmul, random_product);
}

TEST(GpuKernels, ConvolveAnyLayoutAndPaddingWithCudnn) {
  expect_all_by_library(Counted::convolution, random_convolution);
}

TEST(GpuKernels, CopyNothingForTheUsualLayers) {
  constexpr ElementType half = ElementType::float16;
  const Gpus gpus;
  Lab lab;
  Drawer draw{0};
  // A linear layer, whose weight is stored transposed; then attention scores, from heads that lie side by
  // side.
  lab.expect_like_host({kernels::MatMul{},
                        {draw.view(half, {2, 3, 8}, {24, 8, 1}), draw.view(half, {2, 8, 4}, {0, 1, 8}),
                         draw.view(half, {2, 3, 4}, {0, 0, 1})},
                        {half, {2, 3, 4}}});
  lab.expect_like_host(
      {kernels::MatMul{},
       {draw.view(half, {1, 2, 3, 4}, {24, 4, 8, 1}), draw.view(half, {1, 2, 4, 3}, {24, 4, 1, 8})},
       {half, {1, 2, 3, 3}}});
  lab.expect_like_host({Convolution{.window = {{3}, {2}, {1}, {1}}},
                        {draw.view(half, {1, 2, 8}, {16, 8, 1}), draw.view(half, {1, 2, 3}, {6, 3, 1})},
                        {half, {1, 1, 4}}});
  EXPECT_EQ(gpus.count(Counted::kernel), 0);
}

TEST(GpuKernels, LeaveActivationsAddendsAndWideSumsToCublasUnlessSwitchedOff) {
  constexpr ElementType half = ElementType::bfloat16;
  for (const bool fast_paths : {true, false}) {
    const Gpus gpus{{.fast_paths = fast_paths}};
    Lab lab;
    Drawer draw{0};
    const View left = draw.view(half, {3, 8}, {8, 1});
    const View right = draw.view(half, {8, 4}, {4, 1});
    lab.expect_like_host({kernels::MatMul{kernels::UnaryFunction::relu},
                          {left, right, draw.view(half, {3, 4}, {0, 1})},
                          {half, {3, 4}}});
    lab.expect_like_host({kernels::MatMul{},
                          {left, right, draw.view(ElementType::float32, {3, 4}, {4, 1})},
                          {ElementType::float32, {3, 4}}});
    EXPECT_EQ(gpus.count(Counted::matmul), 2);
    EXPECT_EQ(gpus.count(Counted::kernel), fast_paths ? 0 : 3);
  }
}

TEST(GpuKernels, PadTheRowsOfLargeProductsUnlessSwitchedOff) {
  constexpr ElementType half = ElementType::bfloat16;
  constexpr ElementType full = ElementType::float32;
  constexpr std::int64_t words = 131;
  for (const bool fast_paths : {true, false}) {
    const Gpus gpus{{.fast_paths = fast_paths}};
    Lab lab;
    Drawer draw{0};
    // A language model's head, its two gradients, and then operands that only start or step askew.
    lab.expect_like_host({kernels::MatMul{kernels::UnaryFunction::relu},
                          {draw.view(half, {128, 136}, {136, 1}), draw.view(half, {136, words}, {1, 136}),
                           draw.view(half, {128, words}, {0, 1})},
                          {half, {128, words}}});
    lab.expect_like_host(
        {kernels::MatMul{},
         {draw.view(half, {128, words}, {words, 1}), draw.view(half, {words, 136}, {136, 1})},
         {half, {128, 136}}});
    lab.expect_like_host({kernels::MatMul{},
                          {draw.view(half, {words, 129}, {1, words}), draw.view(half, {129, 136}, {136, 1}),
                           draw.view(full, {words, 136}, {136, 1})},
                          {full, {words, 136}}});
    lab.expect_like_host({kernels::MatMul{},
                          {draw.view(half, {128, 128}, {129, 1}), draw.view(half, {128, 128}, {128, 1}, 1)},
                          {half, {128, 128}}});
    EXPECT_EQ(gpus.count(Counted::matmul), 4);
    EXPECT_EQ(gpus.count(Counted::slow_matmul), fast_paths ? 0 : 4);
  }
}

TEST(GpuKernels, GiveCudnnAMaskAsItsBiasUnlessSwitchedOff) {
  constexpr ElementType half = ElementType::float16;
  for (const bool fast_paths : {true, false}) {
    const Gpus gpus{{.fast_paths = fast_paths}};
    Lab lab;
    Drawer draw{0};
    const Shape shape{2, 8, 1, 8};
    const View heads = draw.view(half, shape, dense_strides(shape));
    // Each query sees only its own key, and so gives that key's value.
    View mask{{ElementType::float32, shape, {0, 8, 0, 1}, true}};
    std::vector numbers(64, -FLT_MAX);
    for (std::size_t query = 0; query < 8; ++query) numbers[query * 9] = 0;
    std::ranges::copy(std::as_bytes(std::span{numbers}), std::back_inserter(mask.content));
    lab.expect_like_host({kernels::Attention{}, {heads, heads, heads, mask}, {half, shape}});
    EXPECT_EQ(gpus.count(Counted::attention), fast_paths ? 1 : 0);
  }
}

TEST(GpuKernels, PlanNoRoomForWholeScoreMatrices) {
  const TensorType heads{ElementType::float32, {4, 16384, 2, 8}};
  const Operand operand = Operand::dense(heads);
  const kernels::Call call{kernels::Attention{}, {operand, operand, operand}, heads};
  EXPECT_LT(kernels::workspace_bytes({.kind = DeviceKind::cuda}, call), 72_MiB);  // They take 8 GiB.
}

TEST(GpuKernels, RoundToTf32OnlyIfAllowed) {
  const Gpus gpus;
  Lab lab;
  const float factor = 1 + 0x1p-12F;
  const TensorType type{ElementType::float32, {1, 1, 1}};
  std::byte* input = lab.put(std::as_bytes(std::span{&factor, 1})).data();
  for (const kernels::Primitive& primitive :
       {kernels::Primitive{kernels::MatMul{}},
        kernels::Primitive{Convolution{.window = {{1}, {1}, {1}, {0}}}}}) {
    for (const bool allows_tf32 : {true, false}) {
      const kernels::Call call{
          primitive, {Operand::dense(type), Operand::dense(type)}, type, nullptr, allows_tf32};
      const auto output = lab.allocate(sizeof(float));
      const auto workspace = lab.allocate(kernels::workspace_bytes(lab.backend->device(), call).count());
      const auto kernel = lab.library->prepare(call);
      kernel->launch({std::array{input, input}, output.data(), workspace.data()});
      lab.stream->synchronize();
      float square = 0;
      std::memcpy(&square, lab.get(output).data(), sizeof square);
      EXPECT_EQ(square, allows_tf32 ? 1 : factor * factor);
    }
  }
}

TEST(GpuKernels, ShareOneAlgorithmAmongEqualLayers) {
  const Gpus gpus;
  Lab lab;
  Drawer draw{0};
  const kernels::Call call = random_product(draw).call();
  const auto first = lab.library->prepare(call);
  const auto alive = gpus.leaks();
  const auto second = lab.library->prepare(call);
  EXPECT_EQ(gpus.leaks(), alive);
}

TEST(GpuKernels, ReportWhatFails) {
  Gpus gpus;
  Lab lab;
  Drawer draw{0};
  gpus.fail(Counted::matmul);
  EXPECT_THAT(error_of([&] { lab.expect_like_host(random_product(draw)); }),
              HasSubstr("cuBLASLt could not multiply"));
  gpus.fail(Counted::convolution);
  EXPECT_THAT(error_of([&] { lab.expect_like_host(random_convolution(draw)); }),
              HasSubstr("could not convolve"));

  gpus.fail(Counted::kernel);
  lab.library->prepare({kernels::Iota{}, {}, {ElementType::int8, {4}}})
      ->launch({.output = lab.allocate(4).data()});
  lab.stream->notify([] { ADD_FAILURE() << "work that failed is not done"; });
  EXPECT_THAT(error_of([&] { until([&] { return !lab.stream->poll(); }); }), HasSubstr("launch failure"));
}

TEST(GpuKernels, PassTheCheckOfEveryPrimitiveWithAndWithoutTheLibraries) {
  for (const bool libraries_decline : {false, true}) {
    const Gpus gpus{{.libraries_decline = libraries_decline}};
    const Bench bench{1};
    for (const auto& [name, failure] : kernels::check_kernels(*bench.backend)) EXPECT_EQ(failure, "") << name;
    EXPECT_EQ(gpus.count(Counted::matmul) == 0, libraries_decline);
    EXPECT_EQ(gpus.count(Counted::convolution) == 0, libraries_decline);
    EXPECT_EQ(gpus.count(Counted::attention) == 0, libraries_decline);
    EXPECT_GT(gpus.count(Counted::replay), 0);
  }
}

}  // namespace
}  // namespace troupe::gpu_tests
