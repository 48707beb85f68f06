#include "graph/fuse.h"
#include "graph/rows.h"
#include "graph/support.h"
#include "graph/trainable.h"

namespace troupe::graph {
namespace {

enum class Verdict : std::uint8_t { independent, obstructed };

/// Analyses a formula over a split input of [3, 3, 4]. Its second axis is as long as its first, to mislead.
RowAnalysis rows_of(const std::function<Value(Value)>& formula) {
  FormulaModel model;
  model.add_input("x", {ElementType::float32, {3, 4}});
  model.add_node("before", [](const auto& in) { return relu(in["x"]); });
  model.add_node("formula", [&](const auto& in) { return formula(in["before"]); });
  model.add_node("after", [](const auto& in) { return abs(in["formula"]); });
  model.outputs = {"after"};
  return analyse_rows(model.lower_rows(3), std::vector<std::string>{"x"}, 3);
}

using RowFormulas = std::vector<std::function<Value(Value)>>;

void expect_verdict(Verdict verdict, OutputRows output, const RowFormulas& formulas) {
  for (const auto& formula : formulas) {
    SCOPED_TRACE(&formula - formulas.data());
    const RowAnalysis analysis = rows_of(formula);
    const Obstacle obstacle = analysis.obstacle.value_or(Obstacle{});
    EXPECT_EQ(analysis.obstacle.has_value(), verdict == Verdict::obstructed) << obstacle.reason;
    EXPECT_EQ(obstacle.origin, verdict == Verdict::independent ? 0 : 1);
    EXPECT_EQ(analysis.outputs, std::vector{output});
  }
}

Value weight_like(Value x, const Shape& shape) { return x.builder().parameter(0, {x.element(), shape}); }
Value row_numbers(Value x) { return reshape(iota(x.builder(), 3), {3, 1}); }
Value time_major(Value x) { return reshape(swap_axes(x, 0, 1), {9, 4}); }
Value busiest_step(Value x) { return squeeze(arg_reduce(Reduction::maximum, sum(x, {2}), 1), 2); }

constexpr OutputRows on_first_axis{OutputRows::Kind::along_axis, 0};
constexpr OutputRows tangled_rows{OutputRows::Kind::tangled};

TEST(Rows, AreFollowedThroughOrdinaryLayers) {
  const kernels::Window window{{2}, {1}, {1}, {0}};
  expect_verdict(
      Verdict::independent, on_first_axis,
      {[](Value x) { return reshape(matmul(x, weight_like(x, {4, 2})), {9, 2}); },
       [](Value x) { return matmul(softmax(matmul(x, swap_axes(x, 1, 2)), -1), x); },
       [](Value x) { return scan(Reduction::sum, flip(mean(x, {1}), 2), 2); },
       [](Value x) { return gather(weight_like(x, {9, 2}), cast(x, ElementType::int64), 0); },
       [&](Value x) { return convolve({{}, window}, {x, weight_like(x, {5, 3, 2})}, {3, 5, 3}); },
       [&](Value x) { return pool({kernels::Pool::Kind::maximum, window}, x, {3}); },
       [](Value x) { return x * random_uniform(x.builder(), x.shape(), 3); },
       [](Value x) { return reshape(reshape(x, {2, 18}), {3, 12}); },
       // Time steps, cut from and joined along an axis that they share with the rows.
       [](Value x) { return slice(time_major(x), 0, 3, 3); },
       [](Value x) { return sum(swap_axes(reshape(concat({x, exp(x)}, 0), {2, 3, 12}), 0, 1), {1}); }});
}

TEST(Rows, MeetValuesThatWereMadeForTheBatchButAreAlikeInEachRow) {
  expect_verdict(
      Verdict::independent, on_first_axis,
      {[](Value x) { return concat({broadcast_to(weight_like(x, {4}), {3, 1, 4}), x}, 1); },
       [](Value x) {
         return x + matmul(broadcast_to(weight_like(x, {3, 4}), {3, 3, 4}), weight_like(x, {4, 4}));
       },
       [](Value x) { return x + cast(scan(Reduction::sum, full(x.builder(), x.type(), 1), 1), x.element()); },
       [](Value x) {
         const Value positions = broadcast_to(iota(x.builder(), 30000, x.element()), {3, 30000});
         return concat({reshape(x, {3, 12}), exp(positions)}, 1);
       }});
}

TEST(Rows, MayBeIndexedByTheirOwnNumber) {
  expect_verdict(
      Verdict::independent, on_first_axis,
      {[](Value x) { return gather(x, iota(x.builder(), 3), 0); },
       [](Value x) { return gather(reshape(x, {36}), row_numbers(x) * 12 + listed(x, {2}, {7, 1}), 0); },
       [](Value x) { return gather(time_major(x), row_numbers(x) + listed(x, {2}, {6, 0}), 0); },
       [](Value x) { return gather(reshape(x, {9, 4}), row_numbers(x) * 3 + busiest_step(x), 0); },
       [](Value x) {
         const Value pairs = concat({row_numbers(x), busiest_step(x)}, 1);
         const Value offsets = gather(iota(x.builder(), 3) * 3, slice(pairs, 1, 0, 1), 0);
         return gather(reshape(x, {9, 4}), offsets + slice(pairs, 1, 1, 1), 0);
       },
       [](Value x) {
         const Value blank = full(x.builder(), {x.element(), {6, 4}}, 0);
         return scatter_elements(blank, row_numbers(x) * 2 + 1, squeeze(sum(x, {1}), 1), 0,
                                 Reduction::replace);
       }});
}

TEST(Rows, OfAnOutputMayLieElsewhereOrNowhere) {
  expect_verdict(
      Verdict::independent, {OutputRows::Kind::along_axis, 1},
      {[](Value x) { return swap_axes(x, 0, 1); },
       [](Value x) { return matmul(weight_like(x, {2, 12}), swap_axes(reshape(x, {3, 12}), 0, 1)); }});
  expect_verdict(Verdict::independent, tangled_rows, {time_major, [](Value x) { return concat({x, x}, 0); }});
  expect_verdict(Verdict::independent, {}, {[](Value x) { return weight_like(x, {3, 4}); }});
}

TEST(Rows, ThatMixAreReportedWithTheirOrigin) {
  expect_verdict(
      Verdict::obstructed, tangled_rows,
      {[](Value x) { return x - mean(x, {0}); }, [](Value x) { return sum(reshape(x, {9, 4}), {0}); },
       [](Value x) { return softmax(x, 0); }, [](Value x) { return scan(Reduction::sum, x, 0); },
       [](Value x) { return sort_positions(x, 0, false); }, [](Value x) { return flip(x, 0); },
       [](Value x) { return slice(x, 0, 0, 1); }, [](Value x) { return slice(time_major(x), 0, 1, 3); },
       [](Value x) { return pad(x, scalar_like(x, 0), {4, 3, 4}, {1, 0, 0}); },
       [](Value x) { return concat({weight_like(x, {1, 3, 4}), x}, 0); },
       [](Value x) { return x + swap_axes(x, 0, 1); },
       [](Value x) { return matmul(reshape(x, {3, 12}), swap_axes(reshape(x, {3, 12}), 0, 1)); },
       [](Value x) { return matmul(weight_like(x, {3, 3}), reshape(x, {3, 12})); },
       [](Value x) { return gather(x, listed(x, {3}, {0, 2, 1}), 0); },
       [](Value x) { return gather(reshape(x, {36}), row_numbers(x) * 13, 0); },
       [](Value x) { return x + weight_like(x, {3, 1, 1}); },
       [](Value x) { return x + cast(unsqueeze(row_numbers(x), 1), x.element()); },
       [](Value x) { return cast(row_numbers(x) + busiest_step(x), x.element()); }});
}

TEST(Rows, ThatCannotBeFollowedAreReportedToo) {
  expect_verdict(
      Verdict::obstructed, tangled_rows,
      {[](Value x) { return sum(reshape(x, {2, 18}), {1}); },
       [](Value x) { return gather(x, busiest_step(x), 0); },
       [](Value x) { return gather(iota(x.builder(), 4), row_numbers(x) + 2 - busiest_step(x), 0); }});
  const std::vector<std::string> split{"tokens", "features"};
  EXPECT_EQ(analyse_rows(random_model(0)->lower_rows(1), split, 1).outputs.front(), OutputRows{});
  expect_refusal("does not have 3 rows", [&] { analyse_rows(random_model(0)->lower_rows(2), split, 3); });
}

TEST(Rows, OfRandomModelsAreIndependent) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const auto rows = static_cast<std::int64_t>(2 + seed % 5);
    const Graph graph = random_model(seed)->lower_rows(rows);
    const RowAnalysis analysis = analyse_rows(seed % 2 == 0 ? graph : fuse(graph),
                                              std::vector<std::string>{"tokens", "features"}, rows);
    EXPECT_FALSE(analysis.obstacle) << seed << ": " << analysis.obstacle->reason;
    EXPECT_EQ(analysis.outputs, std::vector(graph.outputs.size(), on_first_axis)) << seed;
  }
}

