#include "graph/attention.h"

#include <cfloat>

#include "graph/differentiate.h"
#include "graph/fuse.h"
#include "graph/rows.h"
#include "graph/support.h"

namespace troupe::graph {
namespace {

using Spelling = std::function<Value(Values)>;

/// Queries, keys, values and one more tensor.
std::vector<Shape> attention_shapes(std::int64_t key_heads = 4) {
  return {{2, 4, 9, 3}, {2, key_heads, 11, 3}, {2, key_heads, 11, 5}, {2, 1, 9, 11}};
}

Value raw_scores(Value queries, Value keys) { return matmul(queries, swap_axes(keys, -2, -1)); }
Value mixed_by(Value scores, Value values) { return matmul(softmax(scores, -1), values); }
Value hidden_unless(Value visible, Value scores, double filler) {
  return select(visible, scores, scalar_like(scores, filler));
}

Value is_earlier(Value near, std::int64_t diagonal) {
  return less_equal(iota(near.builder(), 11), unsqueeze(iota(near.builder(), 9), 1) + diagonal);
}

/// As transformers' repeat_kv.
Value with_heads_doubled(Value x) {
  return reshape(broadcast_to(unsqueeze(x, 2), {2, 2, 2, 11, x.size(3)}), {2, 4, 11, x.size(3)});
}

/// As both of PyTorch's exporters write scaled_dot_product_attention.
Value exported_attention(Value queries, Value keys, Value values, Value visible, double filler) {
  const Value mask = hidden_unless(visible, scalar_like(keys, 0), filler);
  const Value weights = softmax(matmul(queries * 0.7, swap_axes(keys, -2, -1) * 0.7) + mask, -1);
  return matmul(select(equal(weights, weights), weights, scalar_like(weights, 0)), values);
}

/// Checks the value and all gradients of a fused formula against the formula's own, which are made of rules
/// that finite differences check. Gives the one Attention's node, if there is one.
std::optional<Node> fused_attention(const Spelling& spelling,
                                    const std::vector<Shape>& shapes = attention_shapes()) {
  std::optional<Node> found;
  for (const ElementType element : {ElementType::float64, ElementType::float32}) {
    const std::vector<Tensor> parameters = random_tensors(shapes, element);
    const Graph plain = with_separate_origins(graph_of(parameters, [&](Values x) {
      const Value y = spelling(x);
      std::mt19937_64 random{1};
      return reshape(sum(y * y.builder().literal(random_tensor(y.type(), random)), all_axes(y)), {});
    }));
    const Graph fused = fuse(plain);
    for (const Node& node : fused.nodes) {
      if (node.as<kernels::Attention>()) found = node;
    }
    const std::vector<bool> all(shapes.size(), true);
    const Graph expected_graph = differentiate(plain, all);
    const Graph actual_graph = differentiate(fused, all);
    expect_ordered(actual_graph);
    EXPECT_EQ(count_of<kernels::AttentionGradient>(actual_graph), count_of<kernels::Attention>(fused));
    const Tensors key{{std::string{random_key_input}, Tensor::of<std::int64_t>({3}, {7, 3, 4})}};
    const Interpreter expected{expected_graph, key, parameters};
    const Interpreter actual{actual_graph, key, parameters};
    const double tolerance = element == ElementType::float64 ? 1e-12 : 2e-5;
    expect_near(numbers_of(actual.outputs().at("y")), numbers_of(expected.outputs().at("y")), tolerance);
    for (ParameterIndex index = 0; index < std::ssize(shapes); ++index) {
      if (const std::optional<Tensor> gradient = expected.gradient(index))
        expect_near(numbers_of(actual.gradient(index).value()), numbers_of(*gradient), tolerance);
    }
  }
  return found;
}

void expect_attention(const std::optional<Node>& node, std::optional<std::int64_t> diagonal, bool has_mask) {
  ASSERT_TRUE(node);
  EXPECT_EQ(node->as<kernels::Attention>()->diagonal, diagonal);
  EXPECT_EQ(node->inputs.size(), has_mask ? 4 : 3);
}

TEST(Attention, IsCausalHoweverAConstantMaskIsSpelt) {
  for (const double filler : {-double{INFINITY}, -double{FLT_MAX}}) {
    expect_attention(fused_attention([&](Values x) {
                       return exported_attention(x[0], x[1], x[2], is_earlier(x[0], 2), filler);
                     }),
                     2, false);
    expect_attention(fused_attention([&](Values x) {
                       const Value scores = raw_scores(x[0], x[1]) / 3;
                       return mixed_by(hidden_unless(is_earlier(x[0], 0), scores, filler), x[2]);
                     }),
                     0, false);
  }
  const auto masked_by = [](const std::function<Value(Value)>& visible) {
    return fused_attention(
        [&](Values x) { return exported_attention(x[0], x[1], x[2], visible(x[0]), -INFINITY); });
  };
  expect_attention(masked_by([](Value x) { return is_earlier(x, 20); }), {}, false);
  expect_attention(masked_by([](Value x) { return is_earlier(x, -1); }), {}, true);
  expect_attention(masked_by([](Value x) { return is_earlier(x, 1) & logical_not(is_earlier(x, -3)); }), {},
                   true);
}

TEST(Attention, TakesMasksAsValuesEvenIfTheyHideWholeRows) {
  const auto visible = [](Values x) { return less(0.7, x[3]); };
  for (const double filler : {-double{INFINITY}, -double{FLT_MAX}}) {
    expect_attention(
        fused_attention([&](Values x) { return exported_attention(x[0], x[1], x[2], visible(x), filler); }),
        {}, true);
  }
  expect_attention(fused_attention([&](Values x) {
                     return mixed_by(hidden_unless(visible(x), raw_scores(x[0], x[1]), -1e9), x[2]);
                   }),
                   {}, true);
}

TEST(Attention, LearnsABias) {
  expect_attention(fused_attention([](Values x) {
                     const Value scores = (x[3] + raw_scores(x[0], x[1])) * 0.5;
                     return mixed_by(hidden_unless(is_earlier(x[0], 0), scores, -INFINITY), x[2]);
                   }),
                   {}, true);
}

TEST(Attention, MovesAStoredScaleFromTheKeysToTheQueries) {
  const Spelling scaled = [](Values x) {
    return mixed_by(matmul(x[0] * x[3], swap_axes(x[1], 2, 3) * x[3]), x[2]);
  };
  std::vector<Shape> shapes = attention_shapes();
  shapes[3] = {1};
  expect_attention(fused_attention(scaled, shapes), {}, false);
  const Graph graph = fuse(graph_of(random_tensors(shapes), scaled));
  const auto is_large_product = [](const Node& node) {
    return node.as<kernels::Binary>() && element_count(node.type.shape) > 1;
  };
  EXPECT_EQ(std::ranges::count_if(graph.nodes, is_large_product), 1);
}

TEST(Attention, CapsItsScoresBeforeTheMask) {
  const std::optional<Node> node = fused_attention(
      [](Values x) { return mixed_by(tanh(raw_scores(x[0], x[1]) * 3 / 1.5) * 1.5 + x[3], x[2]); });
  ASSERT_TRUE(node);
  EXPECT_EQ(node->as<kernels::Attention>()->soft_cap, 1.5);
  EXPECT_FALSE(fused_attention([](Values x) { return mixed_by(tanh(raw_scores(x[0], x[1]) + x[3]), x[2]); }));
}

TEST(Attention, DropsTheWeightsThatTheFormulaDoes) {
  for (const bool is_causal : {false, true}) {
    const std::optional<Node> node = fused_attention([&](Values x) {
      const Value scores = tanh(raw_scores(x[0], x[1]));
      const Value weights =
          softmax(is_causal ? hidden_unless(is_earlier(x[0], 1), scores, -INFINITY) : scores + x[3], -1);
      const Value is_kept = less_equal(0.25, random_uniform(weights.builder(), weights.shape(), 2));
      return matmul(only_where(is_kept, weights * (1 / 0.75)), x[2]);
    });
    ASSERT_TRUE(node);
    EXPECT_EQ(node->as<kernels::Attention>()->dropout.value().ratio, 0.25);
  }
}

TEST(Attention, ReadsSharedHeadsOnce) {
  const Spelling grouped = [](Values x) {
    return exported_attention(x[0], with_heads_doubled(x[1]), with_heads_doubled(x[2]), is_earlier(x[0], 2),
                              -INFINITY);
  };
  const Spelling broadcast = [](Values x) { return mixed_by(raw_scores(x[0], x[1]) + x[3], x[2]); };
  expect_attention(fused_attention(grouped, attention_shapes(2)), 2, false);
  expect_attention(fused_attention(broadcast, attention_shapes(1)), {}, true);
  const Graph graph = fuse(graph_of(random_tensors(attention_shapes(2)), grouped));
  EXPECT_EQ(count_of<Broadcast>(graph), 0);
}

TEST(Attention, IsFoundInStacksOfAnyRankButNotIfItsWeightsAreRead) {
  const Spelling biased = [](Values x) { return mixed_by(raw_scores(x[0], x[1]) + x[3], x[2]); };
  expect_attention(fused_attention(biased, {{3, 4, 2}, {3, 5, 2}, {3, 5, 2}, {3, 1, 5}}), {}, true);
  expect_attention(fused_attention(biased, {{2, 3, 2, 4, 2}, {2, 3, 2, 5, 2}, {2, 3, 2, 5, 2}, {3, 1, 4, 5}}),
                   {}, true);
  EXPECT_FALSE(fused_attention([](Values x) {
    const Value weights = softmax(raw_scores(x[0], x[1]), -1);
    return concat({matmul(weights, x[2]), weights}, -1);
  }));
}

TEST(Attention, KeepsRowsApartUnlessItAttendsAlongThem) {
  for (const std::int64_t axis : {0, 1, 2}) {
    Builder builder;
    const Value x = move_axis(builder.input("x", {ElementType::float32, {2, 3, 4, 5}}), 0, axis);
    const Value y = attention(x, x, x, {.diagonal = 0});
    builder.graph().outputs = {{"y", y.index()}};
    const RowAnalysis analysis = analyse_rows(std::move(builder).finish(), std::vector<std::string>{"x"}, 2);
    EXPECT_EQ(analysis.obstacle.value_or(Obstacle{}).reason, axis == 2 ? "attends across rows" : "");
    if (axis < 2) {
      EXPECT_EQ(analysis.outputs[0].axis, axis);
    }
  }
}

TEST(Attention, RefusesShapesThatDoNotSuit) {
  expect_refusal("cannot attend to the keys float64[2, 3, 11, 3]", [] {
    graph_of(random_tensors(attention_shapes(3)), [](Values x) { return attention(x[0], x[1], x[2], {}); });
  });
}

TEST(LogLikelihood, StandsInForAModelsOwnCrossEntropyAlongAnyAxis) {
  for (const std::int64_t axis : {1, 2}) {
    const Spelling picked = [&](Values x) {
      Shape shape{2, 3, 3};
      shape[axis] = 1;
      return gather_elements(softmax(x[0], axis, true), listed(x[0], shape, {0, 2, -1, 1, 1, 0}), axis);
    };
    EXPECT_FALSE(fused_attention(picked, {{2, 3, 3}}));
    EXPECT_EQ(count_of<kernels::LogLikelihood>(fuse(graph_of(random_tensors({{2, 3, 3}}), picked))), 1);
  }
}

}  // namespace
}  // namespace troupe::graph
