// Replicas, and planning for machines that are not there.

#include <cstring>
#include <sstream>

#include "cli/command.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

using testing::HasSubstr;

class Replicated : public Command {
 protected:
  Replicated() {
    test::tiny_gpt({.dropout = 0.2F}).save("gpt.onnx");
    save_tensors("text.npz", {{"input_ids", test::random_integers({23, 8}, 1, 32)},
                              {"labels", test::random_integers({23, 8}, 2, 32)}});
  }

  static auto within_rounding(const nlohmann::json& losses) {
    return testing::Pointwise(testing::DoubleNear(1e-6), losses.get<std::vector<double>>());
  }

  const std::string train_ =
      "train gpt.onnx --data text.npz --batch-size 8 --threads 1 --no-save --clip-norm 1 ";
  const std::string four_ = "--devices cpu,cpu,cpu,cpu --replicas 2 ";
};

TEST_F(Replicated, CheckpointsResumeUnderAnyNumber) {
  const nlohmann::json alone = reported(train_ + "--devices cpu --steps 9 --eval-data text.npz");
  std::vector<double> losses;
  nlohmann::json report;
  for (const std::string& layout :
       {four_, std::string{"--devices cpu,cpu "}, std::string{"--devices cpu,cpu,cpu --replicas 3 "}}) {
    report = reported(
        train_ + layout +
        fmt::format(
            "--checkpoint kept --resume --eval-data text.npz --html page.html --trace trace.json --steps {}",
            losses.size() + 3));
    losses.insert(losses.end(), report["losses"].begin(), report["losses"].end());
    for (const auto& device : report["devices"]) EXPECT_EQ(device["peak_bytes"], device["planned_bytes"]);
  }
  EXPECT_THAT(losses, within_rounding(alone["losses"]));
  EXPECT_NEAR(report["evaluations"].back()["loss"], alone["evaluations"].back()["loss"], 1e-6);
}

TEST_F(Replicated, ASavedPlanHasThemAll) {
  const nlohmann::json planned = reported(
      train_ + four_ + "--steps 2 --precision bf16 --save-plan plan.json --memory-profile memory.json");
  const nlohmann::json followed = reported(train_ + "--steps 2 --plan plan.json");
  for (const char* key : {"replicas", "stages", "losses"}) EXPECT_EQ(followed[key], planned[key]);
  expect_exit(2, train_ + "--plan plan.json --replicas 4", "has 2 replicas");
}

TEST_F(Replicated, ShareOutTheRowsOfARun) {
  const std::string run = "run gpt.onnx --input text.npz --micro-batches 6 --threads 1 ";
  reported(run + "--devices cpu --output alone.npz");
  const nlohmann::json report = reported(
      run + four_ + "--output out.npz --html page.html --save-plan plan.json --memory-profile memory.json");
  for (const auto& device : report["devices"]) EXPECT_GT(device["busy_fraction"], 0);
  EXPECT_EQ(floats_in("out.npz", "logits"), floats_in("alone.npz", "logits"));
  EXPECT_EQ(reported(run + "--output out.npz --plan plan.json")["stages"], report["stages"]);
}

TEST_F(Replicated, RefusesWhatCannotBeSharedOut) {
  expect_exit(2, train_ + "--devices cpu,cpu,cpu --replicas 2",
              "3 devices cannot be dealt out evenly to 2 replicas");
  expect_exit(2, "train gpt.onnx --data text.npz --batch-size 1 " + four_, "too small for 2 replicas");
}

TEST_F(Replicated, APlanComparesTheirNumbersOnGpusThatItNames) {
  test::tiny_gpt({.width = 512, .positions = 512}).save("wide.onnx");
  const std::string plan =
      "plan wide.onnx --train --shape batch=64 --shape sequence=512 --devices cuda:0-3 --gpu ";
  EXPECT_THAT(troupe(plan + "h100").out,
              testing::AllOf(HasSubstr("H100 SXM, and are not measured"),
                             testing::ContainsRegex("--replicas:.* 1 +4 .* 2 +2 .* 4 +1 ")));
  const auto seconds = [&](const std::string& flags) -> double {
    return reported(plan + flags + " --replicas 4")["predicted_step_seconds"];
  };
  EXPECT_LT(seconds("h100 --precision bf16"), seconds("h100 --precision tf32"));
  EXPECT_LT(seconds("h100 --precision tf32"), seconds("h100"));
  EXPECT_LT(seconds("h100"), seconds("t4") / 4);
  expect_exit(2, plan + "h101", "use a100");
}

TEST_F(Replicated, APlanForGenerationComparesTheirTokens) {
  const std::string out = troupe("plan gpt.onnx --generate --max-sequences 1 --devices cpu,cpu").out;
  const std::size_t table = out.find("tokens/s\n");
  ASSERT_NE(table, std::string::npos) << out;
  std::istringstream rows{out.substr(table + std::strlen("tokens/s"))};
  std::string skipped;
  std::array<double, 2> rates{};
  for (double& rate : rates) rows >> skipped >> skipped >> skipped >> skipped >> rate;
  // One sequence keeps only one stage busy, and each replica has a sequence of its own.
  EXPECT_GE(rates[1], 1.99 * rates[0]);
  EXPECT_LT(rates[1], 4 * rates[0]);
}

TEST_F(Replicated, APlanThatDoesNotFitStillHasItsReportAndItsPage) {
  for (const std::string job : {"--train --shape input_ids=8x16", "--shape input_ids=8x16", "--generate"}) {
    const Outcome outcome =
        troupe("plan gpt.onnx --devices cuda:0-9@2KiB --report report.json --html page.html " + job);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.errors, HasSubstr("the 10 devices need"));
    EXPECT_EQ(nlohmann::json::parse(contents_of("report.json"))["fits"], false);
    EXPECT_THAT(contents_of("page.html"), HasSubstr(R"("uses":{"weights":)"));
    std::filesystem::remove("page.html");
  }
}

TEST_F(Replicated, ACutMayBeAModulesPath) {
  const std::string plan = "plan language.onnx --input language.npz --devices cpu,cpu";
  const std::string module = reported(plan)["stages"][1]["modules"].back();
  EXPECT_EQ(reported(plan + " --cut " + module)["stages"][1]["modules"], nlohmann::json::array({module}));
}

}  // namespace
}  // namespace troupe::cli
