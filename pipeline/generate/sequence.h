#pragma once

#include <chrono>

#include "pipeline/generate/page_pool.h"
#include "troupe/generator.h"

namespace troupe::pipeline {

/// A prompt, and how far its continuation has come.
struct Sequence {
  /// Throws Refusal for a prompt or an option that cannot be used.
  Sequence(std::vector<TokenId> prompt, GenerationOptions given, std::int64_t context,
           std::int64_t vocabulary);

  std::int64_t length() const { return std::ssize(tokens); }

  /// The tokens whose keys and values no micro-batch has been formed to compute.
  std::int64_t pending() const { return length() - computed; }

  /// It waits for nothing but one more token's turn.
  bool is_decoding() const { return pending() <= 1 && length() > prompt_length; }

  /// The random number for its next token.
  double uniform() const;

  /// Why it ends with its latest token, if it does.
  std::optional<Generation::Ending> ending() const;

  std::vector<TokenId> tokens;
  std::int64_t prompt_length;
  std::int64_t length_max;
  GenerationOptions options;  ///< With a temperature.
  std::uint64_t random_stream;

  int replica = 0;
  std::vector<PageId> pages;
  std::int64_t computed = 0;
  std::int64_t published = 0;                        ///< Its pages that the prefix cache knows of,
  PagePool::Prefix prefix = 0;                       ///< and what they hold.
  std::optional<std::int64_t> cached_prompt_tokens;  ///< Once it has been admitted.
  bool awaits_token = false;
  std::uint64_t turn = 0;  ///< The latest micro-batch that it was in.
};

using SharedSequence = std::shared_ptr<Sequence>;

/// A hash of tokens.
std::uint64_t hash_of(std::span<const TokenId> tokens, std::uint64_t seed = 0);

}  // namespace troupe::pipeline