/// One attention layer with every kind of buffer. The names of its weights start with "learned".
FormulaModel model_with_buffers() {
  FormulaModel model;
  model.add_input("x", {ElementType::float32, {3, 4}});
  const std::vector<std::pair<std::string, Shape>> shapes{
      {"center", {4}},       {"deviation", {4}},         {"learned positions", {3, 4}},
      {"frequencies", {4}},  {"learned matrix", {4, 4}}, {"learned bias", {4}},
      {"cosines", {8, 4}},   {"sines", {8, 4}},          {"mask", {2, 1, 1, 3}},
      {"gate", {3, 3}},      {"temperature", {}},        {"factor", {1}},
      {"learned gain", {4}}, {"learned head", {4, 1}},   {"learned offset", {1}},
      {"unused", {4}},       {"variance", {4}}};
  for (const auto& [name, shape] : shapes)
    model.add_parameter(name, random_tensors({shape}, ElementType::float32)[0]);
  model.parameters.back().learnable = false;
  model.parameters[4].tied_copies = {"val_7"};
  for (const std::size_t index : {4, 8}) model.parameters[index].module_paths = {"layers.0.attention"};

  model.add_node("standard", [](const auto& in) { return (in["x"] - in["center"]) / in["deviation"]; });
  model.add_node("placed", [](const auto& in) {
    const Value angles = unsqueeze(iota(in.builder, 3, ElementType::float32), 1) * in["frequencies"];
    return in["standard"] + in["learned positions"] + unary(UnaryFunction::sin, angles);
  });
  model.add_node(
      "keys", [](const auto& in) { return matmul(in["placed"], in["learned matrix"]) + in["learned bias"]; });
  model.add_node("rotated", [](const auto& in) {
    return in["keys"] * slice(in["cosines"], 0, 0, 3) + flip(in["keys"], -1) * slice(in["sines"], 0, 0, 3);
  });
  model.add_node("attended", [](const auto& in) {
    const Value scores =
        matmul(in["rotated"], swap_axes(in["rotated"], 1, 2)) / in["temperature"] + in["mask"];
    return matmul(softmax(select(less(in["gate"], 0), scores, scalar_like(scores, -9)), -1), in["keys"]);
  });
  model.add_node("scaled", [](const auto& in) {
    return in["attended"] * in["factor"] * in["learned gain"] * in["variance"];
  });
  model.add_node("head", [](const auto& in) { return matmul(in["scaled"], in["learned head"]); }, "MatMul");
  model.add_node("y", [](const auto& in) { return in["head"] + in["learned offset"]; });
  model.outputs = {"y"};
  return model;
}

