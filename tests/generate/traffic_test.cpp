// Whatever else goes on, a sequence gets the tokens that it would get alone, and those are the plain graph's.

#include <deque>
#include <random>
#include <semaphore>

#include "generate/support.h"

#ifdef TROUPE_CUDA_DOUBLE
#include "cuda_double/control.h"
#endif

namespace troupe::test {
namespace {

class RandomTraffic : public testing::TestWithParam<int> {
 protected:
  struct Request {
    Tokens prompt;
    GenerationOptions options;
    std::vector<Token> tokens;
    std::future<Generation> end;
  };

  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_() % (most - least + 1));
  }

  std::vector<Device> some_devices() {
    std::vector<Device> devices = on_hosts(static_cast<int>(between(1, 3))).devices;
#ifdef TROUPE_CUDA_DOUBLE
    for (int gpu = 0; uses_gpus_ && gpu < std::min<int>(2, std::ssize(devices)); ++gpu)
      devices[gpu] = {DeviceKind::cuda, gpu, 64_MiB};
#endif
    return devices;
  }

  /// Half of them begin as the others do.
  Request some_request() {
    Request request{random_tokens(between(0, 1) * between(15, 34), 1)};
    std::ranges::copy(random_tokens(between(1, 12), random_()), std::back_inserter(request.prompt));
    request.options = {.max_new_tokens = between(1, 30), .seed = random_()};
    if (between(0, 1) == 1) request.options.top_k = 5;
    return request;
  }

  std::mt19937_64 random_{static_cast<std::uint64_t>(GetParam())};
  bool is_exported_ = GetParam() % 3 == 2;
  bool uses_gpus_ = GetParam() % 4 == 1;
  Model model_ = is_exported_ ? Model{decoder_file("gemma2-torchscript.onnx")}
                              : model_from(tiny_gpt({.layers = 3, .positions = 80}));
#ifdef TROUPE_CUDA_DOUBLE
  cuda_double::Gpus gpus_{{.seed = static_cast<std::uint64_t>(GetParam() / 4)}};
#endif
};

