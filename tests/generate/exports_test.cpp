// Files of real exporters, against the tokens of `transformers`.

#include "generate/support.h"
#include "io/catalog.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::test {
namespace {

class Exports : public testing::TestWithParam<std::string> {
 protected:
  void expect_answers_on(const std::string& devices, const GeneratorOptions& limits = {}) const {
    const auto answers = decoder_file(GetParam() + ".npz");
    const Tensor expected = io::load(io::open_tensors(answers).at("expected"));
    Generator::run(model_, {.files = {answers}}, folder_ / "out.npz", {.max_new_tokens = expected.shape()[1]},
                   {.devices = parse_devices(devices), .threads = 1}, limits);
    const Tensor tokens = io::load(io::open_tensors(folder_ / "out.npz").at("tokens"));
    EXPECT_TRUE(std::ranges::equal(tokens.values<TokenId>(), expected.values<TokenId>())) << devices;
  }

 private:
  Model model_{decoder_file(GetParam() + ".onnx"), {.inference_only = true}};
  TemporaryFolder folder_;
};

TEST_P(Exports, GiveTheGreedyTokensOfTransformers) {
  expect_answers_on("cpu");
  expect_answers_on("cpu,cpu,cpu", {.cache_tokens = 80, .batch_tokens = 8});
#ifdef TROUPE_CUDA_DOUBLE
  const cuda_double::Gpus gpus{{.seed = GetParam().size()}};
  expect_answers_on("cuda:0@64MiB,cuda:1@64MiB", {.max_sequences = 4, .batch_tokens = 32});
#endif
}

INSTANTIATE_TEST_SUITE_P(Files, Exports,
                         testing::Values("gpt2-torchscript", "gpt2-merged", "llama-dynamo", "llama-genai",
                                         "mistral-optimum", "gemma2-torchscript", "mixtral-dynamo"));

TEST(RotaryPositions, AreProvedForALongContext) {
  const Model model{decoder_file("llama-dynamo.onnx")};
  Generator generator{model, on_hosts(2), {.max_context = 100'000, .max_sequences = 1}};
  EXPECT_EQ(generator.max_context(), 100'000);
  const Tokens prompt = random_tokens(600, 1);
  PlainGraph{model, true}.expect_to_give(prompt, tokens_for(generator, prompt, {.max_new_tokens = 5}), true);
}

TEST(SixteenBits, StayNearFloat32) {
  const Model model = model_from(tiny_gpt({.positions = 64}));
  PipelineOptions options = on_hosts(2);
  options.precision = Precision::bf16;
  Generator generator{model, options};
  const Tokens prompt = random_tokens(20, 1);
  PlainGraph{model}.expect_to_give(prompt, tokens_for(generator, prompt, {.max_new_tokens = 20}), true, 0.1);
}

}  // namespace
}  // namespace troupe::test
