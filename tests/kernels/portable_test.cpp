#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "kernels/attention.h"
#include "kernels/check/sampler.h"
#include "kernels/host/loops.h"
#include "kernels/plain_attention.h"
#include "kernels/portable/plan.h"
#include "kernels/reference.h"
#include "memory/host_backend.h"
#include "troupe/error.h"

namespace troupe::kernels {
namespace {

using check::Sampler;
using enum ElementType;

Values values_of(const std::byte* data, const TensorType& type) {
  Values values(element_count(type.shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = check::value_at(data, type.element, i);
  return values;
}

void launch_portable(const Call& call, std::vector<Sample>& inputs, std::byte* output) {
  std::vector<std::byte*> addresses(inputs.size());
  std::ranges::transform(inputs, addresses.begin(), &Sample::data);
  const memory::Allocation workspace = memory::HostBackend::allocate_host(portable::workspace_bytes(call));
  Fault fault;
  host::prepare_loops(call, host::Threads{1})->launch({addresses, output, workspace.get(), &fault});
}

Values compute(const Primitive& primitive, std::vector<Sample> inputs, const TensorType& type) {
  Call call{primitive, {}, type};
  for (const Sample& input : inputs) call.inputs.push_back(input.operand);
  const Tensor output{type};
  launch_portable(call, inputs, output.bytes().data());
  return values_of(output.bytes().data(), type);
}

Sample shaped(Sample sample, const Shape& shape) {
  sample.operand = Operand::dense({sample.operand.element, shape});
  return sample;
}

auto is_near(const Values& expected, double tolerance = 1e-10) {
  return testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance), expected);
}

TEST(PortableKernels, GivePyTorchsUnaryFunctions) {
  using enum UnaryFunction;
  const std::pair<UnaryFunction, Values> table[] = {
      {sign, {-1, 1, 1}},
      {relu, {0, 0.25, 2.5}},
      {floor, {-1, 0, 2}},
      {ceil, {-0, 1, 3}},
      {round, {-1, 0, 2}},
      {reciprocal, {-1.33333333333, 4, 0.4}},
      {sqrt, {NAN, 0.5, 1.58113883008}},
      {exp, {0.472366552741, 1.28402541669, 12.1824939607}},
      {expm1, {-0.527633447259, 0.284025416688, 11.1824939607}},
      {log, {NAN, -1.38629436112, 0.916290731874}},
      {log1p, {-1.38629436112, 0.223143551314, 1.2527629685}},
      {erf, {-0.711155633654, 0.276326390168, 0.999593047983}},
      {sin, {-0.681638760023, 0.247403959255, 0.598472144104}},
      {cos, {0.731688868874, 0.968912421711, -0.801143615547}},
      {tan, {-0.931596459944, 0.255341921221, -0.747022297239}},
      {asin, {-0.848062078981, 0.252680255142, NAN}},
      {acos, {2.41885840578, 1.31811607165, NAN}},
      {atan, {-0.643501108793, 0.244978663127, 1.19028994968}},
      {sinh, {-0.822316731936, 0.252612316808, 6.05020448104}},
      {cosh, {1.29468328468, 1.03141309988, 6.13228947966}},
      {tanh, {-0.635148952387, 0.244918662404, 0.986614298151}},
      {asinh, {-0.69314718056, 0.247466461547, 1.64723114637}},
      {acosh, {NAN, NAN, 1.56679923697}},
      {atanh, {-0.972955074528, 0.255412811883, NAN}},
      {negate, {0.75, -0.25, -2.5}},
      {absolute, {0.75, 0.25, 2.5}},
      {logistic, {0.320821300825, 0.562176500886, 0.924141819979}},
      {gelu, {-0.169970514283, 0.149676581421, 2.48447583669}},
      {gelu_tanh, {-0.170039444834, 0.149675350702, 2.48491573391}},
      {gelu_derivative, {0.000774278260765, 0.695373354884, 1.03761108591}},
      {gelu_tanh_derivative, {0.00106174386259, 0.695354095151, 1.03795157621}},
  };
  for (const auto& [function, expected] : table) {
    for (const auto& [element, tolerance] :
         {std::pair{float64, 1e-10}, {float32, 1e-6}, {float16, 4e-3}, {bfloat16, 4e-2}}) {
      EXPECT_THAT(compute(Unary{function}, {Sampler::of(element, {-0.75, 0.25, 2.5})}, {element, {3}}),
                  is_near(expected, tolerance))
          << static_cast<int>(function) << " in " << to_string(element);
    }
  }
}

TEST(PortableKernels, FollowTheRulesOfIntegers) {
  using enum BinaryFunction;
  const auto apply = [](BinaryFunction function, ElementType element, std::initializer_list<double> left,
                        std::initializer_list<double> right) {
    return compute(Binary{function}, {Sampler::of(element, left), Sampler::of(element, right)},
                   {is_comparison(function) ? boolean : element, {std::ssize(left)}});
  };
  EXPECT_EQ(apply(add, int8, {127, -128}, {1, -1}), (Values{-128, 127}));
  EXPECT_EQ(apply(subtract, uint16, {0}, {1}), (Values{65535}));
  EXPECT_EQ(apply(multiply, uint8, {16, 17}, {16, 17}), (Values{0, 33}));
  EXPECT_EQ(apply(divide, int64, {7, -7, 7, -0x1p63}, {2, 2, 0, -1}), (Values{3, -3, 0, -0x1p63}));
  EXPECT_EQ(apply(divide, uint64, {0x1p63}, {2}), (Values{0x1p62}));
  EXPECT_EQ(apply(remainder, int32, {7, -7, 7, 7}, {3, 3, -3, 0}), (Values{1, -1, 1, 0}));
  EXPECT_EQ(apply(modulo, int32, {7, -7, 7, -6, 7}, {3, 3, -3, 3, 0}), (Values{1, 2, -2, 0, 0}));
  EXPECT_EQ(apply(power, int32, {3, -2, 2, -1, 0}, {4, 3, -1, -3, 0}), (Values{81, -8, 0, -1, 1}));
  EXPECT_EQ(apply(shift_left, uint8, {3, 3, 3}, {1, 7, 200}), (Values{6, 128, 0}));
  EXPECT_EQ(apply(shift_right, int16, {-8, -8, 8}, {1, 99, 99}), (Values{-4, -1, 0}));
  EXPECT_EQ(apply(bit_and, int8, {12}, {10}), (Values{8}));
  EXPECT_EQ(apply(bit_or, int8, {12}, {10}), (Values{14}));
  EXPECT_EQ(apply(bit_xor, boolean, {0, 1, 1}, {1, 1, 0}), (Values{1, 0, 1}));
  EXPECT_EQ(apply(less, uint64, {1, 0x1p63}, {0x1p63, 1}), (Values{1, 0}));
  EXPECT_EQ(apply(less_equal, float32, {1, 2, NAN}, {1, 1, 1}), (Values{1, 0, 0}));
  EXPECT_EQ(apply(equal, float16, {0, NAN}, {-0.0, NAN}), (Values{1, 0}));
  EXPECT_EQ(apply(modulo, float32, {-4.5, 4.5}, {2, -2}), (Values{1.5, -1.5}));
  EXPECT_EQ(apply(power, float32, {-2, -2, 9}, {2, 3, 0.5}), (Values{4, -8, 3}));
  EXPECT_THAT(apply(minimum, float32, {NAN, 1, 1}, {0, NAN, 2}), is_near({NAN, NAN, 1}));
  EXPECT_THAT(apply(maximum, float32, {NAN, 1, 1}, {0, NAN, 2}), is_near({NAN, NAN, 2}));
  EXPECT_EQ(compute(Unary{UnaryFunction::absolute}, {Sampler::of(int8, {-128, -3, 3})}, {int8, {3}}),
            (Values{-128, 3, 3}));
  EXPECT_EQ(compute(Unary{UnaryFunction::sign}, {Sampler::of(int32, {-7, 0, 7})}, {int32, {3}}),
            (Values{-1, 0, 1}));
}

TEST(PortableKernels, CastWithOneRounding) {
  const auto cast = [](ElementType to, std::initializer_list<double> values) {
    return compute(Cast{}, {Sampler::of(float64, values)}, {to, {std::ssize(values)}});
  };
  // Ties go to even, and the third value would pass for a tie if it became a float32 first.
  EXPECT_EQ(cast(float16, {2049, 2051, 2049.00000001, 65519, 65520, 0x1p-25, 0x3p-25}),
            (Values{2048, 2052, 2050, 65504, INFINITY, 0, 0x1p-23}));
  EXPECT_EQ(cast(bfloat16, {257, 259, 257.00000001, -1e39}), (Values{256, 260, 258, -INFINITY}));
  EXPECT_EQ(cast(int64, {2.9, -2.9, NAN, -1e30}), (Values{2, -2, 0, -0x1p63}));
  EXPECT_EQ(cast(uint64, {0x1.8p63}), (Values{0x1.8p63}));
  EXPECT_EQ(cast(boolean, {0, -0.0, 0.1, 256, NAN}), (Values{0, 0, 1, 1, 1}));
  EXPECT_EQ(compute(Iota{}, {}, {float16, {2, 2}}), (Values{0, 1, 2, 3}));
}

TEST(PortableKernels, GivePyTorchsSoftmaxAndNormalisation) {
  const Sample x = shaped(Sampler::of(float64, {1, 2, 4, -1, 0, 0.5}), {2, 3});
  const Sample scale = Sampler::of(float64, {1, 2, -1});
  const Sample bias = Sampler::of(float64, {0.5, 0, 1});
  const TensorType type{float64, {2, 3}};
  EXPECT_THAT(compute(Softmax{}, {x}, type), is_near({0.0420100661341, 0.114195199385, 0.843794734481,
                                                      0.12195165231, 0.331498960424, 0.546549387266}));
  EXPECT_THAT(compute(Softmax{true}, {x}, type), is_near({-3.16984601956, -2.16984601956, -0.169846019556,
                                                          -2.10413060534, -1.10413060534, -0.604130605337}));
  EXPECT_THAT(compute(Normalize{true, 0.1}, {x, scale, bias}, type),
              is_near({-0.536255520302, -0.518127760151, -0.295319400377, -0.691828236557, 0.476731294623,
                       0.0465374107544}));
  EXPECT_THAT(compute(Normalize{false, 0.1}, {x, scale}, type),
              is_near({0.37529331252, 1.50117325008, -1.50117325008, -1.39121668728, 0, -0.69560834364}));
  EXPECT_EQ(compute(Softmax{}, {Sampler::of(float32, {1e30, -INFINITY, 1e30})}, {float32, {3}}),
            (Values{0.5, 0, 0.5}));
}

TEST(PortableKernels, TakePyTorchsOptimizerSteps) {
  const auto train = [](Update::Rule rule, int moments) {
    const Update update{rule};
    Sample weight = Sampler::of(float64, {1, -2, 0.5});
    std::vector<Sample> inputs(2 + moments, Sampler::of(float64, {0, 0, 0}));
    const Call call{update, std::vector(inputs.size(), weight.operand), {float64, {3}}};
    for (const double step : {1, 2, 3}) {
      inputs[0] = Sampler::of(float64, {step, -1 / step, 2 - step});
      inputs[1] = Sampler::of(float64, {step, 0.5, 0.1, 0.01, 0.9, 0.999, 1e-8});
      launch_portable(call, inputs, weight.data());
      EXPECT_EQ(values_of(inputs[0].data(), call.output), Values(3, 0));
    }
    return values_of(weight.data(), call.output);
  };
  EXPECT_THAT(train(Update::Rule::sgd, 0), is_near({0.697202949, -1.90246428133, 0.4986014495}));
  EXPECT_THAT(train(Update::Rule::sgd, 1), is_near({0.519184749, -1.78933788133, 0.4118873495}));
  EXPECT_THAT(train(Update::Rule::adamw, 2), is_near({0.704981096313, -1.71376530619, 0.340349355036}));
}

TEST(PortableKernels, DrawUniformlyByPlaceInTheWholeBatch) {
  const auto draw = [](double seed, double step, std::int64_t sequence, double first_row, std::int64_t rows) {
    return compute(Random{sequence, 100}, {Sampler::of(int64, {seed, step, first_row})},
                   {float32, {rows, 100}});
  };
  Values whole = draw(1, 2, 3, 0, 100);
  const Values row = draw(1, 2, 3, 99, 1);
  EXPECT_EQ(row, Values(whole.end() - 100, whole.end()));
  EXPECT_THAT(
      (std::vector{draw(2, 2, 3, 99, 1), draw(1, 3, 3, 99, 1), draw(1, 2, 4, 99, 1), draw(2, 1, 3, 99, 1)}),
      testing::Each(testing::Ne(row)));
  // Kolmogorov and Smirnov's bound, which 999 uniform samples in 1000 keep.
  std::ranges::sort(whole);
  for (int i = 0; i < 10000; ++i) ASSERT_NEAR(whole[i], i / 10000.0, 0.0195);
  EXPECT_LT(whole.back(), 1);
}

TEST(PortableKernels, MatchPlainLoopsOverCoordinates) {
  std::set<std::size_t> compared;
  for (check::Case& given : check::make_cases(11)) {
    if (given.inputs.empty()) continue;
    const ElementType element = given.inputs.back().operand.element == int64
                                    ? given.inputs[0].operand.element
                                    : given.inputs.back().operand.element;
    const bool rounds =
        std::holds_alternative<Cast>(given.call.primitive) && given.call.output.element != element;
    const bool is_long_sort =
        std::holds_alternative<Sort>(given.call.primitive) && element_count(given.call.output.shape) > 2500;
    if ((element != float64 && element != float32) || rounds || is_long_sort) continue;
    Reference reference(given);
    std::visit(reference, given.call.primitive);
    if (reference.values.empty()) continue;
    const double tolerance = element == float64 ? 1e-11 : 1e-5 * std::max(given.noise.value_or(1), 1.0);
    const Values actual = compute(given.call.primitive, given.inputs, given.call.output);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const double expected = reference.values[i];
      const double scale = std::isfinite(expected) ? std::max(std::abs(expected), 1.0) : 1;
      ASSERT_THAT(actual[i], testing::NanSensitiveDoubleNear(expected, tolerance * scale))
          << given.name << ", element " << i;
    }
    compared.insert(given.call.primitive.index());
  }
  EXPECT_EQ(compared.size(), 16) << "one for each primitive that Reference has";
}

TEST(Octets, ServeALanguageModelsCallsUnlessSwitchedOff) {
  const TensorType stream{float32, {512, 768}};
  const TensorType logits{bfloat16, {512, 50257}};
  const TensorType table{float32, {50257, 768}};
  const Operand x = Operand::dense(stream);
  const Operand scale = Operand::dense({float32, {768}});
  const Operand tokens{int64, stream.shape, {1, 0}};
  const Operand labels = Operand::dense({int64, {512, 1}});
  const std::vector<Call> calls{{Gather{0}, {Operand::dense(table), tokens}, stream},
                                {Scatter{0, Reduction::sum}, {Operand::dense(table), tokens, x}, table},
                                {Normalize{}, {x, scale, scale}, stream},
                                {NormalizeGradient{}, {x, x, {float32, stream.shape, {0, 1}}, x}, stream},
                                {Cast{}, {x}, {bfloat16, stream.shape}},
                                {Unary{UnaryFunction::gelu_tanh}, {x}, stream},
                                {Reduce{Reduction::sum, {0}}, {x}, {float32, {1, 768}}},
                                {Cast{}, {{bfloat16, logits.shape, {50264, 1}}}, logits},
                                {LogLikelihood{}, {Operand::dense(logits), labels}, {float32, {512, 1}}},
                                {LogLikelihoodGradient{},
                                 {Operand::dense(logits), labels, Operand::dense({float32, {512, 1}})},
                                 logits},
                                {Update{}, {x, Operand::dense({float64, {3}})}, stream}};
  for (const Call& call : calls) {
    for (const portable::Width width : {portable::Width::wide, portable::Width::narrow}) {
      for (const portable::Step& step : portable::plan(call, 1024, width)) {
        const bool sorts_indices = std::holds_alternative<portable::MergeWork>(step.work);
        EXPECT_EQ(step.is_wide, width == portable::Width::wide && !sorts_indices)
            << "call " << &call - calls.data();
      }
    }
  }
}

TEST(PlainAttention, GivesTheSameInTurnsAndInLessRoom) {
  Sampler sampler{5};
  const AttentionSizes sizes{float32, {3, 7, 4, 5}, {3, 9, 2, 3}};
  const Attention attention{0.5, 1, /*keeps_statistics=*/true};
  const auto draw = [&](const TensorType& type) {
    return sampler.draw(float32, type.shape, check::Spread::odd);
  };
  const auto expect_same = [](const Primitive& primitive, std::vector<Sample> inputs,
                              const TensorType& type) {
    Call call{primitive, {}, type};
    std::vector<std::byte*> addresses;
    for (Sample& input : inputs) {
      call.inputs.push_back(input.operand);
      addresses.push_back(input.data());
    }
    const auto room_for = [&](Bytes scores) {
      return plain_attention_workspace(call, portable::workspace_bytes, scores);
    };
    const auto within = [&](Bytes scores) {
      const memory::Allocation workspace = memory::HostBackend::allocate_host(room_for(scores) + 4_KiB);
      const std::span guard{workspace.get() + room_for(scores).count(), (4_KiB).count()};
      std::ranges::fill(guard, std::byte{7});
      std::vector<float> output(type.shape[0]);
      prepare_plain_attention(
          call, [](const Call& part) { return host::prepare_loops(part, host::Threads{1}); }, scores)
          ->launch({addresses, reinterpret_cast<std::byte*>(output.data()), workspace.get()});
      EXPECT_EQ(std::ranges::count(guard, std::byte{7}), guard.size());
      return output;
    };
    // In a turn: one query, three queries, and two rows of the batch.
    for (const std::size_t queries : {0, 3, 14}) {
      const Bytes scores{queries * 4 * 9 * sizeof(float)};
      EXPECT_THAT(within(scores), testing::Pointwise(testing::FloatNear(1e-5), within(all_scores)))
          << queries;
      EXPECT_LT(room_for(scores), room_for(all_scores));
    }
  };
  std::vector inputs{draw(sizes.operand(0)), draw(sizes.operand(1)), draw(sizes.operand(2)),
                     draw({float32, {3, 7, 4, 9}})};
  expect_same(attention, inputs, sizes.record());
  inputs.insert(inputs.begin() + 3, {draw(sizes.record()), draw(sizes.result())});
  expect_same(AttentionGradient{attention}, inputs, sizes.gradients());
  inputs.push_back(Sampler::of(int64, {1, 2, 3}));
  expect_same(AttentionGradient{{0.5, 1, true, 0.7, Dropout{{1, 252}, 0.5, 2}}}, inputs, sizes.gradients());
}

TEST(Evaluate, RefusesAnIndexOutOfRange) {
  Sample data = Sampler::of(float32, {10, 20, 30});
  const auto gather = [&](double index) {
    Sample indices = Sampler::of(int64, {index});
    std::byte* const inputs[] = {data.data(), indices.data()};
    return evaluate({Gather{}, {data.operand, indices.operand}, {float32, {1}}}, inputs).values<float>()[0];
  };
  EXPECT_EQ(gather(-3), 10);
  EXPECT_THAT([&] { gather(-4); },
              testing::ThrowsMessage<Refusal>("index -4 is out of range for an axis of size 3"));
}

TEST(Evaluate, RefusesMoreAxesThanKernelsTake) {
  const Shape shape(portable::rank_max + 1, 2);
  Sample x = Sampler::of(float32, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14});
  std::byte* const inputs[] = {x.data()};
  const Call call{Cast{}, {{float32, shape, Strides(shape.size(), 1)}}, {float32, shape}};
  EXPECT_THAT([&] { evaluate(call, inputs); },
              testing::ThrowsMessage<Refusal>(testing::HasSubstr("13 axes")));
}

}  // namespace
}  // namespace troupe::kernels
