// The host's products and convolutions, at sizes that reach each of their paths.

#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "kernels/check/kernel_checker.h"
#include "kernels/check/sampler.h"
#include "kernels/epilogue.h"
#include "kernels/host/library.h"
#include "kernels/host/packing.h"
#include "kernels/instruction_sets.h"
#include "memory/host_backend.h"
#include "memory/spare_thread.h"

namespace troupe::kernels {
namespace {

using check::Spread;

check::Case case_of(const Primitive& primitive, std::vector<check::Sample> inputs, const Shape& output,
                    std::int64_t depth) {
  Call call{primitive, {}, {ElementType::float32, output}};
  for (const check::Sample& input : inputs) call.inputs.push_back(input.operand);
  return {to_string(inputs[0].operand.shape) + " by " + to_string(inputs[1].operand.shape), std::move(call),
          std::move(inputs), 1 + std::sqrt(depth) / 3};
}

check::Case product_case(check::Sampler& sampler, std::int64_t rows, std::int64_t depth, std::int64_t columns,
                         Spread right) {
  return case_of(MatMul{},
                 {sampler.draw(ElementType::float32, {rows, depth}, Spread::dense),
                  sampler.draw(ElementType::float32, {depth, columns}, right),
                  sampler.draw(ElementType::float32, {rows, columns}, Spread::dense)},
                 {rows, columns}, depth);
}

/// With a bias, an addend and an activation, unless it is `bare`.
check::Case convolution_case(check::Sampler& sampler, const Window& window, const Shape& image,
                             const Shape& result, Spread spread = Spread::dense, bool bare = false) {
  Shape weights{result[1], image[1]};
  weights.insert(weights.end(), window.size.begin(), window.size.end());
  const auto dense = [&](const Shape& shape) {
    return sampler.draw(ElementType::float32, shape, Spread::dense);
  };
  std::vector inputs{sampler.draw(ElementType::float32, image, spread), dense(weights)};
  if (!bare) inputs.insert(inputs.end(), {dense({result[1]}), dense(result)});
  const Convolution convolution{.window = window, .activation = bare ? Activation{} : UnaryFunction::relu};
  return case_of(convolution, std::move(inputs), result, element_count(weights) / result[1]);
}

Window square(std::int64_t size, std::int64_t stride, std::int64_t padding, std::int64_t dilation = 1) {
  return {{size, size}, {stride, stride}, {dilation, dilation}, {padding, padding}};
}

std::vector<check::Case> convolution_cases() {
  check::Sampler sampler{3};
  return {
      // Winograd's: odd sizes, each padding, bands that span images, and bands that split one.
      convolution_case(sampler, square(3, 1, 1), {3, 32, 7, 5}, {3, 53, 7, 5}),
      convolution_case(sampler, square(3, 1, 0), {1, 48, 8, 11}, {1, 32, 6, 9}, Spread::odd, true),
      convolution_case(sampler, square(3, 1, 2), {1, 32, 5, 6}, {1, 32, 7, 6}, Spread::transposed),
      convolution_case(sampler, square(3, 1, 1), {1, 32, 5, 151}, {1, 32, 5, 151}),
      // Several blocks of spots, several of depth, and windows larger than a block.
      convolution_case(sampler, square(7, 2, 3), {1, 3, 61, 62}, {1, 7, 31, 31}),
      convolution_case(sampler, square(3, 2, 1), {2, 31, 9, 35}, {2, 13, 5, 18}, Spread::odd),
      convolution_case(sampler, square(3, 1, 4, 2), {1, 5, 6, 6}, {1, 8, 10, 10}, Spread::dense, true),
      convolution_case(sampler, square(17, 17, 0), {1, 2, 34, 51}, {1, 5, 2, 3}),
      convolution_case(sampler, square(1, 1, 0), {2, 260, 7, 7}, {2, 50, 7, 7}),
      convolution_case(sampler, square(1, 1, 0), {1, 4, 33, 33}, {1, 9, 33, 33}),
      convolution_case(sampler, square(1, 1, 0), {1, 1024, 3, 3}, {1, 11, 3, 3}, Spread::transposed),
      convolution_case(sampler, {{3}, {2}, {1}, {-2}}, {2, 8, 70}, {2, 10, 34}),
  };
}

std::vector<float> output_of(check::Case given, int thread_count, bool is_packed = false,
                             memory::SpareThread* spare_thread = nullptr) {
  const host::Threads threads{thread_count};
  const Tensor output{given.call.output};
  const memory::Allocation workspace =
      memory::HostBackend::allocate_host(host::workspace_bytes(given.call, threads));
  std::vector<std::byte*> inputs(given.call.inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = given.inputs[i].data();
  const std::unique_ptr<Kernel> kernel = is_packed
                                             ? host::prepare_packed(given.call, {.threads = thread_count})
                                             : host::HostLibrary{threads}.prepare(given.call);
  kernel->launch({inputs, output.bytes().data(), workspace.get(), nullptr, 0, spare_thread});
  return {output.values<float>().begin(), output.values<float>().end()};
}

TEST(Products, MatchThePortableKernelsOnEveryInstructionSet) {
  check::Sampler sampler{4};
  std::vector<check::Case> cases = convolution_cases();
  for (const Spread right : {Spread::dense, Spread::transposed}) {
    for (const std::int64_t rows : {1, 3, 4, 5, 13})
      cases.push_back(product_case(sampler, rows, 268, 53, right));
    cases.push_back(product_case(sampler, 2, 13, 1100, right));
    cases.push_back(product_case(sampler, 9, 1024, 24, right));
  }
  int threads = 0;
  on_every_instruction_set([&] {
    memory::HostBackend backend{Device{.threads = ++threads}};
    const auto stream = backend.make_stream("test");
    const auto library = open_library(backend, *stream);
    for (const check::Case& given : cases)
      EXPECT_EQ(check::examine(given, backend, *stream, *library), "") << given.name;
  });
}

TEST(Products, GiveARowTheSameBitsAloneAsAmongMany) {
  check::Sampler sampler{6};
  for (const Spread right : {Spread::dense, Spread::transposed}) {
    check::Case given = product_case(sampler, 20, 520, 75, right);
    std::vector<float> among_many = output_of(given, 2);
    among_many.resize(75);
    given.call.inputs[0].shape[0] = given.call.inputs[2].shape[0] = given.call.output.shape[0] = 1;
    EXPECT_EQ(output_of(given, 1), among_many);
  }
}

TEST(Products, GiveTheSameBitsFromALeftOperandThatBlocksShareACopyOf) {
  check::Sampler sampler{8};
  // Rows, depth and columns: several bands, a last part of the depth that is shorter, and several tasks.
  for (const Shape& sizes : {Shape{101, 270, 900}, {7, 20, 2200}}) {
    const std::int64_t rows = sizes[0], depth = sizes[1];
    check::Case given = product_case(sampler, rows, depth, sizes[2], Spread::dense);
    const std::vector<float> in_place = output_of(given, 1);
    auto* left = reinterpret_cast<float*>(given.inputs[0].data());
    const std::vector<float> by_rows(left, left + rows * depth);
    for (std::int64_t i = 0; i < rows * depth; ++i) left[i % depth * rows + i / depth] = by_rows[i];
    given.call.inputs[0].strides = {1, rows};
    for (const int threads : {1, 3}) EXPECT_EQ(output_of(given, threads), in_place) << given.name;
  }
}

/// A product's right operand as one dense matrix, whatever the sampler made of it.
check::Case packable_case(check::Sampler& sampler, const Shape& sizes, bool by_rows, Spread left) {
  const std::int64_t rows = sizes[0], depth = sizes[1], columns = sizes[2];
  check::Case given = product_case(sampler, rows, depth, columns, Spread::dense);
  given.inputs[0] = sampler.draw(ElementType::float32, {rows, depth}, left);
  given.call.inputs[0] = given.inputs[0].operand;
  if (!by_rows) given.call.inputs[1].strides = {1, depth};
  if (left == Spread::dense) given.call.primitive = MatMul{UnaryFunction::relu};
  return given;
}

void expect_packing_changes_nothing(check::Case given, int threads) {
  SCOPED_TRACE(given.name);
  const std::vector<float> expected = output_of(given, 1);
  const host::Packing packing = host::Packing::of(given.call).value();
  std::byte* matrix = given.inputs[1].data();
  const std::vector<std::byte> plain(matrix, matrix + packing.size().count());
  packing.pack(matrix);
  EXPECT_EQ(output_of(given, threads, true), expected);
  packing.unpack(matrix);
  EXPECT_TRUE(std::equal(plain.begin(), plain.end(), matrix));
}

TEST(Products, GiveTheSameBitsFromWeightsPackedAhead) {
  check::Sampler sampler{7};
  std::vector<check::Case> cases;
  // Rows, depth and columns: partial panels, groups and parts of the depth, and a last block with no whole
  // panel.
  for (const Shape& sizes : {Shape{1, 530, 331}, {4, 3, 64}, {7, 257, 259}, {55, 20, 600}}) {
    for (const bool by_rows : {true, false}) {
      for (const Spread left : {Spread::dense, Spread::transposed})
        cases.push_back(packable_case(sampler, sizes, by_rows, left));
    }
  }
  on_every_instruction_set([&] {
    for (int index = 0; const check::Case& given : cases)
      expect_packing_changes_nothing(given, index++ % 3 + 1);
  });
}

TEST(Products, GiveTheSameBitsWithASpareThread) {
  check::Sampler sampler{9};
  memory::SpareThread spare;
  const std::jthread serving{[&] { spare.serve(); }};
  while (!spare.is_free()) std::this_thread::yield();
  for (const Shape& sizes : {Shape{205, 270, 700}, {130, 40, 100}}) {
    for (const Spread left : {Spread::dense, Spread::transposed}) {
      const check::Case given = packable_case(sampler, sizes, true, left);
      const std::vector<float> alone = output_of(given, 1);
      for (const int threads : {1, 2})
        EXPECT_EQ(output_of(given, threads, false, &spare), alone) << given.name;
    }
  }
  spare.dismiss();
}

TEST(Products, PackOnlyOneDenseMatrixOfFloats) {
  const auto packs = [](ElementType element, const Shape& shape, const Strides& strides) {
    const Operand left = Operand::dense({element, {shape[0], 5, shape[1]}});
    return host::Packing::of(
               {MatMul{}, {left, {element, shape, strides}}, {element, {shape[0], 5, shape[2]}}})
        .has_value();
  };
  EXPECT_TRUE(packs(ElementType::float32, {3, 8, 64}, {0, 64, 1}));
  EXPECT_TRUE(packs(ElementType::float32, {1, 8, 64}, {512, 1, 8}));
  EXPECT_FALSE(packs(ElementType::float32, {3, 8, 64}, {512, 64, 1}));
  EXPECT_FALSE(packs(ElementType::float32, {3, 8, 64}, {0, 128, 1}));
  EXPECT_FALSE(packs(ElementType::float16, {3, 8, 64}, {0, 64, 1}));
  EXPECT_FALSE(packs(ElementType::float32, {3, 0, 64}, {0, 64, 1}));
  EXPECT_FALSE(packs(ElementType::float32, {1, 256, 20000}, {0, 20000, 1}));
}

TEST(Products, GiveAnEpilogueTheSameBitsFusedAsApart) {
  for (check::Case given : convolution_cases()) {
    if (given.inputs.size() <= convolution_addend) continue;
    const std::vector<float> fused = output_of(given, 3);
    given.call = without_epilogue(given.call);
    std::vector<float> apart = output_of(given, 1);
    for (std::int64_t i = 0; float& x : apart) {
      x += static_cast<float>(
          check::value_at(given.inputs[convolution_addend].data(), ElementType::float32, i++));
      x = std::max(x, 0.0F);
    }
    EXPECT_EQ(fused, apart) << given.name;
  }
}

}  // namespace
}  // namespace troupe::kernels
