#include "cli/command.h"
#include "troupe/generation_options.h"

namespace troupe::cli {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Generate : public Command {
 protected:
  Generate() {
    for (const char* name : {"gpt2-torchscript.onnx", "gpt2-torchscript.npz"})
      std::filesystem::copy(std::filesystem::path{CLI_FIXTURES} / "../../generate/data" / name, name);
  }

  static std::vector<TokenId> integers_in(const std::string& file, const std::string& name) {
    const Tensor tensor = tensor_in(file, name);
    return {tensor.values<TokenId>().begin(), tensor.values<TokenId>().end()};
  }

  static void save_prompts(const std::vector<TokenId>& ids, const std::vector<TokenId>& mask) {
    const Shape shape{2, std::ssize(ids) / 2};
    save_tensors("own.npz",
                 {{"input_ids", Tensor::of(shape, ids)}, {"attention_mask", Tensor::of(shape, mask)}});
  }

  const std::string generate_ = "generate gpt2-torchscript.onnx --output out.npz --threads 1 ";
};

TEST_F(Generate, WritesTheTokensOfTransformersAndReportsThem) {
  const auto report = reported(generate_ +
                               "--input gpt2-torchscript.npz --max-new-tokens 24 --devices cpu,cpu "
                               "--trace trace.json --html page.html");
  EXPECT_EQ(integers_in("out.npz", "tokens"), integers_in("gpt2-torchscript.npz", "expected"));
  EXPECT_THAT(integers_in("out.npz", "lengths"), ElementsAre(24, 24, 24, 24));
  EXPECT_EQ(report["prompt_tokens"], 1 + 5 + 19 + 37);
  EXPECT_EQ(report["generated_tokens"], 4 * 24);
  EXPECT_EQ(report["preemptions"], 0);
  EXPECT_EQ(report["first_token_seconds"].size(), 4);
  for (const auto& device : report["devices"]) EXPECT_EQ(device["peak_bytes"], device["planned_bytes"]);
  EXPECT_THAT(contents_of("trace.json"),
              testing::AllOf(HasSubstr("\"1P0\""), testing::ContainsRegex("\"0D[0-9]+\"")));
  EXPECT_THAT(contents_of("page.html"), testing::AllOf(HasSubstr("prompt"), HasSubstr("decode")));
}

TEST_F(Generate, PadsARowThatStopsEarly) {
  const std::vector<TokenId> expected = integers_in("gpt2-torchscript.npz", "expected");
  reported(generate_ +
           fmt::format("--input gpt2-torchscript.npz --max-new-tokens 3 --stop-token {}", expected[0]));
  const std::vector<TokenId> tokens = integers_in("out.npz", "tokens");
  EXPECT_THAT(std::vector(tokens.begin(), tokens.begin() + 3), ElementsAre(expected[0], -1, -1));
  EXPECT_EQ(integers_in("out.npz", "lengths")[0], 1);
}

TEST_F(Generate, TakesPaddingOnEitherSideAndSamplesEqualRowsApart) {
  save_prompts({0, 5, 6, 5, 6, 0}, {0, 1, 1, 1, 1, 0});
  for (const bool samples : {false, true}) {
    reported(generate_ + "--input own.npz --max-new-tokens 8" + (samples ? " --temperature 5" : ""));
    const std::vector<TokenId> tokens = integers_in("out.npz", "tokens");
    EXPECT_NE(std::ranges::equal(std::span{tokens}.first(8), std::span{tokens}.last(8)), samples);
  }
}

TEST_F(Generate, RefusesABadRowByItsNumberBeforeAnyWork) {
  const std::string line = generate_ + "--input own.npz --max-new-tokens 2";
  save_prompts({1, 2, 3, 4, 5, 6}, {1, 1, 1, 0, 0, 0});
  expect_exit(2, line, "row 1: the prompt is empty");
  save_prompts({1, 2, 3, 4, 5, 6}, {1, 0, 1, 1, 1, 1});
  expect_exit(2, line, "row 0: its attention_mask has a gap");
  save_prompts({1, 2, 3, 4, 96, 6}, {1, 1, 1, 1, 1, 1});
  expect_exit(2, line, "row 1: the prompt has the token 96");
  save_prompts({1, 2, 3, 4, 5, 6}, {0, 1, 1, 1, 1, 1});
  expect_exit(2, line + " --max-context 3", "row 1: the prompt has 3 tokens");
}

TEST_F(Generate, APlanSaysHowManyTokensFit) {
  const auto tokens_in = [](int kibibytes) -> std::int64_t {
    return reported(
        fmt::format("plan gpt2-torchscript.onnx --generate --max-sequences 1000 --batch-tokens 16 "
                    "--devices cpu@{}KiB --threads 1",
                    kibibytes))["cache_tokens"];
  };
  // A token has keys and values of 16 floats in each of two layers.
  EXPECT_NEAR(tokens_in(3072) - tokens_in(2048), 1024.0 * 1024 / 256, 16);
}

}  // namespace
}  // namespace troupe::cli