TEST(Trainable, ByDefaultAreWeightsAndNotBuffers) {
  const FormulaModel model = model_with_buffers();
  for (const Graph& graph : {model.lower_rows(1), fuse(model.lower_rows(2))}) {
    const std::vector<bool> trained = default_trainable(model, graph);
    for (std::size_t index = 0; index < model.parameters.size(); ++index) {
      const std::string& name = model.parameters[index].name;
      EXPECT_EQ(trained[index], name.starts_with("learned")) << name;
    }
  }
}

TEST(Trainable, LeaveOutTheOnesAndZerosOfAnExportedGroupNormalization) {
  FormulaModel model;
  model.add_input("x", {ElementType::float32, {4, 3}});
  model.add_parameter("per group", random_tensors({{2}}, ElementType::float32)[0]);
  model.add_parameter("per channel", random_tensors({{4, 1}}, ElementType::float32)[0]);
  model.add_node("groups", [](const auto& in) { return reshape(in["x"], {-1, 2, 6}); });
  const auto instances = [](const auto& in) {
    return normalize({}, in["groups"], scalar_like(in["x"], 1), {}) * unsqueeze(in["per group"], 1);
  };
  model.add_node("instances", instances, "InstanceNormalization");
  model.add_node("channels", [](const auto& in) { return reshape(in["instances"], in["x"].shape()); });
  model.add_node("y", [](const auto& in) { return in["channels"] * in["per channel"]; });
  model.outputs = {"y"};
  EXPECT_EQ(default_trainable(model, model.lower_rows(2)), (std::vector{false, true}));
  model.outputs = {"instances"};
  EXPECT_EQ(default_trainable(model, model.lower_rows(2)), (std::vector{true, false}));
}

TEST(Trainable, AreChosenByPatterns) {
  using Names = std::vector<std::string>;
  const FormulaModel model = model_with_buffers();
  const auto chosen = [&](const TrainablePatterns& patterns) {
    const std::vector<bool> flags = choose_trainable(model, model.lower_rows(2), patterns);
    Names names;
    for (std::size_t index = 0; index < flags.size(); ++index) {
      if (flags[index]) names.push_back(model.parameters[index].name);
    }
    return names;
  };
  EXPECT_EQ(chosen({{"layers.?.*"}}), Names{"learned matrix"});
  EXPECT_EQ(chosen({{"val_7", "MatMul"}}), (Names{"learned matrix", "learned head"}));
  EXPECT_EQ(chosen({{"temp*"}}), Names{"temperature"});
  EXPECT_EQ(chosen({{}, {"* [pmbg]*"}}), (Names{"learned head", "learned offset"}));
  EXPECT_EQ(chosen({{"keys"}, {"*bias"}}), Names{"learned matrix"});
  expect_refusal(R"("layers" matches no parameter)", [&] { chosen({{"layers"}}); });
  expect_refusal(R"("Learned*" matches no parameter)", [&] { chosen({{}, {"Learned*"}}); });
  expect_refusal("cannot be trained", [&] { chosen({{"variance"}}); });
  expect_refusal("nothing is left", [&] { chosen({{}, {"*"}}); });
}

}  // namespace
}  // namespace troupe::graph
