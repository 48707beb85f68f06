// Values at the ends of their types. The answers are those of NumPy, in Python's integers where it would
// wrap.

#include <limits>

#include "graph/fuse.h"
#include "graph/precision.h"
#include "models/onnx_file.h"
#include "onnx/running.h"
#include "pipeline/compile/flow/precision.h"
#include "support/files.h"
#include "troupe/pipeline.h"

namespace troupe::test::narrow_types {
namespace {

using enum ElementType;
using Numbers = std::vector<double>;
using Integers = std::vector<std::int64_t>;

constexpr std::int64_t highest = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t lowest = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t beyond_double = (std::int64_t{1} << 53) + 1;

Tensor converted(const Tensor& tensor, ElementType element) {
  const kernels::Call cast{
      kernels::Cast{}, {kernels::Operand::dense(tensor.type())}, {element, tensor.shape()}};
  return kernels::evaluate(cast, std::array{tensor.bytes().data()});
}

Tensor reals(ElementType element, const Shape& shape, const Numbers& numbers) {
  return converted(Tensor::of(shape, numbers), element);
}

Tensor filled(ElementType element, const Shape& shape, double number) {
  return reals(element, shape, Numbers(element_count(shape), number));
}

Tensor whole(ElementType element, const Shape& shape, const Integers& integers) {
  return converted(Tensor::of(shape, integers), element);
}

/// Builds a model whose one output is "y".
class NarrowTypes : public testing::Test {
 protected:
  std::string given(const Tensor& tensor) {
    const std::string name = fmt::format("x{}", inputs_.size());
    inputs_.emplace(name, tensor);
    return file_.input(name, tensor.element(), {tensor.shape().begin(), tensor.shape().end()});
  }

  std::string weight(const Tensor& tensor) {
    return file_.initializer(fmt::format("w{}", file_.initializers.size()), tensor);
  }

  std::string cast(const std::string& x, std::int64_t onnx_type) {
    return file_.node("Cast", {x}, {{"to", onnx_type}});
  }

  std::string contrib(const std::string& type, std::vector<std::string> operands,
                      OnnxAttributes attributes = {}) {
    std::string result = file_.node(type, std::move(operands), std::move(attributes));
    file_.nodes.back().domain = "com.microsoft";
    return result;
  }

  void finish(const std::string& result) {
    file_.output("y", result);
    file_.save(folder_ / "model.onnx");
  }

  Tensor run(Precision precision = Precision::model) const {
    PipelineOptions options{.devices = parse_devices("cpu"), .micro_batches = 1};
    options.precision = precision;
    return Pipeline{folder_ / "model.onnx", options}.submit(inputs_).get().at("y");
  }

  /// A model of one node. An operand without elements is left out.
  Tensor apply(const std::string& type, const std::vector<Tensor>& operands, OnnxAttributes attributes = {}) {
    file_ = {};
    inputs_.clear();
    std::vector<std::string> names;
    names.reserve(operands.size());
    for (const Tensor& operand : operands) names.push_back(operand.bytes().empty() ? "" : given(operand));
    finish(file_.node(type, names, std::move(attributes)));
    return run();
  }

  Integers integers(const std::string& type, const std::vector<Tensor>& operands,
                    OnnxAttributes attributes = {}) {
    const Tensor result = apply(type, operands, std::move(attributes));
    EXPECT_EQ(result.element(), operands.front().element()) << type;
    if (result.bytes().empty()) return {};
    const Tensor wide = converted(result, int64);
    return {wide.values<std::int64_t>().begin(), wide.values<std::int64_t>().end()};
  }

  pipeline::Dataflow flow(Precision precision) const {
    const graph::Graph fused =
        graph::fuse(graph::load_onnx(folder_ / "model.onnx")->lower(binding_for(inputs_)));
    const graph::Graph typed = graph::absorb_rounding(graph::autocast(fused, precision), precision);
    return pipeline::with_precision(pipeline::make_dataflow(typed), precision);
  }

  /// For each call of the primitive, whether it has fewer bits than float32 in its first operand.
  template <class Primitive>
  std::vector<bool> narrow_calls(Precision precision) const {
    std::vector<bool> are_narrow;
    for (const pipeline::Dataflow::Operation& operation : flow(precision).operations) {
      if (std::holds_alternative<Primitive>(operation.call.primitive))
        are_narrow.push_back(operation.call.allows_tf32 || operation.call.inputs[0].element != float32);
    }
    return are_narrow;
  }

