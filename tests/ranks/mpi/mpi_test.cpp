// The program itself under mpirun, against one process.

#include <sys/wait.h>

#include <csignal>
#include <future>
#include <thread>

#include "cli/command.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

using testing::HasSubstr;

class Launched : public Command {
 protected:
  Launched() {
    test::tiny_gpt({.dropout = 0.2F}).save("gpt.onnx");
    save_tensors("text.npz", {{"input_ids", test::random_integers({23, 8}, 1, 32)},
                              {"labels", test::random_integers({23, 8}, 2, 32)}});
  }

  static Outcome mpirun(const std::string& way, const std::string& arguments) {
    // NOLINTNEXTLINE(bugprone-command-processor): the tests write command lines as users do.
    const int status = std::system(
        fmt::format("'{}' {} {} </dev/null >out.txt 2>errors.txt", MPIRUN, way, arguments).c_str());
    return {WEXITSTATUS(status), contents_of("out.txt"), contents_of("errors.txt")};
  }

  static std::string times(int count, const std::string& line) {
    return fmt::format("-np {} '{}' {}", count, TROUPE_PROGRAM, line);
  }

  static nlohmann::json reported_by(int count, const std::string& way, const std::string& line) {
    const Outcome outcome = mpirun(way, times(count, line + " --report ranks.json"));
    EXPECT_EQ(outcome.status, 0) << outcome.errors;
    return nlohmann::json::parse(contents_of("ranks.json"));
  }

  /// Sends a signal to one of the two ranks of an endless job, once that has written a checkpoint.
  Outcome signalled(int signal, int rank = 1, const std::string& flags = "") const {
    const std::string line =
        job_ + "--steps 1000000 --checkpoint kept --checkpoint-every 2 --keep 1000 --report stopped.json " +
        flags;
    const std::array parts{
        fmt::format(R"(-np 1 sh -c 'echo $$ >pid; exec "$@"' sh '{}' {})", TROUPE_PROGRAM, line),
        times(1, line)};
    std::future<Outcome> outcome =
        std::async(std::launch::async, mpirun, "sm", parts[rank] + " : " + parts[1 - rank]);
    while (outcome.wait_for(std::chrono::milliseconds{1}) != std::future_status::ready) {
      if (!std::filesystem::exists("kept/000001-step-2")) continue;
      ::kill(std::stoi(contents_of("pid")), signal);
      break;
    }
    return outcome.get();
  }

  const std::string job_ =
      "train gpt.onnx --data text.npz --batch-size 7 --seed 5 --clip-norm 1 --threads 1 --micro-batches 4 ";
};

TEST_F(Launched, TrainingGivesOneProcesssLossesAndWeightsBitForBit) {
  const std::string line = job_ + "--steps 6 --eval-data text.npz ";
  const auto alone = reported(line + "--devices cpu --save alone.onnx");
  for (const auto& [count, way, schedule] :
       {std::tuple{2, "sm", "1f1b"}, {4, "sm", "zb-v"}, {2, "tcp", "interleaved"}, {4, "tcp", "1f1b"}}) {
    SCOPED_TRACE(fmt::format("{} ranks over {}", count, way));
    const auto report = reported_by(
        count, way, line + "--save ranks.onnx --trace trace.json --capture 1 --schedule " + schedule);
    EXPECT_EQ(report["losses"], alone["losses"]);
    EXPECT_EQ(report["evaluations"], alone["evaluations"]);
    EXPECT_TRUE(contents_of("ranks.onnx") == contents_of("alone.onnx"));
    std::filesystem::remove("ranks.onnx");

    ASSERT_EQ(report["devices"].size(), count);
    for (const auto& device : report["devices"]) EXPECT_EQ(device["peak_bytes"], device["planned_bytes"]);
    std::set<int> rows;
    for (const auto trace = nlohmann::json::parse(contents_of("trace.json"));
         const auto& event : trace["traceEvents"]) {
      if (event.value("cat", "") == "Action") rows.insert(event["pid"].get<int>());
    }
    EXPECT_EQ(std::ssize(rows), count);
  }
}

TEST_F(Launched, QuantisedAdaptersInFloat16GiveOneProcesssLossesAndAdapter) {
  const std::string line =
      job_ + "--steps 4 --lora-rank 2 --quantize int8 --precision fp16 --group h1*:lr=0.1 --save-adapter ";
  EXPECT_EQ(reported_by(2, "sm", line + "ranks")["losses"], reported(line + "alone --devices cpu")["losses"]);
  EXPECT_TRUE(contents_of("ranks/adapter_model.safetensors") ==
              contents_of("alone/adapter_model.safetensors"));
}

