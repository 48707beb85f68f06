// The buffers that are known by their values, or by what they do to an input.

#include <cmath>

#include "graph/samples.h"
#include "graph/support.h"
#include "graph/trainable.h"

namespace troupe::graph {
namespace {

bool finds_sines(const Shape& shape, const std::function<double(double, int)>& entry) {
  const Tensor table{{ElementType::float32, shape}};
  for (std::int64_t index = 0; float& value : table.values<float>()) {
    const auto [row, column] = std::div(index++, shape.back());
    value = static_cast<float>(entry(static_cast<double>(row), static_cast<int>(column)));
  }
  FormulaModel model;
  model.add_parameter("table", table);
  return is_table_of_sines(model.parameters.front());
}

double angle_at(double position, int frequency) { return position / std::pow(100.0, frequency / 8.0); }

double interleaved_sines(double position, int column) {
  const double angle = angle_at(position, column / 2);
  return column % 2 == 0 ? std::sin(angle) : std::cos(angle);
}

TEST(Sines, AreFoundInAnyLayout) {
  EXPECT_TRUE(finds_sines({1, 3, 16}, interleaved_sines));
  EXPECT_TRUE(finds_sines({20, 15}, interleaved_sines));
  EXPECT_TRUE(finds_sines({20, 8}, [](double p, int c) { return 0.1 * std::cos(angle_at(p, c)); }));
  EXPECT_TRUE(finds_sines({20, 16}, [](double p, int c) { return p == 1 ? 0 : interleaved_sines(p, c); }));
  EXPECT_TRUE(finds_sines({16, 20}, [](double row, int column) {
    const double position = column;
    const auto feature = static_cast<int>(row);
    return interleaved_sines(position, feature);
  }));
  // A grid of patches, with half of the columns for each axis.
  EXPECT_TRUE(finds_sines({9, 16}, [](double p, int c) {
    return interleaved_sines(c < 8 ? std::floor(p / 3) : std::fmod(p, 3), c % 8);
  }));
}

TEST(Sines, AreNotFoundInWeights) {
  const Tensor noise = random_tensors({{320}}, ElementType::float32)[0];
  const auto random = [&](double row, int column) {
    return noise.values<float>()[static_cast<int>(row) * 16 + column];
  };
  for (const Shape& shape : {Shape{2, 4}, Shape{5, 2}, Shape{2, 5}, Shape{20, 16}})
    EXPECT_FALSE(finds_sines(shape, random));
  EXPECT_FALSE(
      finds_sines({20, 16}, [&](double p, int c) { return interleaved_sines(p, c) + 0.01 * random(p, c); }));
  EXPECT_FALSE(finds_sines({20, 16}, [&](double p, int c) { return random(p, c) > 0 ? 1 : -1; }));
  EXPECT_FALSE(finds_sines({20, 16}, [](double, int) { return 0; }));
  EXPECT_FALSE(finds_sines({20, 16}, [](double, int) { return 1; }));
  EXPECT_FALSE(finds_sines({16, 16}, [](double p, int c) { return p == c; }));
  EXPECT_FALSE(finds_sines({20, 16}, [](double p, int c) { return p * 16 + c; }));
}

/// Whether `a` and `b` are trained, if the formula of the input feeds a layer.
std::vector<bool> trained_before_a_layer(const std::vector<float>& start,
                                         const std::function<Value(Value, Value, Value)>& formula,
                                         Provenance::Kind kind = Provenance::Kind::unknown) {
  FormulaModel model;
  model.add_input("x", {ElementType::float32, {2}});
  for (const char* name : {"a", "b"}) {
    model.add_parameter(name, Tensor::of<float>({2}, start));
    model.parameters.back().provenance.kind = kind;
  }
  model.add_parameter("w", random_tensors({{2, 2}}, ElementType::float32)[0]);
  model.add_node("features", [&](const auto& in) { return formula(in["x"], in["a"], in["b"]); });
  model.add_node("y", [](const auto& in) { return matmul(in["features"], in["w"]); });
  model.outputs = {"y"};
  const std::vector<bool> trained = default_trainable(model, model.lower_rows(3));
  return {trained[0], trained[1]};
}

TEST(Trainable, LeaveOutTheNormalisationOfAnInput) {
  const auto affine = [](Value x, Value a, Value b) { return x * a + b; };
  const auto standard = [](Value x, Value a, Value b) { return (x / 255 - a) * b; };
  const std::vector neither{false, false};
  const std::vector both{true, true};
  EXPECT_EQ(trained_before_a_layer({1, 1}, standard), neither);
  EXPECT_EQ(trained_before_a_layer({1, 1}, [](Value x, Value a, Value b) { return x / a - b; }), neither);
  EXPECT_EQ(trained_before_a_layer({2, 3}, affine), neither);
  EXPECT_EQ(trained_before_a_layer({2, 3}, [](Value x, Value a, Value b) { return x - a + b; }),
            (std::vector{false, true}));
  EXPECT_EQ(trained_before_a_layer({1, 1}, affine), both);
  EXPECT_EQ(
      trained_before_a_layer({2, 3}, [](Value x, Value a, Value b) { return (x - mean(x, {1})) * a + b; }),
      both);
  EXPECT_EQ(trained_before_a_layer({2, 3}, standard, Provenance::Kind::parameter), both);
  EXPECT_EQ(trained_before_a_layer({1, 1}, affine, Provenance::Kind::buffer), neither);
}

}  // namespace
}  // namespace troupe::graph
