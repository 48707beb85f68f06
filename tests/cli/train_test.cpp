#include <csignal>
#include <fstream>
#include <thread>

#include "cli/command.h"
#include "models/tiny_models.h"
#include "pipeline/job/devices_file.h"

namespace troupe::cli {
namespace {

using Losses = std::vector<double>;

class Tuning : public Command {
 protected:
  /// PyTorch's, from data/make_fixtures.py.
  static Losses answer(const std::string& name) {
    return nlohmann::json::parse(contents_of("answers.json"))[name];
  }

  static Losses losses_of(const std::string& line) { return reported(line)["losses"]; }

  const std::string language_ = "train language.onnx --data language.npz --batch-size 10 --threads 1 ";
  const std::string in_order_ = language_ + "--steps 6 --no-shuffle --micro-batches 4 ";
  const std::string sgd_ = in_order_ + "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.01 ";
};

TEST_F(Tuning, FollowsPyTorchBitForBitUnderEverySchedule) {
  const Losses alone = losses_of(sgd_ + "--devices cpu --save alone.onnx");
  EXPECT_THAT(alone, near(answer("sgd")));
  for (const char* kind : {"gpipe", "1f1b", "interleaved", "looped-bfs", "looped-half", "zb-h1", "zb-h2",
                           "zb-v", "v-half", "v-min", "dualpipe-v", "auto"}) {
    for (const char* layout :
         {"cpu,cpu --recompute all", "cpu,cpu,cpu --recompute cheap", "cpu,cpu,cpu,cpu --recompute none"}) {
      EXPECT_EQ(losses_of(fmt::format("{}--save other.onnx --schedule {} --devices {}", sgd_, kind, layout)),
                alone)
          << kind;
      EXPECT_TRUE(contents_of("other.onnx") == contents_of("alone.onnx")) << kind;
    }
  }
}

TEST_F(Tuning, EvaluatesAndSavesWhatItLearned) {
  const auto report = reported(sgd_ + "--devices cpu,cpu --eval-data language.npz --save trained.onnx");
  ASSERT_EQ(report["evaluations"].size(), 3);
  EXPECT_THAT(Losses{report["evaluations"][2]["loss"].get<double>()}, near(answer("sgd_evaluation")));
  EXPECT_THAT(report["losses"].get<Losses>(), near(answer("sgd")));
  reported("run trained.onnx --input language.npz --output out.npz");
  EXPECT_THAT(floats_in("out.npz", "output"), near(floats_in("language.npz", "trained_output")));
}

TEST_F(Tuning, FollowsPyTorchsAdamWWithClippingWarmUpAndDecay) {
  const std::string line =
      in_order_ +
      "--devices cpu,cpu --labels input_ids --lr 0.01 --clip-norm 0.5 --warmup-steps 2 --lr-decay cosine";
  expect_exit(2, line, "give --shift-labels");
  EXPECT_THAT(losses_of(line + " --shift-labels"), near(answer("adamw")));
}

TEST_F(Tuning, TrainsWhatItIsTold) {
  EXPECT_THAT(losses_of(in_order_ + "--optimizer sgd --lr 0.1 --trainable mlp.*"), near(answer("mlp_alone")));
  EXPECT_THAT(troupe(sgd_ + "--freeze norm.*").errors,
              testing::AllOf(testing::HasSubstr("Frozen: 16 numbers in 2 tensors"),
                             testing::HasSubstr("Tied: "), testing::HasSubstr("Padding: ")));
  EXPECT_THAT(losses_of(sgd_ + "--no-tie"), testing::Not(near(answer("sgd"))));
  EXPECT_THAT(losses_of(sgd_ + "--padding-row bert.*=none"), testing::Not(near(answer("sgd"))));
  expect_exit(2, sgd_ + "--freeze nothing*", "nothing*");
}

TEST_F(Tuning, KeepsBatchStatisticsAsPyTorchDoes) {
  const std::string line =
      "train image.onnx --data image.npz --optimizer sgd --lr 0.05 --batch-size 10 --steps 6 --no-shuffle "
      "--micro-batches 2 --devices cpu,cpu --recompute all --eval-data image.npz --checkpoint kept";
  EXPECT_THAT(losses_of(line), near(answer("image")));
  for (const auto& entry : std::filesystem::recursive_directory_iterator{"kept"}) {
    if (entry.path().extension() == ".safetensors") std::filesystem::copy_file(entry, "state.safetensors");
  }
  EXPECT_THAT(floats_in("state.safetensors", "1.running_mean"), near(answer("image_running_mean")));
}

TEST_F(Tuning, ResumesOnOtherDevicesBitForBit) {
  test::tiny_gpt({.dropout = 0.2F}).save("gpt.onnx");
  save_tensors("text.npz", {{"input_ids", test::random_integers({23, 8}, 1, 32)},
                            {"labels", test::random_integers({23, 8}, 2, 32)}});
  const std::string job = "train gpt.onnx --data text.npz --batch-size 7 --seed 5 --clip-norm 1 ";
  const std::string first = job + "--devices cpu,cpu --threads 1 --micro-batches 3 ";
  const Losses unbroken = losses_of(first + "--steps 9");

  Losses resumed = losses_of(first + "--steps 4 --checkpoint kept --checkpoint-every 3 --resume");
  expect_exit(2, first + "--checkpoint kept", "give --resume");
  expect_exit(2, first + "--checkpoint kept --resume --optimizer sgd", "was trained with \"adamw\"");
  expect_exit(2, first + "--checkpoint kept --resume --freeze wte", "is of another job");
  const auto report =
      reported(job + "--devices cpu,cpu,cpu --schedule zb-v --steps 9 --checkpoint kept --resume");
  EXPECT_EQ(report["first_step"], 4);
  resumed.insert(resumed.end(), report["losses"].begin(), report["losses"].end());
  EXPECT_EQ(resumed, unbroken);
}

TEST_F(Tuning, ASignalEndsItWithACheckpoint) {
  const std::jthread interrupter{[](const std::stop_token& stop) {
    while (!stop.stop_requested() && !std::filesystem::exists("kept/000001-step-5"))
      std::this_thread::yield();
    if (!stop.stop_requested()) std::raise(SIGTERM);
  }};
  EXPECT_EQ(troupe(language_ +
                   "--steps 1000000 --checkpoint kept --checkpoint-every 5 --keep 1000 --report stopped.json")
                .status,
            75);
  const std::size_t done = nlohmann::json::parse(contents_of("stopped.json"))["losses"].size();
  EXPECT_EQ(
      reported(language_ + fmt::format("--steps {} --checkpoint kept --resume", done + 1))["first_step"],
      done);
}

TEST_F(Tuning, FollowsItsFileOfDevices) {
  std::ofstream{"devices.txt"} << "tpu\n";
  expect_exit(2, language_ + "--devices-file devices.txt", "\"devices.txt\": ");
  std::ofstream{"devices.txt"} << "cpu\n";
  const std::jthread editor{[](const std::stop_token& stop) {
    const auto await_checkpoints = [&](std::size_t count) {
      while (!stop.stop_requested() &&
             (!std::filesystem::exists("kept") || entries_of("kept").size() < count))
        std::this_thread::sleep_for(std::chrono::milliseconds{1});
    };
    await_checkpoints(3);
    std::ofstream{"devices.txt"} << "\xEF\xBB\xBF"
                                    "cpu, cpu\r\n";
    // It must see the text twice, with the time to settle between.
    for (int look = 0; look < 2; ++look) {
      std::this_thread::sleep_for(pipeline::DevicesFile::settling_time);
      await_checkpoints(entries_of("kept").size() + 3);
    }
    if (!stop.stop_requested()) std::raise(SIGTERM);
  }};
  const std::string job = language_ + "--micro-batches 2 ";
  ASSERT_EQ(troupe(job + "--steps 1000000 --devices-file devices.txt --checkpoint kept --checkpoint-every 5 "
                         "--keep 100000 --report moved.json")
                .status,
            75);
  const nlohmann::json moved = nlohmann::json::parse(contents_of("moved.json"));
  EXPECT_EQ(moved["devices"].size(), 2);
  EXPECT_EQ(moved["rebalances"].size(), 1);
  EXPECT_EQ(moved["losses"],
            reported(job + fmt::format("--devices cpu --steps {}", moved["losses"].size()))["losses"]);
}

TEST_F(Tuning, DivergingLeavesTheLastCheckpointAlone) {
  const std::string line =
      "train image.onnx --data image.npz --optimizer sgd --checkpoint kept --keep 1 --resume ";
  reported(line + "--steps 2");
  const std::set<std::string> before = entries_of("kept");
  expect_exit(1, line + "--steps 9 --lr 1e30 --save never.onnx", "training has diverged");
  expect_exit(1, line + "--steps 3 --lr 1e39", "is no longer finite");
  EXPECT_EQ(entries_of("kept"), before);
}

TEST_F(Tuning, RefusesBadLabelsAndFlags) {
  const Tensor ids = test::random_integers({4, 5}, 1, 12);
  save_tensors("beyond.npz",
               {{"input_ids", ids}, {"labels", Tensor::of({4, 5}, std::vector<std::int64_t>(20, 12))}});
  save_tensors("uneven.npz", {{"input_ids", ids}, {"labels", test::random_integers({3, 5}, 2, 12)}});
  expect_exit(2, "train language.onnx --data beyond.npz", "the index 12 is out of range");
  expect_exit(2, "train language.onnx --data uneven.npz", "the inputs have 4 rows");
  expect_exit(2, language_ + "--labels answers", "no \"answers\"");
  expect_exit(2, language_ + "--momentum 0.9", "--momentum is SGD's");
  expect_exit(2, language_ + "--lr nan", "nan is not a number");
  expect_exit(2, language_ + "--schedule fastest", "fastest");
  expect_exit(2, language_ + "--save missing/model.onnx", "missing/model.onnx");
}

TEST_F(Tuning, PlansFromShapesAloneWhatItThenUses) {
  const std::string choices = " --devices cpu,cpu --threads 1 --micro-batches 4 --schedule 1f1b";
  const auto planned = reported("plan language.onnx --train --shape input_ids=10x5" + choices);
  const auto trained = reported("train language.onnx --data language.npz --batch-size 10" + choices);
  for (const int rank : {0, 1})
    EXPECT_EQ(trained["devices"][rank]["peak_bytes"], planned["devices"][rank]["planned_bytes"]);
}

}  // namespace
}  // namespace troupe::cli