TEST_P(RandomTraffic, ChangesNoToken) {
  PipelineOptions options{.devices = some_devices()};
  if (!is_exported_ && options.devices.size() > 1 && GetParam() % 2 == 0)
    options.cuts = {std::array{"h0.up", "h1.ln1", "h2.projection", "ln_f"}[between(0, 3)]};
  Generator generator{model_,
                      options,
                      {.max_context = 80,
                       .max_sequences = between(3, 8),
                       .cache_tokens = 16 * between(5, 7),
                       .batch_tokens = between(4, 24)}};
  std::deque<Request> requests;
  std::counting_semaphore<> progress{0};
  for (int count = 0; count < 16; ++count) {
    Request& request = requests.emplace_back(some_request());
    request.end = generator.submit(request.prompt, request.options, [&](const Token& token) {
      request.tokens.push_back(token);
      progress.release();
    });
    if (between(0, 1) == 1) progress.acquire();
    if (options.cuts.empty() && count % 6 == 5) generator.set_devices(some_devices());
  }
  generator.close();
  EXPECT_EQ(generator.statistics().cache_tokens_in_use, 0);

  PlainGraph plain{model_, is_exported_};
  Generator alone{model_, on_hosts(1), {.max_context = 80, .max_sequences = 1, .prefix_cache = false}};
  for (Request& request : requests) {
    ASSERT_EQ(std::ssize(request.end.get().tokens), request.options.max_new_tokens);
    plain.expect_to_give(request.prompt, request.tokens, request.options.top_k == 0);
    if (uses_gpus_) continue;
    const auto is_same = [](const Token& a, const Token& b) {
      return a.id == b.id && a.log_probability == b.log_probability;
    };
    EXPECT_TRUE(
        std::ranges::equal(request.tokens, tokens_for(alone, request.prompt, request.options), is_same));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomTraffic, testing::Range(0, 10));

class Pages : public testing::Test {
 protected:
  std::vector<Tokens> continue_all(Generator& generator, const std::vector<Tokens>& prompts,
                                   const Generator::TokenCallback& on_token = {}) const {
    std::vector<std::future<Generation>> ends(prompts.size());
    std::ranges::transform(prompts, ends.begin(), [&](const Tokens& prompt) {
      return generator.submit(prompt, options_, on_token);
    });
    std::vector<Tokens> rows(ends.size());
    std::ranges::transform(ends, rows.begin(), [](auto& end) { return end.get().tokens; });
    return rows;
  }

  std::vector<Tokens> expected_for(const std::vector<Tokens>& prompts) const {
    Generator alone{model_, on_hosts(1), {.max_sequences = 1, .prefix_cache = false}};
    return continue_all(alone, prompts);
  }

  Model model_ = model_from(tiny_gpt({.layers = 3, .positions = 512}));
  GenerationOptions options_{.max_new_tokens = 400, .temperature = 1};
  std::vector<Tokens> prompts_{random_tokens(5, 1), random_tokens(40, 2), random_tokens(17, 3)};
};

TEST_F(Pages, RunOutAndTheYoungestSequenceIsComputedAgain) {
  Generator generator{model_, on_hosts(2), {.cache_tokens = 512}};
  EXPECT_EQ(continue_all(generator, prompts_), expected_for(prompts_));
  EXPECT_GT(generator.statistics().preemptions, 0);
}

TEST_F(Pages, OfAPrefixAreSharedUnlessThatIsTurnedOff) {
  for (const bool shares : {true, false}) {
    Generator generator{model_, on_hosts(2), {.prefix_cache = shares}};
    Tokens prompt = random_tokens(40, 1);
    EXPECT_EQ(generator.submit(prompt, {.max_new_tokens = 1}).get().cached_prompt_tokens, 0);
    prompt[35] ^= 1;
    EXPECT_EQ(generator.submit(prompt, {.max_new_tokens = 1}).get().cached_prompt_tokens, shares ? 32 : 0);
    prompt[0] ^= 1;  // The second page has the same tokens, after others.
    EXPECT_EQ(generator.submit(prompt, {.max_new_tokens = 1}).get().cached_prompt_tokens, 0);
  }
}

TEST_F(Pages, MoveFromThreeDevicesToTwoUnderRunningSequences) {
  Generator generator{model_, on_hosts(3), {.max_sequences = 4}};
  std::int64_t generated_by_then = 0;
  const auto move_once = [&](const Token& /*token*/) {
    if (generated_by_then > 0) return;
    generator.set_devices(on_hosts(2).devices);
    generated_by_then = generator.statistics().generated_tokens;
  };
  EXPECT_EQ(continue_all(generator, prompts_, move_once), expected_for(prompts_));
  EXPECT_LT(generated_by_then, 3 * options_.max_new_tokens);
  EXPECT_EQ(generator.statistics().stages.size(), 2);
  EXPECT_EQ(generator.statistics().preemptions, 0);
}

TEST_F(Pages, ShrinkToSmallerDevicesButNeverBelowOneContext) {
  Generator generator{model_, on_hosts(3), {.max_sequences = 4, .batch_tokens = 8}};
  const std::int64_t before = generator.statistics().cache_tokens;
  const auto expected = expected_for(prompts_);
  EXPECT_EQ(continue_all(generator, prompts_), expected);
  EXPECT_THROW(generator.set_devices(parse_devices("cpu@128KiB")), Refusal);
  std::once_flag moved;
  const auto move_once = [&](const Token& /*token*/) {
    std::call_once(moved, [&] { generator.set_devices(parse_devices("cpu@512KiB")); });
  };
  EXPECT_EQ(continue_all(generator, prompts_, move_once), expected);
  EXPECT_THAT(generator.statistics().cache_tokens, testing::AllOf(testing::Ge(512), testing::Lt(before)));
}

}  // namespace
}  // namespace troupe::test
