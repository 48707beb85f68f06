// What the analysis accepts, and what it refuses.

#include "generate/support.h"

namespace troupe::test {
namespace {

OnnxNode& first_of(OnnxFile& file, const std::string& type) {
  return *std::ranges::find(file.nodes, type, &OnnxNode::type);
}

/// A GPT whose logits go through more nodes.
OnnxFile gpt_with(const std::function<std::string(OnnxFile&, const std::string&)>& ending) {
  OnnxFile file = tiny_gpt();
  file.outputs.clear();
  file.nodes.back().outputs = {"scores"};
  file.output("logits", ending(file, "scores"));
  return file;
}

Generator generator_of(const OnnxFile& file, const GeneratorOptions& limits = {}) {
  return Generator{model_from(file), on_hosts(1), limits};
}

void expect_same_as_gpt(const OnnxFile& file) {
  Generator generator = generator_of(file);
  const Tokens prompt = random_tokens(5, 1);
  PlainGraph{model_from(tiny_gpt())}.expect_to_give(
      prompt, tokens_for(generator, prompt, {.max_new_tokens = 6}), true);
}

TEST(Proof, TakesAnExportThatKeepsOnlyItsLastToken) {
  expect_same_as_gpt(gpt_with([](OnnxFile& file, const std::string& x) {
    const std::string last =
        file.node("Slice", {x, file.integers({-1}), file.integers({INT64_MAX}), file.integers({1})});
    return file.node("Add", {last, file.number(1)});
  }));
}

TEST(Proof, TakesAnExportOfOneShape) {
  OnnxFile file = tiny_gpt();
  file.inputs[0].dimensions = {2, 12};
  expect_same_as_gpt(file);
  EXPECT_EQ(generator_of(file).max_context(), 12);
}

TEST(Proof, TakesTheContextFromTheTableOfPositions) {
  EXPECT_EQ(generator_of(tiny_gpt({.positions = 37})).max_context(), 37);
  EXPECT_REFUSAL("at most 37 tokens", generator_of(tiny_gpt({.positions = 37}), {.max_context = 38}));
}

TEST(Proof, RefusesAttentionToLaterTokens) {
  OnnxFile file = tiny_gpt();
  first_of(file, "LessOrEqual").type = "GreaterOrEqual";
  EXPECT_REFUSAL("lets a token attend to later ones", generator_of(file));
}

TEST(Proof, RefusesAMaskThatIsCausalOnlyForShortPrompts) {
  OnnxFile file = tiny_gpt();
  const auto mask = std::ranges::find(file.nodes, "LessOrEqual", &OnnxNode::type);
  const std::string visible = std::exchange(mask->outputs[0], "causal");
  file.initializer("special", Tensor::of<std::int64_t>({}, {11}));
  file.nodes.insert(mask + 1, {{"Equal", {mask->inputs[0], "special"}, {"global"}},
                               {"Or", {"causal", "global"}, {visible}}});
  EXPECT_REFUSAL("has a mask that is neither causal nor a sliding window", generator_of(file));
  EXPECT_EQ(generator_of(file, {.max_context = 11}).max_context(), 11);
}

TEST(Proof, RefusesAnyOtherMixingOfTokensByItsNode) {
  EXPECT_REFUSAL("node \"mixer\" (CumSum)", generator_of(gpt_with([](OnnxFile& file, const std::string& x) {
                   return file.node("CumSum", {x, file.constant(Tensor::of<std::int64_t>({}, {1}))}, {},
                                    "mixer");
                 })));
  EXPECT_REFUSAL("node \"mixer\" (Softmax)", generator_of(gpt_with([](OnnxFile& file, const std::string& x) {
                   return file.node("Softmax", {x}, {{"axis", 1}}, "mixer");
                 })));
}

TEST(Proof, RefusesADependenceOnTheTotalLength) {
  const OnnxFile scaled = gpt_with([](OnnxFile& file, const std::string& x) {
    const std::string length = file.node("Gather", {file.node("Shape", {x}), file.integers({1})});
    return file.node("Mul", {x, file.node("Cast", {length}, {{"to", 1}})}, {}, "scale");
  });
  EXPECT_REFUSAL("treats a token otherwise among 16 than among 3", generator_of(scaled));
}

TEST(Proof, RefusesWhatIsNoLanguageModel) {
  EXPECT_REFUSAL("the model cannot generate", generator_of(tiny_mlp()));
  EXPECT_REFUSAL("they are not logits", generator_of(bigram_model(random_floats({32, 8}, 1))));
}

}  // namespace
}  // namespace troupe::test