  const Tensor none_{TensorType{float32, {0}}};
  OnnxFile file_;

 private:
  Tensors inputs_;
  TemporaryFolder folder_;
};

TEST_F(NarrowTypes, RotaryAnglesKeepTheirDigits) {
  constexpr std::int64_t length = 2048;
  const Tensor rates = reals(float32, {1, 3, 1}, {1, 0.31622776, 0.01});
  Integers positions;
  Numbers cosines;
  while (std::ssize(positions) < length) positions.push_back(std::ssize(positions));
  for (const double rate : numbers_in(rates)) {
    for (const std::int64_t position : positions)
      cosines.push_back(std::cos(rate * static_cast<double>(position)));
  }
  const std::string places = cast(given(whole(int64, {1, 1, length}, positions)), 1);
  finish(file_.node("Cos", {file_.node("MatMul", {weight(rates), places})}));
  for (const Precision precision : {Precision::bf16, Precision::fp16})
    EXPECT_TRUE(is_close(run(precision), reals(float32, {1, 3, length}, cosines), 0, 1e-4));
}

TEST_F(NarrowTypes, AnglesFromATableAndSeveralLayersKeepTheirDigits) {
  const std::string table = weight(reals(float32, {2, 2}, {1001, 2, 3, 2001}));
  const std::string row = file_.node("Gather", {table, given(whole(int64, {1}, {1}))});
  const std::string hidden = file_.node("MatMul", {row, weight(reals(float32, {2, 2}, {1, 0, 0, 3}))});
  finish(file_.node(
      "Sin", {file_.node("Gemm", {file_.node("Relu", {hidden}), weight(filled(float32, {2, 1}, 1))})}));
  for (const Precision precision : {Precision::bf16, Precision::fp16})
    EXPECT_NEAR(numbers_in(run(precision)).at(0), std::sin(6006.0), 1e-6);
}

TEST_F(NarrowTypes, OnlyWhatLeadsToAnAngleIsKeptWide) {
  const auto layer = [&](const std::string& x) {
    return file_.node("MatMul", {x, weight(random_floats({4, 4}, file_.nodes.size()))});
  };
  const std::string x = given(random_floats({4, 4}, 9));
  const std::string chosen = file_.node("ArgMax", {layer(x)}, {{"axis", 1}});
  const std::string angles = file_.node("Mul", {layer(x), cast(chosen, 1)});
  finish(layer(file_.node("Mul", {file_.node("Tan", {angles}), layer(x)})));
  for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::tf32}) {
    EXPECT_EQ(narrow_calls<kernels::MatMul>(precision), (std::vector{true, false, true, true}))
        << to_string(precision);
  }
}

TEST_F(NarrowTypes, CountsByAProductAreExactInAnyPrecision) {
  const std::string mask = cast(given(filled(boolean, {1, 2049}, 1)), 1);
  finish(file_.node("MatMul", {mask, file_.node("Transpose", {mask})}));
  for (const Precision precision : {Precision::bf16, Precision::fp16})
    EXPECT_EQ(numbers_in(run(precision)), Numbers{2049});
  EXPECT_EQ(narrow_calls<kernels::MatMul>(Precision::tf32), std::vector{false});
}

TEST_F(NarrowTypes, Float16OverflowsOnlyWhereTheResultDoes) {
  const auto only = [&](const std::string& type, const std::vector<Tensor>& operands,
                        OnnxAttributes attributes = {}) {
    const Tensor result = apply(type, operands, std::move(attributes));
    EXPECT_EQ(result.element(), float16) << type;
    return numbers_in(result).at(0);
  };
  const Tensor image = filled(float16, {1, 1, 64, 64}, 300);
  EXPECT_EQ(only("AveragePool", {image}, {{"kernel_shape", Shape{64, 64}}}), 300);
  EXPECT_EQ(only("LpPool", {image}, {{"kernel_shape", Shape{64, 64}}}), 19200);
  EXPECT_EQ(only("GlobalLpPool", {image}), 19200);
  const Tensor large = filled(float16, {1}, 60000);
  EXPECT_EQ(only("Mean", {large, large}), 60000);
  EXPECT_EQ(only("Sum", {large, large, filled(float16, {1}, -60000)}), 60000);
  const Tensor square = filled(float16, {1, 1}, 512);
  EXPECT_EQ(only("Einsum", {square, square, filled(float16, {1, 1}, 0x1p-6)}, {{"equation", "ab,bc,cd"}}),
            4096);
  EXPECT_EQ(
      only("ScatterElements", {filled(float16, {1}, 0), filled(int64, {4096}, 0), filled(float16, {4096}, 1)},
           {{"reduction", "add"}}),
      4096);
  EXPECT_EQ(only("Pow", {filled(float16, {1}, -1), whole(int64, {1}, {2049})}), -1);
  const auto channel = [](double number) { return filled(float16, {1}, number); };
  EXPECT_EQ(only("BatchNormalization",
                 {filled(float16, {1, 1}, 1001), channel(100), channel(0), channel(1000), channel(1)}),
            100);
}

