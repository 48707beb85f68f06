// What published language models bring: caches, merged branches and quantised weights.

#include "cli/command.h"
#include "models/onnx_file.h"
#include "troupe/pipeline.h"

namespace troupe::cli {
namespace {

using test::OnnxFile;
using test::random_floats;
using testing::HasSubstr;
using testing::Not;
using enum ElementType;

class Published : public Command {
 protected:
  static std::size_t weight_bytes(const nlohmann::json& report) {
    std::size_t total = 0;
    for (const auto& stage : report["stages"]) total += stage["weight_bytes"].get<std::size_t>();
    return total;
  }
};

std::string contrib(OnnxFile& file, const std::string& type, std::vector<std::string> operands,
                    test::OnnxAttributes attributes = {}, std::string name = {}) {
  std::string output = file.node(type, std::move(operands), std::move(attributes), std::move(name));
  file.nodes.back().domain = "com.microsoft";
  return output;
}

Tensor random_bytes(const Shape& shape, std::uint64_t seed) {
  const Tensor wide = test::random_integers(shape, seed, 256);
  return Tensor::of<std::uint8_t>(shape,
                                  {wide.values<std::int64_t>().begin(), wide.values<std::int64_t>().end()});
}

/// One head of size 4, whose queries, keys and values are the input.
OnnxFile cached_attention() {
  OnnxFile file;
  const std::string x = file.input("x", float32, {"batch", "tokens", 4});
  const std::string keys = file.input("past_key_values.0.key", float32, {"batch", 1, "past", 4});
  const std::string values = file.input("past_key_values.0.value", float32, {"batch", 1, "past", 4});
  contrib(file, "GroupQueryAttention",
          {x, x, x, keys, values, file.input("last", int32, {"batch"}), file.input("total", int32, {})},
          {{"num_heads", 1}, {"kv_num_heads", 1}});
  file.outputs = file.nodes.back().outputs = {"y", "present.0.key", "present.0.value"};
  return file;
}

Tensors tokens_of(const std::vector<float>& numbers, std::int32_t total) {
  return {{"x", Tensor::of<float>({2, std::ssize(numbers) / 8, 4}, numbers)},
          {"last", Tensor::of<std::int32_t>({2}, {total - 1, total - 1})},
          {"total", Tensor::of<std::int32_t>({}, {total})}};
}

TEST_F(Published, ACacheIsEmptyUnlessGivenAndThenCarriesOn) {
  cached_attention().save("model.onnx");
  const std::string run = "run model.onnx --devices cpu,cpu --micro-batches 2 --input in.npz --output ";
  save_tensors("in.npz", tokens_of({1, 0, 2, 0, 0, 1, 1, 1, /**/ 2, 1, 0, 0, 1, 0, 0, 3}, 2));
  EXPECT_THAT(troupe(run + "both.npz --outputs y").errors, HasSubstr("the cache is taken as empty"));
  EXPECT_THAT(io::open_tensors("both.npz").names(), testing::ElementsAre("y"));

  save_tensors("in.npz", tokens_of({1, 0, 2, 0, /**/ 2, 1, 0, 0}, 1));
  ASSERT_EQ(troupe(run + "first.npz").status, 0);
  Tensors next = tokens_of({0, 1, 1, 1, /**/ 1, 0, 0, 3}, 2);
  next["past_key_values.0.key"] = tensor_in("first.npz", "present.0.key");
  save_tensors("in.npz", next);
  expect_exit(2, run + "second.npz", "\"past_key_values.0.value\" is not given");

  next["past_key_values.0.value"] = tensor_in("first.npz", "present.0.value");
  save_tensors("in.npz", next);
  EXPECT_THAT(troupe(run + "second.npz").errors, Not(HasSubstr("taken as")));
  std::vector<float> expected = floats_in("both.npz", "y");
  expected.erase(expected.begin() + 8, expected.begin() + 12);
  expected.erase(expected.begin(), expected.begin() + 4);
  EXPECT_THAT(floats_in("second.npz", "y"), near(expected));

  next["last"] = Tensor::of<std::int32_t>({2}, {1, 5});
  save_tensors("in.npz", next);
  EXPECT_THAT(troupe(run + "beyond.npz").errors, HasSubstr("out of range"));
}

TEST_F(Published, AnEmptyCacheFollowsTheLargestShapes) {
  cached_attention().save("model.onnx");
  reported(
      "plan model.onnx --shape x=2x3x4 --shape last=2 --set total=3 --max-shape x=8x3x4 --max-shape last=8");
}

/// Both branches read the same three matrices, with other nodes between them.
OnnxFile merged_decoder(std::int64_t width) {
  OnnxFile file;
  file.input("x", float32, {"batch", width});
  file.input("past_key_values.0.key", float32, {"batch", "past", width});
  const auto with_cache = std::make_shared<test::OnnxGraph>();
  const auto without = std::make_shared<test::OnnxGraph>();
  std::string cached =
      with_cache->node("ReduceMax", {"past_key_values.0.key", with_cache->integers({1})}, {{"keepdims", 0}});
  std::string fresh = "x";
  for (int layer = 0; layer < 3; ++layer) {
    const std::string weight =
        file.initializer(fmt::format("w{}", layer), random_floats({width, width}, layer, 0.1F));
    cached = with_cache->node("MatMul", {cached, weight}, {}, fmt::format("cached{}", layer));
    fresh =
        without->node("Tanh", {without->node("MatMul", {fresh, weight}, {}, fmt::format("fresh{}", layer))});
  }
  with_cache->output("cached", cached);
  without->output("fresh", fresh);
  file.output("y", file.node("If", {file.input("use_cache_branch", boolean, {1})},
                             {{"then_branch", with_cache}, {"else_branch", without}}));
  return file;
}

TEST_F(Published, BothBranchesOfAMergedDecoderRunUnderTheSameCuts) {
  constexpr std::int64_t width = 256;
  merged_decoder(width).save("model.onnx");
  const Tensors prompt{{"x", random_floats({2, width}, 1)}};
  Tensors next = prompt;
  next["past_key_values.0.key"] = random_floats({2, 3, width}, 2);
  save_tensors("prompt.npz", prompt);
  save_tensors("next.npz", next);
  EXPECT_THAT(troupe("run model.onnx --input prompt.npz --output a.npz").errors,
              HasSubstr("use_cache_branch is not given, so it is taken as false"));
  EXPECT_THAT(troupe("run model.onnx --input next.npz --output b.npz").errors, HasSubstr("taken as true"));

  // A saved plan is never cut anew, and a device has room for one matrix.
  const std::string devices = "cpu@700KiB,cpu@700KiB,cpu@700KiB";
  for (const auto& [first, second] : {std::pair{"prompt", "next"}, {"next", "prompt"}}) {
    const std::string plan = "plan model.onnx --threads 1 --devices " + devices;
    reported(fmt::format("{} --input {}.npz --save-plan plan.json", plan, first));
    const auto report = reported(fmt::format("{} --input {}.npz --plan plan.json", plan, second));
    for (const auto& stage : report["stages"]) EXPECT_EQ(stage["weight_bytes"], width * width * 4) << first;
  }

  Pipeline pipeline{"model.onnx", {.devices = parse_devices("cpu,cpu,cpu")}};
  for (const auto& [inputs, answer] : {std::pair{prompt, "a.npz"}, {next, "b.npz"}, {prompt, "a.npz"}}) {
    const Tensor y = pipeline.submit(inputs).get().at("y");
    EXPECT_THAT(floats_in(answer, "y"), near(y.values<float>()));
  }
  for (const StageStatistics& stage : pipeline.statistics())
    EXPECT_LT(stage.state.count(), 2 * width * width * 4);
}

/// An embedding and a classifier that share one table of 4-bit codes.
struct QuantizedTable {
  static constexpr std::int64_t words = 40'000;
  static constexpr std::int64_t width = 256;
  static constexpr std::int64_t block = 32;
  static constexpr std::size_t bytes = words * (width / 2 + width / block * 4);

