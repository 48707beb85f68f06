#include <nlohmann/json.hpp>

#include "generate/support.h"

namespace troupe::test {
namespace {

/// Every token is followed by the same logits.
class Sampling : public testing::Test {
 protected:
  Model model_with(const std::vector<float>& logits) const {
    std::vector<float> table;
    for (std::size_t row = 0; row < logits.size(); ++row)
      std::ranges::copy(logits, std::back_inserter(table));
    return model_from(bigram_model(Tensor::of({std::ssize(logits), std::ssize(logits)}, table)));
  }

  nlohmann::json answers_ = nlohmann::json::parse(contents_of(decoder_file("sampling.json")));
  Tokens prompt_ = answers_["prompt"];
  Generator generator_{model_with(answers_["logits"]), on_hosts(1), {.max_context = 64, .max_waiting = 4000}};
};

TEST_F(Sampling, DrawsWithTheProbabilitiesOfTransformers) {
  constexpr int draws = 4000;
  for (const auto& given : answers_["cases"]) {
    std::vector<std::future<Generation>> ends;
    ends.reserve(draws);
    for (std::uint64_t seed = 0; seed < draws; ++seed) {
      ends.push_back(generator_.submit(prompt_, {.max_new_tokens = 1,
                                                 .temperature = given["temperature"].get<double>(),
                                                 .top_k = given["top_k"],
                                                 .top_p = given["top_p"],
                                                 .repetition_penalty = given["penalty"],
                                                 .seed = seed}));
    }
    std::vector<double> shares(generator_.vocabulary_size());
    for (auto& end : ends) shares[end.get().tokens[0]] += 1.0 / draws;
    for (std::size_t token = 0; const double expected : given["probabilities"])
      EXPECT_NEAR(shares[token++], expected, 4 * std::sqrt(expected * (1 - expected) / draws)) << given;
  }
}

TEST_F(Sampling, ReportsTheModelsOwnLogProbabilities) {
  const std::vector<double> expected = answers_["log_probabilities"];
  const GenerationOptions options{
      .max_new_tokens = 9, .temperature = 3, .repetition_penalty = 2, .alternatives = 3};
  for (const Token& token : tokens_for(generator_, prompt_, options)) {
    EXPECT_NEAR(token.log_probability, expected[token.id], 1e-6);
    ASSERT_EQ(token.alternatives.size(), 3);
    for (std::size_t place = 0; const TokenId likely : {1, 4, 3}) {
      EXPECT_EQ(token.alternatives[place].id, likely);
      EXPECT_NEAR(token.alternatives[place++].log_probability, expected[likely], 1e-6);
    }
  }
}

TEST_F(Sampling, PenalisesItsOwnTokensTooAndEndsWithAStopToken) {
  const Generation generation =
      generator_.submit({7}, {.repetition_penalty = 100, .stop_tokens = {0, 6}}).get();
  EXPECT_EQ(generation.tokens, (Tokens{1, 4, 3, 6}));
  EXPECT_EQ(generation.ending, Generation::Ending::stop_token);
}

TEST_F(Sampling, FollowsItsSeed) {
  const auto with_seed = [&](std::uint64_t seed) {
    return generator_.submit(prompt_, {.max_new_tokens = 40, .temperature = 1, .seed = seed}).get().tokens;
  };
  EXPECT_EQ(with_seed(1), with_seed(1));
  EXPECT_NE(with_seed(1), with_seed(2));
}

TEST_F(Sampling, NeverDrawsATokenThatTheModelRulesOut) {
  constexpr float never = -std::numeric_limits<float>::infinity();
  Generator generator{model_with({never, 0, never, 0}), on_hosts(1)};
  EXPECT_THAT(generator.submit({0}, {.temperature = 1e6}).get().tokens, testing::Each(testing::AnyOf(1, 3)));
}

}  // namespace
}  // namespace troupe::test