TEST_F(NarrowTypes, AScaledProductKeepsItsNarrowFactors) {
  finish(file_.node("Gemm", {given(filled(float16, {1, 64}, 40)), weight(filled(float16, {2, 64}, 40))},
                    {{"alpha", 0.125}, {"transB", 1}}));
  for (const Precision precision : {Precision::model, Precision::fp16, Precision::bf16}) {
    EXPECT_EQ(numbers_in(run(precision)), Numbers(2, 12800)) << to_string(precision);
    EXPECT_EQ(narrow_calls<kernels::MatMul>(precision), std::vector{true}) << to_string(precision);
  }
}

TEST_F(NarrowTypes, AttentionByAScaledProductStaysFused) {
  const auto heads = [&](std::uint64_t seed) {
    return given(converted(random_floats({1, 2, 5, 4}, seed), float16));
  };
  const std::string scores = contrib("FusedMatMul", {heads(1), heads(2)}, {{"alpha", 0.3}, {"transB", 1}});
  finish(file_.node("MatMul", {file_.node("Softmax", {scores}), heads(3)}));
  EXPECT_EQ(narrow_calls<kernels::Attention>(Precision::model), std::vector{true});
  EXPECT_TRUE(is_close(run(), run(Precision::fp32), 0x1p-10));
}

TEST_F(NarrowTypes, ASkipConnectionMayExceedFloat16) {
  const std::string x = given(reals(float16, {1, 1, 2}, {60000, -60000}));
  finish(contrib("SkipSimplifiedLayerNormalization", {x, x, weight(filled(float16, {2}, 1))}));
  EXPECT_EQ(numbers_in(run()), (Numbers{1, -1}));
}

TEST_F(NarrowTypes, IntegersSaturateOnTheWayBackFromFloatingPoint) {
  const auto enlarged = [&](ElementType element, std::int64_t low, std::int64_t high) {
    const Tensor edge = whole(element, {1, 1, 1, 4}, {low, low, high, high});
    const Integers row =
        integers("Resize", {edge, none_, none_, whole(int64, {4}, {1, 1, 1, 8})}, {{"mode", "cubic"}});
    return Integers{row.at(1), row.at(2), row.at(5), row.at(6)};
  };
  // The filter overshoots on either side of an edge.
  EXPECT_EQ(enlarged(uint8, 0, 255), (Integers{0, 0, 255, 255}));
  EXPECT_EQ(enlarged(int8, -128, 127), (Integers{-128, -128, 127, 127}));
  EXPECT_EQ(enlarged(int32, INT32_MIN, INT32_MAX), (Integers{INT32_MIN, INT32_MIN, INT32_MAX, INT32_MAX}));
  EXPECT_EQ(integers("GridSample",
                     {whole(uint8, {1, 1, 1, 4}, {0, 0, 255, 255}),
                      reals(float32, {1, 1, 2, 2}, {-0.5, 0, 0.5, 0})},
                     {{"mode", "cubic"}, {"padding_mode", "border"}}),
            (Integers{0, 255}));
  EXPECT_EQ(integers("ReduceL2", {filled(int32, {4}, 2e9)}), Integers{INT32_MAX});
  EXPECT_EQ(integers("Pow", {whole(int32, {3}, {7, -7, 49}), reals(float32, {3}, {21, 21, 0.5})}),
            (Integers{INT32_MAX, INT32_MIN, 7}));
  EXPECT_EQ(integers("Shrink", {whole(uint8, {2}, {2, 9})}, {{"bias", 5.0}}), (Integers{0, 4}));
  EXPECT_EQ(integers("Gemm", {filled(int32, {1, 2}, 3), whole(int32, {2, 2}, {5, INT32_MAX, 5, INT32_MAX})},
                     {{"alpha", 0.5}}),
            (Integers{15, INT32_MAX}));
}