  double weight(std::int64_t word, std::int64_t place) const {
    const int byte = codes.values<std::uint8_t>()[(word * width + place) / 2];
    return ((place % 2 == 0 ? byte % 16 : byte / 16) - 8.0) *
           scales.values<float>()[(word * width + place) / block];
  }

  OnnxFile model() const {
    OnnxFile file;
    file.initializer("codes", codes);
    file.initializer("scales", scales);
    std::string x =
        contrib(file, "GatherBlockQuantized", {"codes", file.input("ids", int64, {"batch"}), "scales"},
                {{"block_size", block}});
    x = file.node("Add",
                  {x, file.initializer("shift", Tensor::of({width}, std::vector<float>(width, 0.5F)))});
    file.output("y", contrib(file, "MatMulNBits", {x, "codes", "scales"},
                             {{"K", width}, {"N", words}, {"block_size", block}}, "/lm_head/MatMul"));
    return file;
  }

  Tensor codes = random_bytes({words, width / 2}, 1);
  Tensor scales = random_floats({words, width / block}, 2, 0.01F);
};

TEST_F(Published, QuantisedWeightsStayPackedAndAreNeverAllNumbers) {
  const QuantizedTable table;
  table.model().save("model.onnx");
  const std::vector<std::int64_t> ids{7, -1};
  save_tensors("in.npz", {{"ids", Tensor::of({2}, ids)}, {"labels", Tensor::of<std::int64_t>({2}, {1, 2})}});
  // As float32 the table has 39 MiB.
  const std::string flags = " --devices cpu@17MiB --threads 1";
  EXPECT_EQ(weight_bytes(reported("run model.onnx --input in.npz --output out.npz" + flags)),
            table.bytes + table.width * 4);

  std::vector<double> expected;
  const std::vector<float> all = floats_in("out.npz", "y");
  std::vector<float> actual;
  for (std::int64_t place = 0; place < 2 * table.words; place += 97) {
    const std::int64_t id = (ids[place / table.words] + table.words) % table.words;
    double total = 0;
    for (std::int64_t i = 0; i < table.width; ++i)
      total += (table.weight(id, i) + 0.5) * table.weight(place % table.words, i);
    expected.push_back(total);
    actual.push_back(all[place]);
  }
  EXPECT_THAT(actual, near(expected));

  const auto trained = reported(
      "train model.onnx --data in.npz --steps 2 --lr 0.01 --trainable shift --recompute none" + flags);
  EXPECT_LT(trained["losses"][1], trained["losses"][0]);

  save_tensors("in.npz", {{"ids", Tensor::of<std::int64_t>({1}, {table.words})}});
  EXPECT_THAT(troupe("run model.onnx --input in.npz --output bad.npz").errors, HasSubstr("out of range"));
}

TEST_F(Published, ADequantisedWeightIsMadeOnTheStageThatReadsIt) {
  OnnxFile file;
  std::string x = file.input("x", float32, {"batch", 64});
  std::vector<std::string> weights;
  for (const char* name : {"a", "b"})
    weights.push_back(file.node("DequantizeLinear",
                                {file.initializer(name, random_bytes({64, 64}, 1)), file.number(0.01F)}));
  file.output("y", file.node("MatMul", {file.node("MatMul", {x, weights[0]}), weights[1]}, {}, "second"));
  file.save("model.onnx");
  for (const auto& stage : reported("plan model.onnx --shape x=2x64 --devices cpu,cpu --cut second")
                               .at("stages")
                               .get<std::vector<nlohmann::json>>())
    EXPECT_EQ(stage["weight_bytes"], 64 * 64);
}

TEST_F(Published, DynamicQuantisationHasAScaleForEachMicroBatch) {
  OnnxFile file;
  file.nodes.push_back(
      {"DynamicQuantizeLinear", {file.input("x", float32, {"batch", 8})}, {"codes", "scale", "zero"}});
  const std::string sums =
      file.node("MatMulInteger", {"codes", file.initializer("w", random_bytes({8, 9}, 1)), "zero"});
  file.output("y", file.node("Mul", {file.node("Cast", {sums}, {{"to", 1}}), "scale"}));
  file.save("model.onnx");
  const Tensor x = random_floats({4, 8}, 2);
  const std::string run = "run model.onnx --devices cpu,cpu --input in.npz --output out.npz";
  std::vector<float> apart;
  for (const std::int64_t first : {0, 2}) {
    save_tensors("in.npz", {{"x", x.rows(first, 2)}});
    EXPECT_EQ(reported(run)["micro_batches"], 1) << "it is not divided unasked";
    std::ranges::copy(floats_in("out.npz", "y"), std::back_inserter(apart));
  }
  save_tensors("in.npz", {{"x", x}});
  EXPECT_THAT(troupe(run + " --micro-batches 2").errors, HasSubstr("their scale is per micro-batch"));
  EXPECT_EQ(floats_in("out.npz", "y"), apart);
}

TEST_F(Published, IntegerProductsAreExactInEveryPrecision) {
  OnnxFile file;
  const Tensor codes = random_bytes({2, 300}, 1);
  const Tensor weights = random_bytes({300, 9}, 2);
  file.output("y", file.node("MatMulInteger",
                             {file.input("x", uint8, {"batch", 300}), file.initializer("w", weights)}));
  file.save("model.onnx");
  save_tensors("in.npz", {{"x", codes}});
  std::vector<std::int32_t> sums(18);
  for (std::size_t place = 0; place < sums.size(); ++place) {
    for (std::size_t i = 0; i < 300; ++i)
      sums[place] += codes.values<std::uint8_t>()[place / 9 * 300 + i] *
                     weights.values<std::uint8_t>()[i * 9 + place % 9];
  }
  for (const std::string precision : {"fp16", "bf16"}) {
    ASSERT_EQ(troupe("run model.onnx --devices cpu --input in.npz --output out.npz --precision " + precision)
                  .status,
              0);
    const Tensor y = tensor_in("out.npz", "y");
    EXPECT_TRUE(std::ranges::equal(y.values<std::int32_t>(), sums)) << precision;
  }
}

TEST_F(Published, StandardAttentionHoldsNoScoresWithGroupedHeadsAndAMask) {
  for (const int is_causal : {0, 1}) {
    OnnxFile file;
    file.opset = 23;
    const std::string keys = file.input("keys", float32, {1, 2, 4096, 8});
    file.output("y", file.node("Attention",
                               {file.input("queries", float32, {1, 4, 4096, 8}), keys, keys,
                                file.input("mask", boolean, {1, 4096})},
                               {{"is_causal", is_causal}}));
    file.save("model.onnx");
    // The scores would take 256 MiB.
    const auto result = troupe(
        "plan model.onnx --devices cpu@16MiB --shape keys=1x2x4096x8 --shape queries=1x4x4096x8 --shape "
        "mask=1x4096");
    EXPECT_EQ(result.status, 0) << result.errors;
  }
}

TEST_F(Published, WhatAnOperatorAsksBeyondItsFormulaIsRefusedByName) {
  const std::string plan = "plan model.onnx --shape x=2x1x4 --shape last=2 --set total=1";
  OnnxFile file = cached_attention();
  file.nodes.back().attributes.insert(
      {{"sliding_window_cache", 1}, {"k_quant_type", "PER_TENSOR"}, {"novel", 1}});
  file.save("model.onnx");
  for (const char* feature : {"sliding_window_cache = 1", "k_quant_type = PER_TENSOR", "the attribute novel"})
    expect_exit(2, plan, fmt::format("GroupQueryAttention with {}", feature));

  file = cached_attention();
  file.nodes.back().inputs.resize(16);
  file.nodes.back().inputs.emplace_back("last");
  file.save("model.onnx");
  expect_exit(2, plan, "does not support its input query_seqlens");
}

TEST_F(Published, InspectListsAModelEvenIfItCannotRun) {
  OnnxFile file;
  file.data_file = "absent.data";
  const std::string x = file.input("x", float32, {"batch", 4});
  const std::string y =
      file.node("MatMul", {x, file.initializer("val_7", random_floats({4, 300}, 1))}, {}, "/body/fc/MatMul");
  file.output("y", y);
  file.save("model.onnx");
  EXPECT_THAT(troupe("inspect model.onnx").out, HasSubstr("troupe supports all"));

  file.output("z", contrib(file, "Unheard", {"y", file.initializer("experts", random_floats({2, 300}, 2))},
                           {}, "/body/moe/Unheard"));
  file.save("model.onnx");
  std::filesystem::remove(file.data_file);
  const Outcome outcome = troupe("inspect model.onnx");
  EXPECT_EQ(outcome.status, 0) << outcome.errors;
  for (const char* line : {"\nx +float32\\[batch, 4\\]", "\nz ",
                           "\nval_7 +float32\\[4, 300\\] +4.7 KiB +body.fc", "\nexperts .* body.moe",
                           "\nMatMul +1", "the operator com.microsoft.Unheard, at \"/body/moe/Unheard\""})
    EXPECT_THAT(outcome.out, testing::ContainsRegex(line));
  expect_exit(2, "inspect language.npz", "cannot load");
}

}  // namespace
}  // namespace troupe::cli
