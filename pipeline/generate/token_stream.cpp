#include <deque>
#include <mutex>
#include <utility>

#include "base/errors.h"
#include "troupe/generator.h"

namespace troupe {

struct TokenStream::State {
  /// Applies a change, and answers the reader if there is now an answer.
  void update(const std::function<void()>& change) {
    std::unique_lock lock{mutex};
    change();
    if (!reader || (tokens.empty() && !result)) return;
    const Callback callback = std::exchange(reader, nullptr);
    std::optional<Token> token;
    if (!tokens.empty()) {
      token = std::move(tokens.front());
      tokens.pop_front();
    }
    const std::exception_ptr outcome = token ? nullptr : error;
    lock.unlock();
    callback(outcome, std::move(token));
  }

  std::stop_source stop;
  std::optional<std::stop_callback<std::function<void()>>> relay;  ///< From the caller's own token.

  std::mutex mutex;
  std::deque<Token> tokens;
  std::optional<Generation> result;
  std::exception_ptr error;
  Callback reader;
};

TokenStream::TokenStream(Generator& generator, std::vector<TokenId> prompt, GenerationOptions options)
    : state_(std::make_shared<State>()) {
  state_->relay.emplace(std::exchange(options.cancellation, state_->stop.get_token()),
                        [stop = state_->stop]() mutable { stop.request_stop(); });
  generator.submit(
      std::move(prompt), std::move(options),
      [state = state_](const Token& token) { state->update([&] { state->tokens.push_back(token); }); },
      [state = state_](const std::exception_ptr& error, Generation generation) {
        state->update([&] {
          state->error = error;
          state->result = std::move(generation);
        });
      });
}

TokenStream::~TokenStream() {
  if (state_) state_->stop.request_stop();
}

TokenStream::TokenStream(TokenStream&&) noexcept = default;

TokenStream& TokenStream::operator=(TokenStream&& other) noexcept {
  TokenStream replaced{std::move(other)};
  std::swap(state_, replaced.state_);
  return *this;
}

std::optional<Token> TokenStream::next() {
  const auto promise = std::make_shared<std::promise<std::optional<Token>>>();
  std::future<std::optional<Token>> future = promise->get_future();
  next([promise](const std::exception_ptr& error, std::optional<Token> token) {
    error ? promise->set_exception(error) : promise->set_value(std::move(token));
  });
  return future.get();
}

void TokenStream::next(Callback callback) {
  state_->update([&] {
    if (state_->reader) refuse("a stream of tokens has one reader at a time");
    state_->reader = std::move(callback);
  });
}

std::stop_source TokenStream::stop_source() const { return state_->stop; }

Generation TokenStream::result() const {
  const std::lock_guard lock{state_->mutex};
  if (!state_->result) refuse("the sequence has not ended");
  return *state_->result;
}

}  // namespace troupe
