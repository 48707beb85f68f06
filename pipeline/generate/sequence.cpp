#include "pipeline/generate/sequence.h"

#include <cmath>

#include "base/errors.h"
#include "base/text.h"
#include "kernels/portable/scalars.h"
#include "kernels/sampling.h"

namespace troupe::pipeline {
namespace {

using kernels::portable::scramble;

void check_options(const GenerationOptions& options) {
  const auto require = [](bool holds, std::string_view name, auto value, std::string_view range) {
    if (!holds) refuse("{} must be {}, not {}", name, range, value);
  };
  require(options.max_new_tokens > 0, "max_new_tokens", options.max_new_tokens, "at least 1");
  require(*options.temperature >= 0 && std::isfinite(*options.temperature), "the temperature",
          *options.temperature, "0 or more");
  require(options.top_k >= 0, "top_k", options.top_k, "0 or more");
  require(options.top_p >= 0 && options.top_p <= 1, "top_p", options.top_p, "from 0 to 1");
  require(options.repetition_penalty >= 1e-6 && options.repetition_penalty <= 1e6, "the repetition penalty",
          options.repetition_penalty, "from 1e-6 to 1e6");
  require(options.alternatives >= 0 && options.alternatives <= kernels::SampledToken::alternatives_max,
          "the number of alternatives", options.alternatives,
          fmt::format("from 0 to {}", kernels::SampledToken::alternatives_max));
}

void check_tokens(std::span<const TokenId> tokens, std::string_view what, std::int64_t vocabulary) {
  const auto bad =
      std::ranges::find_if(tokens, [&](TokenId token) { return token < 0 || token >= vocabulary; });
  if (bad != tokens.end()) refuse("{} {}, but the model's tokens are 0 to {}", what, *bad, vocabulary - 1);
}

}  // namespace

Sequence::Sequence(std::vector<TokenId> prompt, GenerationOptions given, std::int64_t context,
                   std::int64_t vocabulary)
    : tokens(std::move(prompt)),
      prompt_length(length()),
      length_max(prompt_length +
                 std::clamp<std::int64_t>(given.max_new_tokens, 0,
                                          std::max<std::int64_t>(context - prompt_length, 0))),
      options(std::move(given)),
      random_stream(hash_of(tokens, options.seed)) {
  if (!options.temperature) options.temperature = options.top_k > 0 || options.top_p < 1 ? 1 : 0;
  check_options(options);
  if (tokens.empty()) refuse("the prompt is empty");
  if (prompt_length >= context)
    refuse("the prompt has {}, which leaves no room in a context of {}", counted(tokens.size(), "token"),
           context);
  check_tokens(tokens, "the prompt has the token", vocabulary);
  check_tokens(options.stop_tokens, "a stop token is", vocabulary);
  options.alternatives = static_cast<int>(std::min<std::int64_t>(options.alternatives, vocabulary));
}

double Sequence::uniform() const {
  return static_cast<double>(scramble(random_stream ^ scramble(length())) >> 24U) * 0x1p-40;
}

std::optional<Generation::Ending> Sequence::ending() const {
  if (std::ranges::count(options.stop_tokens, tokens.back()) > 0) return Generation::Ending::stop_token;
  if (length() < length_max) return std::nullopt;
  return length() - prompt_length == options.max_new_tokens ? Generation::Ending::max_new_tokens
                                                            : Generation::Ending::context;
}

std::uint64_t hash_of(std::span<const TokenId> tokens, std::uint64_t seed) {
  std::uint64_t hash = scramble(seed);
  for (const TokenId token : tokens) hash = scramble(hash ^ static_cast<std::uint64_t>(token));
  return hash;
}

}  // namespace troupe::pipeline
