#pragma once

#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/dataset.h"
#include "troupe/generation_options.h"
#include "troupe/pipeline_options.h"
#include "troupe/plan_summary.h"
#include "troupe/statistics.h"

namespace troupe {

class Model;

struct Token {
  struct Alternative {
    TokenId id = 0;
    double log_probability = 0;
  };

  TokenId id = 0;
  double log_probability = 0;             ///< The model's own, before any penalty, temperature or filter.
  std::vector<Alternative> alternatives;  ///< The likeliest first.
};

/// What came of a prompt.
struct Generation {
  enum class Ending : unsigned char { stop_token, max_new_tokens, context };

  std::vector<TokenId> tokens;  ///< The new ones.
  Ending ending = Ending::max_new_tokens;
  std::int64_t cached_prompt_tokens = 0;
  double first_token_seconds = 0;  ///< From when it was submitted.
};

/// Hears how Generator::run is going. Each function that is set is called, one at a time.
struct GenerationListener {
  std::function<void(const PlanSummary&)> planned;
  std::function<void(std::int64_t finished, std::int64_t row_count)> progressed;
  std::function<void(const std::string& line)> rebalanced;
};

struct GenerationResult : TokenCounts {
  double seconds = 0;  ///< Without planning and loading.
};

/// Generates from a causal language model, as a pipeline over several devices. Any thread may call it.
///
/// Sequences run together, and join and leave at any token. On host devices a sequence's tokens do not depend
/// on the others, on the cuts or on any move. A device's failure ends all sequences, present and future.
class Generator {
 public:
  // These are called on a thread of the generator's, in order. They may submit.
  using TokenCallback = std::function<void(const Token&)>;
  using EndCallback = std::function<void(std::exception_ptr error, Generation generation)>;

  /// Plans, and loads the weights. Throws Refusal, naming the node, for a model that is not proved causal.
  explicit Generator(const std::filesystem::path& onnx_file, PipelineOptions options = {},
                     const GeneratorOptions& limits = {});
  explicit Generator(const Model& model, PipelineOptions options = {}, const GeneratorOptions& limits = {});

  /// For the options' ranks other than 0, as Pipeline::follow is.
  static void follow(const Model& model, const PipelineOptions& options);

  /// Continues each row of `input_ids`, less what any `attention_mask` hides at its ends. It writes `tokens`,
  /// padded with -1, and `lengths` to an .npz or .safetensors file. Equal rows get different seeds. If a row
  /// fails alone, it throws once the file is written.
  static GenerationResult run(const Model& model, const Dataset& prompts,
                              const std::filesystem::path& output_file, const GenerationOptions& generation,
                              const PipelineOptions& options = {}, const GeneratorOptions& limits = {},
                              const GenerationListener& listener = {});

  /// Cancels unfinished sequences, and waits for their callbacks.
  ~Generator();

  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;

  /// Never waits. It throws Refusal for a bad prompt or option, and QueueFull; otherwise `on_end` is called
  /// exactly once. If `on_token` throws, that ends the sequence.
  void submit(std::vector<TokenId> prompt, GenerationOptions options, TokenCallback on_token,
              EndCallback on_end);
  std::future<Generation> submit(std::vector<TokenId> prompt, GenerationOptions options = {},
                                 TokenCallback on_token = {});

  /// Finishes the sequences that it has, with their callbacks, writes the options' files, and frees the
  /// devices. From its start, `submit` throws Cancelled. A callback may not call it.
  void close();

  /// Returns while the weights and the pages go over to these devices, and the sequences then go on. Throws
  /// Refusal, and the plan stays, if the devices cannot hold the model and one whole context.
  void set_devices(std::vector<Device> devices);

  std::int64_t max_context() const;
  std::int64_t vocabulary_size() const;
  GeneratorStatistics statistics() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

/// A sequence's tokens, for a reader that asks for each in turn. troupe/asio.h lets a coroutine do so.
/// Destroying it cancels the sequence.
class TokenStream {
 public:
  using Callback = std::function<void(std::exception_ptr error, std::optional<Token> token)>;

  /// Submits the prompt, and throws as that does.
  TokenStream(Generator& generator, std::vector<TokenId> prompt, GenerationOptions options = {});
  ~TokenStream();

  TokenStream(TokenStream&&) noexcept;
  TokenStream& operator=(TokenStream&&) noexcept;

  /// Waits for a token. After the last it gives none, or throws what ended the sequence.
  std::optional<Token> next();

  /// The same without waiting, for one reader at a time. The callback may be called before it returns.
  void next(Callback callback);

  /// A stop request cancels the sequence.
  std::stop_source stop_source() const;

  /// For after the last token.
  Generation result() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace troupe
