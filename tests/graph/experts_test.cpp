#include "graph/experts.h"

#include "graph/differentiate.h"
#include "graph/fuse.h"
#include "graph/support.h"

namespace troupe::graph {
namespace {

/// Compares the value and the gradients with those of the gather and the product, whose rules finite
/// differences check. The operands are 4 experts and 7 rows.
void expect_grouped(const std::function<Value(Value gathered, Value rows)>& multiply, const Shape& experts) {
  const std::vector<Tensor> parameters = random_tensors({experts, {7, 5}});
  const Graph plain = with_separate_origins(graph_of(parameters, [&](Values x) {
    const Value y = multiply(gather(x[0], listed(x[0], {7}, {3, 0, -1, 0, 2, 3, 3}), 0), x[1]);
    return reshape(sum(y * y, all_axes(y)), {});
  }));
  const Graph fused = fuse(plain);
  EXPECT_EQ(count_of<kernels::GroupedMatMul>(fused), 1);
  const Graph expected_graph = differentiate(plain, {true, true});
  const Graph actual_graph = differentiate(fused, {true, true});
  expect_ordered(actual_graph);
  for (const Node& node : actual_graph.nodes)
    EXPECT_LE(element_count(node.type.shape), element_count(experts));
  const Interpreter expected{expected_graph, {}, parameters};
  const Interpreter actual{actual_graph, {}, parameters};
  expect_near(numbers_of(actual.outputs().at("y")), numbers_of(expected.outputs().at("y")), 1e-12);
  for (const ParameterIndex index : {0, 1})
    expect_near(numbers_of(actual.gradient(index).value()), numbers_of(expected.gradient(index).value()),
                1e-12);
}

TEST(Experts, AreNotCopiedForEachRowHoweverTheProductIsSpelt) {
  expect_grouped([](Value w, Value x) { return matmul(w, unsqueeze(x, 2)); }, {4, 3, 5});
  expect_grouped([](Value w, Value x) { return matmul(unsqueeze(x, 1), w); }, {4, 5, 3});
  expect_grouped([](Value w, Value x) { return matmul(swap_axes(w, 1, 2), unsqueeze(x, 2)); }, {4, 5, 3});
  expect_grouped([](Value w, Value x) { return matmul(unsqueeze(x, 1), swap_axes(w, 1, 2)); }, {4, 3, 5});
}

TEST(Experts, ThatDoNotExistAreStillRefused) {
  const std::vector<Tensor> parameters{random_tensors({{4, 3, 5}})[0], random_tensors({{2, 5, 1}})[0],
                                       Tensor::of<std::int64_t>({2}, {1, 4})};
  const Graph fused =
      fuse(graph_of(parameters, [](Values x) { return matmul(gather(x[0], x[2], 0), x[1]); }));
  EXPECT_EQ(count_of<kernels::GroupedMatMul>(fused), 1);
  expect_refusal("index 4 is out of range", [&] { std::ignore = Interpreter{fused, {}, parameters}; });
}

}  // namespace
}  // namespace troupe::graph
