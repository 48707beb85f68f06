#include <gmock/gmock.h>

#include <functional>
#include <set>

#include "kernels/check.h"
#include "kernels/check/kernel_checker.h"
#include "kernels/check/sampler.h"
#include "kernels/host/library.h"
#include "kernels/instruction_sets.h"
#include "memory/host_backend.h"

namespace troupe::kernels {
namespace {

using testing::HasSubstr;

void expect_check_passes(int threads, std::uint64_t seed) {
  memory::HostBackend backend{Device{.threads = threads}};
  for (const CheckOutcome& outcome : check_kernels(backend, seed)) {
    EXPECT_EQ(outcome.failure, "") << outcome.name << ", seed " << seed << ", threads " << threads;
  }
}

TEST(TunedKernels, MatchThePortableOnesOnEveryInstructionSet) {
  std::uint64_t seed = GTEST_FLAG_GET(random_seed);
  on_every_instruction_set([&] {
    for (const int threads : {1, 3}) expect_check_passes(threads, ++seed);
  });
}

TEST(TunedKernels, GiveAProductTheSameBitsInAnyRowsAndThreads) {
  check::Sampler sampler{5};
  check::Sample left = sampler.draw(ElementType::float32, {100, 300}, check::Spread::dense);
  check::Sample right = sampler.draw(ElementType::float32, {300, 210}, check::Spread::transposed);
  const auto multiply = [&](std::int64_t rows, int count) {
    const Call call{MatMul{},
                    {Operand::dense({ElementType::float32, {rows, 300}}), right.operand},
                    {ElementType::float32, {rows, 210}}};
    const host::Threads threads{count};
    const Tensor output{call.output};
    const memory::Allocation workspace =
        memory::HostBackend::allocate_host(host::workspace_bytes(call, threads));
    std::byte* const inputs[] = {left.data(), right.data()};
    host::HostLibrary{threads}.prepare(call)->launch({inputs, output.bytes().data(), workspace.get()});
    const std::span<float> kept = output.rows(0, 7).values<float>();
    return std::vector<float>(kept.begin(), kept.end());
  };
  EXPECT_EQ(multiply(7, 1), multiply(100, 3));
}

TEST(TunedKernels, KeepTheSmallTermsOfALongSoftmax) {
  constexpr std::int64_t length = 50'000;
  std::vector<float> logits(length, -17);  // Each is under half the last place of the first's weight.
  logits.front() = 0;
  const double expected = -std::log1p((length - 1) * std::exp(-17.0));
  on_every_instruction_set([&] {
    const TensorType type{ElementType::float32, {1, length}};
    const Call call{Softmax{.logarithm = true}, {Operand::dense(type)}, type};
    const host::Threads threads{1};
    const Tensor output{type};
    const memory::Allocation workspace =
        memory::HostBackend::allocate_host(host::workspace_bytes(call, threads));
    std::byte* const inputs[] = {reinterpret_cast<std::byte*>(logits.data())};
    host::HostLibrary{threads}.prepare(call)->launch({inputs, output.bytes().data(), workspace.get()});
    EXPECT_NEAR(output.values<float>().front(), expected, 2e-6);
  });
}

TEST(Check, HasCasesOfEveryPrimitiveAndElementType) {
  std::set<std::size_t> primitives;
  std::set<ElementType> elements;
  for (const check::Case& given : check::make_cases(1)) {
    primitives.insert(given.call.primitive.index());
    elements.insert(given.call.output.element);
  }
  EXPECT_EQ(primitives.size(), std::variant_size_v<Primitive>);
  EXPECT_EQ(elements.size(), static_cast<std::size_t>(ElementType::boolean) + 1);
}

using Mistake = std::function<void(const Arguments&)>;

/// The host's kernels, with a mistake after each.
class FaultyLibrary final : public Library {
 public:
  explicit FaultyLibrary(Mistake mistake) : mistake_(std::move(mistake)) {}

  std::unique_ptr<Kernel> prepare(const Call& call) override {
    auto kernel = std::make_unique<FaultyKernel>();
    kernel->right = library_.prepare(call);
    kernel->mistake = mistake_;
    return kernel;
  }

 private:
  struct FaultyKernel final : Kernel {
    std::unique_ptr<Kernel> right;
    Mistake mistake;

    void launch(const Arguments& arguments) const override {
      right->launch(arguments);
      mistake(arguments);
    }
  };

  host::HostLibrary library_{host::Threads{1}};
  Mistake mistake_;
};

TEST(Check, NamesEachKindOfMistake) {
  const check::Sample x = check::Sampler::of(ElementType::float32, {1, 2, 3});
  const check::Case given{
      "exp", {Unary{UnaryFunction::exp}, {x.operand}, {ElementType::float32, {3}}}, {x}, 0.1};
  memory::HostBackend backend{Device{.threads = 1}};
  const auto stream = backend.make_stream("test");
  const auto failure = [&](const Mistake& mistake) {
    FaultyLibrary library{mistake};
    return check::examine(given, backend, *stream, library);
  };
  EXPECT_EQ(failure([](const Arguments&) {}), "");
  EXPECT_THAT(failure([](const Arguments& a) { portable::at<float>(a.output, 2) *= 1.0001F; }),
              HasSubstr("element 2 of the output"));
  EXPECT_THAT(failure([](const Arguments& a) { a.output[12] = {}; }), HasSubstr("outside"));
  EXPECT_THAT(failure([](const Arguments& a) { a.workspace[0] = {}; }), HasSubstr("outside"));
  EXPECT_THAT(failure([](const Arguments& a) { a.inputs[0][3] = {}; }), HasSubstr("input 0"));
  EXPECT_THAT(failure([](const Arguments& a) { a.fault->raised = 1; }), HasSubstr("should report no fault"));
  EXPECT_THAT(failure([](const Arguments& a) {
                if (reinterpret_cast<std::uintptr_t>(a.inputs[0]) % 16 != 0) a.output[0] ^= std::byte{1};
              }),
              HasSubstr("addresses"));
}

}  // namespace
}  // namespace troupe::kernels
