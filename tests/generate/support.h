#pragma once

#include "api/support.h"

namespace troupe::test {

using Tokens = std::vector<TokenId>;

inline std::filesystem::path decoder_file(const std::string& name) {
  return std::filesystem::path{DECODERS} / name;
}

inline Model model_from(const OnnxFile& file) {
  static const TemporaryFolder folder;
  static int count = 0;
  return Model{file.save(folder / (std::to_string(count++) + ".onnx")), {.inference_only = true}};
}

inline Tokens random_tokens(std::int64_t count, std::uint64_t seed, std::int64_t vocabulary = 32) {
  const Tensor tokens = random_integers({count}, seed, vocabulary);
  return {tokens.values<TokenId>().begin(), tokens.values<TokenId>().end()};
}

/// The next token's logits are the table's row for the last one.
inline OnnxFile bigram_model(const Tensor& table) {
  OnnxFile file;
  const std::string tokens = file.input("input_ids", ElementType::int64, {"batch", "sequence"});
  file.output("logits", file.node("Gather", {file.initializer("table", table), tokens}));
  return file;
}

/// The graph as it was exported, which computes all positions at once and has no pages.
class PlainGraph {
 public:
  explicit PlainGraph(const Model& model, bool takes_mask = false)
      : pipeline_(model, on_hosts(1, 1)), takes_mask_(takes_mask) {}

  /// Expects the model's log-probability of each token, and if `is_greedy`, that none was likelier.
  void expect_to_give(const Tokens& prompt, const std::vector<Token>& continuation, bool is_greedy,
                      double tolerance = 1e-4) {
    Tokens all = prompt;
    for (const Token& token : continuation) all.push_back(token.id);
    const Shape shape{1, std::ssize(all) - 1};
    all.pop_back();
    Tensors inputs{{"input_ids", Tensor::of(shape, all)}};
    if (takes_mask_) inputs["attention_mask"] = Tensor::of(shape, Tokens(all.size(), 1));
    const Tensor logits = pipeline_.submit(inputs).get().at("logits");
    const std::int64_t width = logits.shape().back();
    for (std::size_t place = prompt.size() - 1; const Token& token : continuation) {
      const auto row = logits.values<float>().subspan(place++ * width, width);
      const double best = std::ranges::max(row);
      double sum = 0;
      for (const float logit : row) sum += std::exp(logit - best);
      ASSERT_NEAR(token.log_probability, row[token.id] - best - std::log(sum), tolerance) << place;
      ASSERT_TRUE(!is_greedy || row[token.id] > best - tolerance) << place;
    }
  }

 private:
  Pipeline pipeline_;
  bool takes_mask_;
};

inline std::vector<Token> tokens_for(Generator& generator, const Tokens& prompt,
                                     const GenerationOptions& options) {
  std::vector<Token> tokens;
  generator.submit(prompt, options, [&](const Token& token) { tokens.push_back(token); }).get();
  return tokens;
}

}  // namespace troupe::test
