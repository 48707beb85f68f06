#pragma once

#include <cstdint>
#include <optional>
#include <stop_token>
#include <vector>

namespace troupe {

using TokenId = std::int64_t;

/// What a Generator makes room for. 0 leaves a size to troupe.
struct GeneratorOptions {
  /// The longest sequence, with its prompt. By default 4,096, or what the model or the memory allows.
  std::int64_t max_context = 0;

  std::int64_t max_sequences = 64;  ///< That run at once.
  std::int64_t max_waiting = 1024;  ///< That may wait beside those.

  /// The most that the pages hold. By default they take the memory that is left, as far as it can be used.
  std::int64_t cache_tokens = 0;

  /// The most in one micro-batch. Fewer keep running sequences from waiting for a long prompt.
  std::int64_t batch_tokens = 0;

  /// Prompts that begin alike share pages. The time to the first token then tells whether anyone has sent
  /// such a prompt before.
  bool prefix_cache = true;
};

/// For one sequence. The sampling is as the `transformers` library defines it.
struct GenerationOptions {
  std::int64_t max_new_tokens = 256;  ///< It ends sooner if it fills the context.

  /// 0 takes the likeliest token. So does the default, unless `top_k` or `top_p` is set: then it is 1.
  std::optional<double> temperature;

  std::int64_t top_k = 0;  ///< 0 keeps all.
  double top_p = 1;
  double repetition_penalty = 1;  ///< On the tokens so far, the prompt's included.

  /// The same seed and prompt give the same random numbers, whatever else is running.
  std::uint64_t seed = 0;

  std::vector<TokenId> stop_tokens;  ///< Each ends the sequence, and is its last.

  /// How many of the likeliest tokens to report at each step, up to 20.
  int alternatives = 0;

  /// A stop request frees the pages at once, and ends the sequence with Cancelled.
  std::stop_token cancellation;
};

}  // namespace troupe
