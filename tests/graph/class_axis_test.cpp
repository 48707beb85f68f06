#include "graph/class_axis.h"

#include "graph/support.h"

namespace troupe::graph {
namespace {

/// Every axis has one size, so the shapes tell nothing.
class ClassAxis : public testing::Test {
 protected:
  Value weights(const Shape& shape) { return builder_.parameter(0, {ElementType::float32, shape}); }

  Value convolved(Value image) {
    return convolve({{}, {{1, 1}, {1, 1}, {1, 1}, {0, 0}}}, {image, weights({5, 5, 1, 1})}, image.shape());
  }

  static std::int64_t axis_of(Value logits) { return find_class_axis(logits, {2, 5, 5}); }

  Builder builder_;
  Value x_ = builder_.input("x", {ElementType::float32, {2, 5, 5, 5}});
};

TEST_F(ClassAxis, IsWhereTheLastLayerPutsItsFeatures) {
  EXPECT_EQ(axis_of(convolved(matmul(x_, weights({5, 5})))), 1);
  EXPECT_EQ(axis_of(matmul(convolved(x_), weights({5, 5})) + weights({5})), 3);
  EXPECT_EQ(axis_of(matmul(weights({5, 5}), x_)), 2);
  EXPECT_EQ(axis_of(move_axis(convolved(x_), 1, 3)), 3);
  EXPECT_EQ(axis_of(softmax(move_axis(matmul(x_, weights({5, 5})), 3, 1), 1, true)), 1);
  EXPECT_EQ(axis_of(gather(weights({9, 5}), builder_.input("ids", {ElementType::int64, {2, 5, 5}}), 0)), 3);
}

TEST_F(ClassAxis, IsFollowedThroughResizing) {
  const Value coarse = convolved(slice(x_, 3, 0, 3));
  EXPECT_EQ(axis_of(gather(coarse, iota(builder_, 5) / 2, 3)), 1);
  EXPECT_EQ(axis_of(matmul(coarse, full(builder_, {ElementType::float32, {3, 5}}, 0.5))), 1);
}

TEST_F(ClassAxis, IsRefusedWhereNothingShowsIt) {
  expect_refusal("--class-axis", [&] { axis_of(x_); });
  // Several labels for each row are no reason to take positions for classes.
  const Value scores = matmul(reshape(x_, {2, 25, 5}), weights({5, 7}));
  expect_refusal("--class-axis", [&] { find_class_axis(scores, {2, 7}); });
  EXPECT_EQ(find_class_axis(reshape(x_, {2, 25, 5}), {2, 25}), 2);
}

}  // namespace
}  // namespace troupe::graph
