// How a sequence begins and ends.

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/use_future.hpp>

#include "generate/support.h"
#include "troupe/asio.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::test {
namespace {

/// The model counts from 0 to 6 and round again. After the token 7, its logits are NaN.
class Requests : public testing::Test {
 protected:
  static Model counting_model() {
    std::vector<float> table(64);
    for (int token = 0; token < 7; ++token) table[8 * token + (token + 1) % 7] = 1;
    table.back() = std::numeric_limits<float>::quiet_NaN();
    return model_from(bigram_model(Tensor::of({8, 8}, table)));
  }

  static constexpr std::int64_t context = 1'000'000;

  Tokens three_after(TokenId token) { return generator_.submit({token}, {.max_new_tokens = 3}).get().tokens; }

  Generator generator_{
      counting_model(), on_hosts(1), {.max_context = context, .max_sequences = 2, .max_waiting = 1}};
  std::stop_source stop_;
  GenerationOptions endless_{.max_new_tokens = context, .cancellation = stop_.get_token()};
};

TEST_F(Requests, ABadOneIsRefusedAndOthersGoOn) {
  EXPECT_REFUSAL("the prompt is empty", generator_.submit({}));
  EXPECT_REFUSAL("has the token 8, but the model's tokens are 0 to 7", generator_.submit({1, 8}));
  EXPECT_REFUSAL("has the token -1", generator_.submit({-1}));
  EXPECT_REFUSAL("leaves no room in a context of", generator_.submit(Tokens(context)));
  EXPECT_REFUSAL("max_new_tokens must be at least 1", generator_.submit({1}, {.max_new_tokens = 0}));
  EXPECT_REFUSAL("the temperature must be", generator_.submit({1}, {.temperature = std::nan("")}));
  EXPECT_REFUSAL("top_p must be", generator_.submit({1}, {.top_p = 1.5}));
  EXPECT_REFUSAL("a stop token is 9", generator_.submit({1}, {.stop_tokens = {9}}));
  EXPECT_EQ(three_after(5), (Tokens{6, 0, 1}));
}

TEST_F(Requests, OneWhoseLogitsAreNotFiniteEndsAlone) {
  auto good = generator_.submit({0}, {.max_new_tokens = 200});
  EXPECT_ERROR("are not finite", generator_.submit({7}).get());
  EXPECT_EQ(good.get().tokens.back(), 200 % 7);
}

TEST_F(Requests, OneWhoseCallbackThrowsEndsAlone) {
  auto thrower = generator_.submit({0}, endless_, [](const Token& /*token*/) { throw Error{"enough"}; });
  EXPECT_ERROR("enough", thrower.get());
  EXPECT_EQ(three_after(0), (Tokens{1, 2, 3}));
}

TEST_F(Requests, TheQueueIsBoundedAndCancellingFreesItAndThePages) {
  std::array ends{generator_.submit({0}, endless_), generator_.submit({1}, endless_),
                  generator_.submit({2}, endless_)};
  EXPECT_THROW(generator_.submit({3}), QueueFull);
  stop_.request_stop();
  for (auto& end : ends) EXPECT_THROW(end.get(), Cancelled);
  EXPECT_EQ(generator_.statistics().cache_tokens_in_use, 0);
  EXPECT_THROW(generator_.submit({3}, endless_).get(), Cancelled);
  EXPECT_EQ(three_after(3), (Tokens{4, 5, 6}));
}

TEST_F(Requests, OneEndsWhereItFillsTheContext) {
  Generator generator{counting_model(), on_hosts(1), {.max_context = 5}};
  const Generation generation = generator.submit({0, 1}).get();
  EXPECT_EQ(generation.tokens, (Tokens{2, 3, 4}));
  EXPECT_EQ(generation.ending, Generation::Ending::context);
}

TEST_F(Requests, ClosingFinishesThemAndDestroyingCancelsThem) {
  auto finished = generator_.submit({0}, {.max_new_tokens = 100});
  generator_.close();
  EXPECT_EQ(finished.get().tokens.size(), 100);
  EXPECT_THROW(generator_.submit({0}), Cancelled);

  auto cut_off = Generator{counting_model(), on_hosts(1), {.max_context = context}}.submit({0}, endless_);
  EXPECT_THROW(cut_off.get(), Cancelled);
}

TEST_F(Requests, AStreamIsReadInTurnAndCancelsWhenItGoes) {
  for (int round = 0; round < 2; ++round) {
    TokenStream abandoned{generator_, {0}, endless_};
    EXPECT_EQ(abandoned.next().value_or(Token{}).id, 1);
  }
  TokenStream stream{generator_, {4}, {.stop_tokens = {0}}};
  Tokens read;
  while (const std::optional<Token> token = stream.next()) read.push_back(token->id);
  EXPECT_EQ(read, (Tokens{5, 6, 0}));
  EXPECT_EQ(stream.result().ending, Generation::Ending::stop_token);
}

boost::asio::awaitable<Tokens> read_all(TokenStream stream) {
  Tokens read;
  while (const std::optional<Token> token = co_await async_next(stream, boost::asio::use_awaitable))
    read.push_back(token->id);
  co_return read;
}

TEST_F(Requests, ACoroutineAwaitsTokensAndErrors) {
  boost::asio::io_context loop;
  auto good = co_spawn(loop, read_all({generator_, {1}, {.max_new_tokens = 3}}), boost::asio::use_future);
  auto bad = co_spawn(loop, read_all({generator_, {7}}), boost::asio::use_future);
  loop.run();
  EXPECT_EQ(good.get(), (Tokens{2, 3, 4}));
  EXPECT_ERROR("are not finite", bad.get());
}

std::vector<Tokens> six_continuations(Generator& generator) {
  std::vector<std::future<Generation>> futures;
  futures.reserve(6);
  for (int seed = 0; seed < 6; ++seed)
    futures.push_back(generator.submit(random_tokens(3 + 4 * seed, seed), {.max_new_tokens = 8}));
  std::vector<Tokens> all;
  all.reserve(futures.size());
  for (std::future<Generation>& future : futures) all.push_back(future.get().tokens);
  return all;
}

TEST_F(Requests, AreSharedOutAmongReplicasWhosePagesMoveWithThem) {
  const Model model = model_from(tiny_gpt({.positions = 64}));
  Generator alone{model, on_hosts(1)};
  const std::vector<Tokens> expected = six_continuations(alone);
  PipelineOptions options = on_hosts(4);
  options.replicas = 2;
  Generator generator{model, options};
  EXPECT_EQ(six_continuations(generator), expected);
  generator.close();
  for (const StageStatistics& stage : generator.statistics().stages) EXPECT_GT(stage.busy.count(), 0);

  Generator moving{model, options};
  six_continuations(moving);
  moving.set_devices(parse_devices("cpu,cpu"));
  EXPECT_EQ(six_continuations(moving), expected);
  EXPECT_GT(moving.statistics().cached_prompt_tokens, 0);
}

#ifdef TROUPE_CUDA_DOUBLE
TEST_F(Requests, OnGpusALostDeviceChangesNoToken) {
  using cuda_double::Call;
  const Model model = model_from(tiny_gpt({.positions = 64}));
  Generator alone{model, on_hosts(1)};
  const std::vector<Tokens> expected = six_continuations(alone);
  for (std::uint64_t seed = 0; const auto& [call, nth] : {std::pair{Call::kernel, 1},
                                                          {Call::kernel, 150},
                                                          {Call::matmul, 40},
                                                          {Call::copy, 9},
                                                          {Call::transfer, 3}}) {
    cuda_double::Gpus gpus{{.seed = ++seed}};
    Generator generator{
        model,
        {.devices = parse_devices("cuda:0-1@64MiB"), .replicas = 2 - static_cast<int>(seed % 2)},
        {.max_sequences = 4, .batch_tokens = 8}};
    gpus.fail(call, nth);
    EXPECT_EQ(six_continuations(generator), expected) << seed;
    EXPECT_EQ(generator.statistics().stages.size(), 1) << seed;
  }
}

TEST_F(Requests, OnGpusDecodingIsReplayedAndALostDeviceEndsThemAll) {
  cuda_double::Gpus gpus;
  Generator generator{model_from(tiny_gpt({.positions = 64})),
                      {.devices = parse_devices("cuda:0@64MiB")},
                      {.max_sequences = 1, .batch_tokens = 2}};
  const int allocations = gpus.count(cuda_double::Call::allocate);
  generator.submit({1}, {.max_new_tokens = 60}).get();
  EXPECT_GT(gpus.count(cuda_double::Call::replay), 50);
  EXPECT_EQ(gpus.count(cuda_double::Call::allocate), allocations);
  gpus.fail(cuda_double::Call::kernel, 40);
  EXPECT_THROW(generator.submit({1}).get(), DeviceLost);
  EXPECT_THROW(generator.submit({1}).get(), DeviceLost);
}
#endif

}  // namespace
}  // namespace troupe::test