TEST_F(Launched, InferenceGivesOneProcesssOutputs) {
  const std::string line = "run gpt.onnx --input text.npz --threads 1 --micro-batches 5 --output ";
  reported(line + "alone.safetensors --devices cpu");
  EXPECT_EQ(
      reported_by(3, "tcp",
                  line + "ranks.safetensors --devices cpu,cpu@9MiB,cpu")["devices"][1]["capacity_bytes"],
      9 << 20);
  EXPECT_TRUE(contents_of("ranks.safetensors") == contents_of("alone.safetensors"));
}

TEST_F(Launched, GenerationGivesOneProcesssTokens) {
  test::tiny_gpt().save("plain.onnx");
  const std::string line =
      "generate plain.onnx --input text.npz --threads 1 --max-new-tokens 8 --top-k 5 "
      "--cache-tokens 64 --output ";
  reported(line + "alone.safetensors --devices cpu");
  EXPECT_EQ(reported_by(3, "sm", line + "ranks.safetensors")["stages"].size(), 3);
  EXPECT_TRUE(contents_of("ranks.safetensors") == contents_of("alone.safetensors"));
}

TEST_F(Launched, ASignalToAnyRankLeavesACheckpointForAnyNumberOfRanks) {
  EXPECT_EQ(signalled(SIGTERM).status, 75);
  auto losses = nlohmann::json::parse(contents_of("stopped.json"))["losses"];
  const std::string line = job_ + fmt::format("--steps {} ", losses.size() + 3);
  const auto resumed = reported_by(3, "sm", line + "--checkpoint kept --resume")["losses"];
  losses.insert(losses.end(), resumed.begin(), resumed.end());
  EXPECT_EQ(losses, reported(line + "--devices cpu")["losses"]);
}

TEST_F(Launched, EveryRankResumesWithTheCheckpointsSettings) {
  const std::string line = job_ + "--devices cpu --lr 0.02 --weight-decay 0.5 --freeze wte ";
  const auto unbroken = reported(line + "--steps 5")["losses"];
  auto losses = reported(line + "--steps 2 --checkpoint kept")["losses"];
  const auto resumed =
      reported_by(2, "sm", "train gpt.onnx --data text.npz --steps 5 --checkpoint kept --resume")["losses"];
  losses.insert(losses.end(), resumed.begin(), resumed.end());
  EXPECT_EQ(losses, unbroken);
}

TEST_F(Launched, ADeadRankEndsTheJobWithTheLaunchersStatus) {
  EXPECT_EQ(signalled(SIGKILL).status, 128 + SIGKILL);
}

TEST_F(Launched, AFrozenRankZeroEndsTheJob) {
  const Outcome outcome = signalled(SIGSTOP, 0, "--timeout 3");
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.errors, HasSubstr("rank 1 has heard nothing of rank 0 for 3 s"));
}

TEST_F(Launched, ReplicasAsFourRanksGiveTheBitsOfOneProcess) {
  const std::string line = job_ + "--steps 4 --replicas 2 --devices cpu,cpu,cpu,cpu --no-save";
  EXPECT_EQ(reported_by(4, "sm", line)["losses"], reported(line)["losses"]);
}

TEST_F(Launched, RanksThatDisagreeAreRefused) {
  const auto beside = [&](const std::string& other) {
    const Outcome outcome = mpirun("sm", times(1, job_) + " : " + times(1, other));
    EXPECT_EQ(outcome.status, 2);
    return outcome.errors;
  };
  EXPECT_THAT(beside(job_ + "--lr 0.1"),
              HasSubstr(R"(disagree on --lr: rank 1 has "0.1", and rank 0 has none)"));
  test::tiny_gpt({.dropout = 0.3F}).save("other.onnx");
  EXPECT_THAT(beside("train other" + job_.substr(job_.find(".onnx"))), HasSubstr("disagree on the model's"));
  EXPECT_THAT(beside("train missing" + job_.substr(job_.find(".onnx"))),
              testing::ContainsRegex("rank 1: .*missing.onnx"));
}

TEST_F(Launched, AProgramOfTheLibrarysGivesOneProcesssResults) {
  const auto output_of = [](int count) {
    return mpirun("sm", fmt::format("-np {} '{}' trained.onnx", count, RANKS_EXAMPLE));
  };
  const Outcome alone = output_of(1);
  EXPECT_THAT(alone.out, testing::ContainsRegex("loss 0\\.0.*squares float32")) << alone.errors;
  const Outcome shared = output_of(2);
  EXPECT_EQ(shared.status, 0) << shared.errors;
  EXPECT_EQ(shared.out, alone.out);
}

}  // namespace
}  // namespace troupe::cli
