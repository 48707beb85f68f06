#include "troupe/nvtx.h"

#include <regex>

#include "pipeline/schedule/generators.h"
#include "seeing/nvtx/listener.h"
#include "seeing/seeing.h"
#include "trace/range.h"
#include "troupe/troupe.h"

namespace troupe::cli {
namespace {

using nvtx_listener::Heard;
using testing::ElementsAre;

[[maybe_unused]] const int injected = ::setenv("NVTX_INJECTION64_PATH", NVTX_LISTENER, 1);

class Nvtx : public Seeing {
 protected:
  Nvtx() { nvtx_listener::take(); }

  static std::vector<Heard> heard_in(const std::string& flags) {
    reported(train_mlp + flags);
    return nvtx_listener::take();
  }

  static std::vector<std::string> names(const std::vector<Heard>& ranges, const std::string& pattern,
                                        const std::string& thread = "") {
    const std::regex wanted{pattern};
    std::vector<std::string> found;
    for (const Heard& range : ranges) {
      if (std::regex_match(range.name, wanted) && range.thread.starts_with(thread))
        found.push_back(range.name);
    }
    return found;
  }
};

TEST_F(Nvtx, EveryActionIsThereOnceOnItsDevicesThreadInOrder) {
  for (const std::string devices : layouts) {
    for (const char* kind : {"1f1b", "zb-v"}) {
      // Left to itself, the planner might leave the slower device's stage empty.
      const char* cuts = kind == std::string{"1f1b"} ? " --cut fc1" : " --cut fc1 --cut fc2 --cut fc3";
      const auto ranges =
          heard_in(fmt::format(" --devices {} --steps 2 --schedule {}{}", devices, kind, cuts));
      const pipeline::Schedule schedule = pipeline::generate_schedule(kind, {2, 4});
      for (int rank = 0; rank < 2; ++rank) {
        std::vector<std::string> expected;
        for (int step = 0; step < 2; ++step) {
          for (const pipeline::Action& action : schedule.actions[rank]) expected.push_back(to_string(action));
        }
        const std::string device{split(devices, ',')[rank]};
        const std::string thread = device == "cpu" ? fmt::format("cpu {} compute", rank) : device;
        EXPECT_EQ(names(ranges, R"(\d+[FIWB]\d+)", thread), expected) << devices << " " << kind;
        EXPECT_GE(names(ranges, R"(\d+ update)", thread).size(), 2);
      }
      EXPECT_THAT(names(ranges, "step.*"), ElementsAre("step 0", "step 1"));
      EXPECT_EQ(names(ranges, "(send|receive) 0>1 #3").size(), 4);
      EXPECT_FALSE(names(ranges, "wait 1F.*").empty());
      EXPECT_TRUE(std::ranges::all_of(
          ranges, [](const Heard& range) { return range.has_ended && range.domain == "troupe"; }));
    }
  }
}

TEST_F(Nvtx, ActionsCarryTheirStageMicroBatchAndKind) {
  std::map<char, std::set<std::uint32_t>> colours;
  for (const Heard& range : heard_in(" --devices cpu,cpu --steps 1 --schedule zb-h1")) {
    if (range.name.size() != 3) continue;
    EXPECT_EQ(range.category, fmt::format("stage {}", range.name[0]));
    EXPECT_EQ(range.payload, range.name[2] - '0');
    colours[range.name[1]].insert(range.colour);
  }
  EXPECT_EQ((std::set{colours['F'], colours['I'], colours['W']}).size(), 3);
  for (const auto& [kind, used] : colours) EXPECT_EQ(used.size(), 1) << kind;
}

TEST_F(Nvtx, PromptsAndDecodesHaveTheirOwnNamesAndColours) {
  test::tiny_gpt().save("gpt.onnx");
  save_tensors("prompt.npz", {{"input_ids", test::random_integers({1, 5}, 1, 32)}});
  reported("generate gpt.onnx --input prompt.npz --output out.npz --max-new-tokens 3 --devices cpu");
  const std::vector<Heard> ranges = nvtx_listener::take();
  ASSERT_THAT(names(ranges, R"(0[A-Z]\d+)"), ElementsAre("0P0", "0D1", "0D2"));
  EXPECT_NE(std::ranges::find(ranges, "0P0", &Heard::name)->colour,
            std::ranges::find(ranges, "0D1", &Heard::name)->colour);
}

TEST_F(Nvtx, TheWindowAndTheLevelChooseWhatIsRecorded) {
  EXPECT_TRUE(heard_in(" --devices cpu,cpu --steps 2 --nvtx off").empty());

  const auto windowed = heard_in(" --devices cpu,cpu --steps 5 --capture 2:3");
  EXPECT_THAT(names(windowed, "capture|step.*"), ElementsAre("capture", "step 2", "step 3"));
  EXPECT_TRUE(std::ranges::find(windowed, "capture", &Heard::name)->is_registered);
  EXPECT_EQ(names(windowed, "0F0").size(), 2);
  EXPECT_TRUE(names(windowed, "tanh0").empty());

  std::set<std::string> parents;
  for (const Heard& range : heard_in(" --devices cpu --steps 1 --schedule gpipe --nvtx nodes")) {
    if (range.name == "tanh0" && range.payload == 2) parents.insert(range.parent);
  }
  EXPECT_THAT(parents, ElementsAre("0B2", "0F2"));
}

TEST_F(Nvtx, RequestsHaveTheirTagsAndRebalancesARange) {
  {
    Pipeline pipeline{
        "mlp.onnx",
        {.devices = parse_devices("cpu,cpu"), .observation = {.trace = "trace.json", .html = "page.html"}}};
    const Tensors inputs{{"x", test::random_floats({8, 8}, 1)}};
    pipeline.submit(inputs, {.tag = "the \"first\""}).get();
    pipeline.set_devices(parse_devices("cpu"));
    pipeline.submit(inputs).get();
  }
  EXPECT_THAT(names(nvtx_listener::take(), "the.*|re(quest|balance).*"),
              testing::UnorderedElementsAre("the \"first\"", "rebalance", "request 1"));
  EXPECT_THAT(contents_of("trace.json"), testing::HasSubstr(R"("the \"first\"")"));
  EXPECT_THAT(contents_of("page.html"), testing::HasSubstr("the devices changed"));
}

TEST_F(Nvtx, UsersStagesNameTheCategoriesAndCanBeDumped) {
  Model model;
  model.input("x", ElementType::float32, {1, 2})
      .add({"square", {"x"}, {"squared"}, 0}, [](const Expression& x) { return x * x; })
      .add({"keep", {"squared"}, {"kept"}, 1},
           make_stage([](StageCall& call) { call.inputs[0].copy_to(call.outputs[0]); }))
      .add({"double", {"kept"}, {"y"}, 1}, [](const Expression& kept) { return kept + kept; });
  testing::internal::CaptureStdout();
  Pipeline{model, {.devices = parse_devices("cpu,cpu"), .observation = {.dump = {"keep"}}}}
      .submit({{"x", Tensor::of<float>({1, 2}, {2, -3})}})
      .get();
  EXPECT_THAT(testing::internal::GetCapturedStdout(),
              testing::AllOf(testing::HasSubstr("node \"keep\""), testing::HasSubstr("[4, 9]")));
  std::map<std::string, std::string> categories;
  for (const Heard& range : nvtx_listener::take()) categories[range.name] = range.category;
  EXPECT_EQ(categories["0F0"], "stage 0: square");
  EXPECT_EQ(categories["1F0"], "stage 1: keep, double");
}

TEST_F(Nvtx, UsersRangesJoinTheActionAroundThem) {
  trace::name_stage(3, "decoder");
  {
    const trace::Range action{{"3F5", trace::Activity::forward, 3, 5}};
    const nvtx::Range own{"sort"};
    nvtx::mark("half way");
  }
  const std::vector<Heard> ranges = nvtx_listener::take();
  ASSERT_THAT(names(ranges, ".*"), ElementsAre("3F5", "sort", "half way"));
  EXPECT_EQ(std::tuple(ranges[2].parent, ranges[2].category, ranges[2].payload),
            std::tuple("sort", "decoder", 5));
}

}  // namespace
}  // namespace troupe::cli