// These are ONNX Runtime's answers, but for the cast of 1e10, which gives the other end on x86.
TEST_F(NarrowTypes, AnInt32OutOfRangeSaturates) {
  EXPECT_EQ(integers("ReduceSum", {filled(int32, {4}, -2e9)}), Integers{INT32_MIN});
  EXPECT_EQ(integers("ReduceSum", {reals(int32, {3}, {2e9, 2e9, -2e9})}), Integers{2'000'000'000});
  for (const char* type : {"ReduceL1", "ReduceProd", "ReduceSumSquare"})
    EXPECT_EQ(integers(type, {filled(int32, {8}, -1e9)}), Integers{INT32_MAX}) << type;
  EXPECT_EQ(numbers_in(apply("Cast", {reals(float32, {3}, {-INFINITY, -2.5, 1e10})}, {{"to", 6}})),
            (Numbers{INT32_MIN, -2, INT32_MAX}));
}

TEST_F(NarrowTypes, IntegerSumsAndProductsAreExact) {
  const Tensor list = whole(int64, {2}, {beyond_double, 2});
  EXPECT_EQ(integers("ReduceSum", {list}), Integers{beyond_double + 2});
  EXPECT_EQ(integers("ReduceL1", {list}), Integers{beyond_double + 2});
  EXPECT_EQ(integers("ReduceProd", {whole(int64, {2}, {beyond_double, 3})}), Integers{3 * beyond_double});
  EXPECT_EQ(integers("CumSum", {list, whole(int64, {}, {0})}), (Integers{beyond_double, beyond_double + 2}));
  EXPECT_EQ(integers("MatMul", {list, filled(int64, {2}, 1)}), Integers{beyond_double + 2});
  EXPECT_EQ(integers("ReduceSum", {filled(int32, {100'001}, 1001)}), Integers{100'101'001});
  EXPECT_EQ(integers("Pow", {whole(int64, {2}, {3, 3}), reals(float32, {2}, {39, 41})}),
            (Integers{4'052'555'153'018'976'267, highest}));
  EXPECT_EQ(integers("Shrink", {list}, {{"bias", 2.0}}), (Integers{beyond_double - 2, 0}));
  EXPECT_EQ(
      integers("GridSample", {filled(int32, {1, 1, 1, 1}, 16'777'217), filled(float32, {1, 1, 1, 2}, 0)}),
      Integers{16'777'217});
}

TEST_F(NarrowTypes, AnIntegerMeanIsExactWhereItsSumIsOutOfRange) {
  EXPECT_EQ(integers("ReduceMean", {filled(int32, {3}, 2e9)}), Integers{2'000'000'000});
  EXPECT_EQ(integers("ReduceMean", {filled(uint8, {300}, 200)}), Integers{200});
  const Tensor rows = whole(int64, {5, 2}, {highest, highest - 2, lowest, lowest, 4, -1, -4, 1, -3, -2});
  EXPECT_EQ(integers("ReduceMean", {rows, whole(int64, {1}, {1})}),
            (Integers{highest - 1, lowest, 1, -1, -2}));
}

TEST_F(NarrowTypes, AnIntegerRangeIsExact) {
  const auto range = [&](ElementType element, std::int64_t start, std::int64_t limit, std::int64_t delta) {
    return integers("Range",
                    {whole(element, {}, {start}), whole(element, {}, {limit}), whole(element, {}, {delta})});
  };
  EXPECT_EQ(range(int64, beyond_double, beyond_double + 2, 1), (Integers{beyond_double, beyond_double + 1}));
  EXPECT_EQ(range(int64, 0, 2 * beyond_double + 1, beyond_double),
            (Integers{0, beyond_double, 2 * beyond_double}));
  EXPECT_EQ(range(int64, highest, lowest, lowest), (Integers{highest, -1}));
  EXPECT_EQ(range(int16, -30000, 30001, 30000), (Integers{-30000, 0, 30000}));
  EXPECT_EQ(range(int32, 5, 5, 1), Integers{});
  EXPECT_THROW(range(int64, 0, 1, 0), Refusal);
}

}  // namespace
}  // namespace troupe::test::narrow_types
