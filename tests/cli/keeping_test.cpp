// However a training job ends, what it has learnt is kept, and only the same job resumes it.

#include <cmath>
#include <csignal>
#include <thread>

#include "cli/command.h"
#include "io/conversion.h"
#include "io/file.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

using testing::HasSubstr;
using testing::Not;

class Keeping : public Command {
 protected:
  static constexpr ElementType float32 = ElementType::float32;

  Keeping() {
    test::tiny_mlp().save("m.onnx");
    save_tensors("d.npz", rows());
  }

  static Tensors rows(std::int64_t count = 40, std::uint64_t seed = 1) {
    return {{"x", test::random_floats({count, 8}, seed)},
            {"labels", test::random_integers({count}, seed + 1, 4)}};
  }

  static void save_with_nan(const std::string& path, std::int64_t row) {
    const Tensors data = rows();
    data.at("x").values<float>()[8 * row + 5] = NAN;
    save_tensors(path, data);
  }

  static std::vector<double> losses_from(const std::string& line, std::size_t first = 0) {
    const std::vector<double> losses = reported(line)["losses"];
    return {losses.begin() + static_cast<std::ptrdiff_t>(first), losses.end()};
  }

  /// The model that a job of this many steps gives.
  std::string model_after(int steps) const {
    reported(fmt::format("{}--no-shuffle --steps {} --save wanted.onnx", job_, steps));
    return contents_of("wanted.onnx");
  }

  /// Sends SIGINT to an endless job once it has dumped a tensor.
  Outcome interrupted(const std::string& flags) const {
    std::filesystem::remove_all("dumps");
    const std::jthread interrupter{[](const std::stop_token& stop) {
      while (!stop.stop_requested() && (!std::filesystem::exists("dumps") || entries_of("dumps").empty()))
        std::this_thread::yield();
      if (!stop.stop_requested()) std::raise(SIGINT);
    }};
    return troupe(job_ + "--steps 100000000 --dump fc0 --dump-dir dumps --capture 1" + flags);
  }

  const std::string bare_ = "train m.onnx --data d.npz --devices cpu,cpu --threads 1 ";
  const std::string job_ = bare_ + "--batch-size 4 --micro-batches 2 ";
  const std::string resume_ = bare_ + "--checkpoint c --resume ";
};

TEST_F(Keeping, TheResultGetsANameOfItsOwnByDefault) {
  const std::string one = model_after(1);
  const std::string two = model_after(2);
  std::set<std::string> entries = entries_of(".");
  reported(job_ + "--no-save");
  EXPECT_EQ(entries_of("."), entries);
  EXPECT_THAT(troupe(job_ + "--no-shuffle --steps 1").out, HasSubstr("Saved m.trained.onnx"));
  reported(job_ + "--no-shuffle --steps 2");
  reported(job_ + "--checkpoint c");
  EXPECT_TRUE(contents_of("m.trained.onnx") == one);
  EXPECT_TRUE(contents_of("m.trained-2.onnx") == two);
  entries.insert({"m.trained.onnx", "m.trained-2.onnx", "c"});
  EXPECT_EQ(entries_of("."), entries);

  const io::UnusedPath other_job{"m.trained.onnx"};
  EXPECT_EQ(other_job.path(), "m.trained-3.onnx");
  EXPECT_EQ(io::UnusedPath{"m.trained.onnx"}.path(), "m.trained-4.onnx");
}

TEST_F(Keeping, TheModelIsSavedBeforeWhatMayFail) {
  const std::string wanted = model_after(2);
  const std::string line = job_ + "--no-shuffle --steps 2 ";
  EXPECT_EQ(troupe(line + "--save t.onnx --report /dev/full").status, 1);
  EXPECT_TRUE(contents_of("t.onnx") == wanted);
  EXPECT_EQ(troupe(line + "--save /dev/full").status, 1);
  EXPECT_TRUE(contents_of("m.trained.onnx") == wanted);
}

TEST_F(Keeping, AnEvaluationThatFailsOnADeviceCostsNoWork) {
  // The index follows from a product, so only running the model shows that it is out of range.
  test::OnnxFile file;
  const auto x = file.input("x", float32, {"n", 1});
  const auto product = file.node("MatMul", {x, file.initializer("one", Tensor::of<float>({1, 1}, {1}))});
  const auto index = file.node("Cast", {product}, {{"to", 7}});
  file.output("y", file.node("Gather", {file.initializer("table", test::random_floats({3, 4}, 1)), index}));
  file.save("m.onnx");
  const Tensor labels = Tensor::of<std::int64_t>({2, 1}, {3, 3});
  save_tensors("d.npz", {{"x", Tensor::of<float>({2, 1}, {0, 2})}, {"labels", labels}});
  save_tensors("e.npz", {{"x", Tensor::of<float>({2, 1}, {0, 9})}, {"labels", labels}});
  const std::string line = bare_ + "--trainable table --save ";
  reported(line + "wanted.onnx");
  for (const char* epochs : {"1", "5"}) {
    std::filesystem::remove("t.onnx");
    EXPECT_THAT(troupe(line + "t.onnx --eval-data e.npz --epochs " + epochs).errors,
                HasSubstr("out of range"));
    EXPECT_TRUE(contents_of("t.onnx") == contents_of("wanted.onnx")) << epochs;
  }
}

TEST_F(Keeping, AStoppedRunReplacesNoModel) {
  io::write_file("best.onnx", "finished");
  EXPECT_EQ(interrupted(" --save best.onnx").status, 75);
  EXPECT_EQ(interrupted(" --save best.onnx").status, 75);
  EXPECT_EQ(interrupted(" --save fresh.onnx").status, 75);
  EXPECT_EQ(interrupted("").status, 75);
  EXPECT_EQ(contents_of("best.onnx"), "finished");
  for (const char* kept : {"best.stopped.onnx", "best.stopped-2.onnx", "fresh.onnx", "m.trained.onnx"})
    reported(fmt::format("run {} --input d.npz --output y.npy", kept));
}

TEST_F(Keeping, ABadRowEndsTheJobWithTheStepsBeforeIt) {
  const std::string wanted = model_after(9);
  save_with_nan("d.npz", 37);
  const Outcome outcome = troupe(job_ + "--no-shuffle --save t.onnx");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.errors, HasSubstr(R"(row 37 of "x" in "d.npz" has a NaN)"));
  EXPECT_TRUE(contents_of("t.onnx") == wanted);
  for (const char* seed : {"1", "2", "3"}) expect_exit(2, job_ + "--no-save --seed " + seed, "row 37 of");
}

TEST_F(Keeping, OnceABadRowIsMendedTheJobResumesAsIfUnbroken) {
  const std::vector<double> unbroken = losses_from(job_ + "--no-shuffle --epochs 2", 9);
  save_with_nan("d.npz", 37);
  EXPECT_EQ(troupe(job_ + "--no-shuffle --epochs 2 --checkpoint c --checkpoint-every 3").status, 2);
  const std::set<std::string> checkpoints = entries_of("c");
  expect_exit(2, resume_, "row 37 of");
  EXPECT_EQ(entries_of("c"), checkpoints);
  const Tensors changed = rows();
  changed.at("x").values<float>()[8 * 35] = 0;
  save_tensors("d.npz", changed);
  expect_exit(2, resume_, "was trained on other data");
  save_tensors("d.npz", rows());
  EXPECT_EQ(losses_from(resume_), unbroken);
}

TEST_F(Keeping, BadFloatsAreFoundInEveryTypeButMasksMayBeInfinite) {
  for (const ElementType element :
       {ElementType::float16, ElementType::bfloat16, float32, ElementType::float64}) {
    const auto typed = [&](const Tensor& tensor) {
      return io::load(io::converted(io::stored(tensor), element));
    };
    test::OnnxFile file;
    const auto w = file.initializer("w", typed(test::random_floats({2, 2}, 1)));
    const auto scores = file.node("MatMul", {file.input("x", element, {"n", 2}), w});
    file.output("y",
                file.node("Softmax", {file.node("Add", {scores, file.input("mask", element, {"n", 2})})}));
    file.input("unused", element, {"n", 2});
    file.save("m.onnx");
    const auto outcome_with = [&](const std::string& name, float value) {
      Tensors data;
      for (const char* each : {"x", "mask", "unused", "labels"}) {
        const Tensor numbers = test::random_floats({6, 2}, 2);
        if (each == name) numbers.values<float>()[9] = value;
        data[each] = typed(numbers);
      }
      save_tensors("d.safetensors", data);
      return troupe("train m.onnx --data d.safetensors --devices cpu --no-save");
    };
    SCOPED_TRACE(to_string(element));
    EXPECT_EQ(outcome_with("mask", -INFINITY).status, 0);
    EXPECT_EQ(outcome_with("unused", NAN).status, 0);
    EXPECT_THAT(outcome_with("mask", -NAN).errors,
                HasSubstr(R"(row 4 of "mask" in "d.safetensors" has a NaN)"));
    EXPECT_THAT(outcome_with("labels", NAN).errors, HasSubstr(R"(row 4 of "labels")"));
    EXPECT_THAT(outcome_with("labels", INFINITY).errors, HasSubstr("has an infinity"));
    EXPECT_THAT(outcome_with("x", -INFINITY).errors, HasSubstr("has an infinity"));
  }
}

TEST_F(Keeping, BadIdsAndLabelsAreNamedByRow) {
  test::tiny_gpt({.layers = 1}).save("m.onnx");
  const auto save = [](const std::string& path, const std::string& name, std::int64_t value,
                       int position = 3) {
    const Tensors data{{"input_ids", test::random_integers({11, 6}, 1, 32)},
                       {"labels", test::random_integers({11, 6}, 2, 32)}};
    data.at(name).values<std::int64_t>()[6 * 9 + position] = value;
    save_tensors(path, data);
  };
  const std::string line = job_ + "--no-save";
  for (const auto& [name, value] :
       {std::pair{"input_ids", 32}, {"input_ids", -33}, {"labels", 32}, {"labels", -1}}) {
    const auto message = [&, array = name, index = value](const char* file) {
      return fmt::format(R"(row 9 of "{}" in "{}", the index {} is out of range)", array, file, index);
    };
    save("d.npz", name, value);
    expect_exit(2, line, message("d.npz"));
    save("d.npz", "labels", -100);
    save("e.npz", name, value);
    expect_exit(2, job_ + "--eval-data e.npz --save never.onnx", message("e.npz"));
  }
  reported(line);
  save("d.npz", "labels", 99, 0);  // No position is scored against the first label.
  reported(line + " --shift-labels");
}

TEST_F(Keeping, AnIndexIsFollowedThroughTheGraph) {
  // Time comes first, the ids go through a table, and the model has its own loss, which ignores 255.
  test::OnnxFile file;
  std::vector<std::int64_t> words(100, 1);
  words[70] = 5;
  const auto ids = file.node("Transpose", {file.input("ids", ElementType::int32, {"n", 3})});
  const auto mapped =
      file.node("Gather", {file.initializer("words", Tensor::of({100}, words)), ids}, {}, "map");
  const auto embedded =
      file.node("Gather", {file.initializer("table", test::random_floats({5, 4}, 1)), mapped}, {}, "embed");
  const auto logits = file.node("ReduceMean", {embedded, file.integers({0})}, {{"keepdims", 0}});
  file.output("loss",
              file.node("SoftmaxCrossEntropyLoss", {logits, file.input("classes", ElementType::int64, {"n"})},
                        {{"ignore_index", 255}}));
  file.save("m.onnx");
  const auto errors_with = [&](std::int32_t id, std::int64_t label) {
    const Tensors data{{"ids", Tensor::of({7, 3}, std::vector<std::int32_t>(21))},
                       {"classes", test::random_integers({7}, 1, 4)}};
    data.at("ids").values<std::int32_t>()[3 * 5 + 1] = id;
    data.at("classes").values<std::int64_t>()[2] = label;
    save_tensors("d.npz", data);
    return troupe(bare_ + "--loss output:loss --no-save --quiet").errors;
  };
  EXPECT_EQ(errors_with(99, 255), "");
  EXPECT_THAT(errors_with(100, 0),
              HasSubstr(R"(row 5 of "ids" in "d.npz", the index 100 is out of range for node "map")"));
  EXPECT_THAT(errors_with(70, 0),
              HasSubstr(R"(row 5 of "ids" in "d.npz", the index 5 is out of range for node "embed")"));
  EXPECT_THAT(errors_with(0, -100),
              HasSubstr(R"(row 2 of "classes" in "d.npz", the index -100 is out of range)"));
}

TEST_F(Keeping, FloatLabelsOfZeroAndOneNeedALoss) {
  Tensors data = rows();
  const std::span<float> labels =
      (data["labels"] = Tensor::of({40, 4}, std::vector<float>(160))).values<float>();
  save_tensors("d.npz", data);
  reported(job_);
  labels[7] = 1;
  save_tensors("d.npz", data);
  expect_exit(2, job_, "say which loss is meant with --loss");
  reported(job_ + "--loss mse --steps 1 --checkpoint c");
  reported(resume_ + "--steps 2");
  labels.back() = 0.5;
  save_tensors("d.npz", data);
  reported(job_);
}

TEST_F(Keeping, CheckpointsAreAlsoWrittenByTheClock) {
  EXPECT_THAT(troupe("train --help").out, HasSubstr("--checkpoint-minutes FLOAT=10 "));
  reported(job_ + "--steps 3 --checkpoint c --keep 9 --checkpoint-minutes 1e-30");
  EXPECT_THAT(entries_of("c"),
              testing::ElementsAre(".lock", "000001-step-1", "000002-step-2", "000003-step-3"));
}

TEST_F(Keeping, ResumingKeepsWhatIsLeftOutAndAnnouncesChanges) {
  Tensors data = rows();
  data["answers"] = data.extract("labels").mapped();
  save_tensors("d.npz", data);
  for (const std::string settings :
       {"--optimizer sgd --momentum 0.9 --lr 0.02 --clip-norm 0.1 --no-shuffle --freeze fc0* ",
        "--lr 0.03 --weight-decay 0.3 --warmup-steps 7 --seed 9 --trainable fc1* "}) {
    std::filesystem::remove_all("c");
    const std::string line = job_ + settings + "--labels answers ";
    const std::vector<double> unbroken = losses_from(line + "--steps 9", 5);
    reported(line + "--steps 5 --checkpoint c --checkpoint-every 1 --keep 8");
    EXPECT_THAT(troupe(resume_).out, HasSubstr("5 steps are done already"));
    EXPECT_EQ(losses_from(resume_ + "--steps 9"), unbroken);
    EXPECT_EQ(entries_of("c").size(), 1 + 8);
  }
  EXPECT_EQ(troupe(resume_ + "--lr 0.03 --loss cross-entropy --outputs y --quiet").errors, "");
  EXPECT_EQ(troupe(resume_ + "--lr 0.5 --quiet").errors, "troupe: resuming changes --lr from 0.03 to 0.5\n");
  // 36 of the 80 rows are used, which leaves 44.
  EXPECT_EQ(losses_from(resume_ + "--epochs 2 --batch-size 11").size(), 4);
}

TEST_F(Keeping, ResumingRefusesAnotherModelDataOrLoss) {
  const auto save_model = [](std::uint64_t frozen_seed, float scale, const std::string& activation) {
    test::OnnxFile file;
    const auto x = file.node("Mul", {file.input("x", float32, {"n", 8}), file.number(scale)});
    const auto hidden =
        file.node("MatMul", {x, file.initializer("base", test::random_floats({8, 8}, frozen_seed))});
    file.output("y", file.node("MatMul", {file.node(activation, {hidden}),
                                          file.initializer("head", test::random_floats({8, 4}, 1))}));
    return file;
  };
  save_model(1, 2, "Tanh").save("m.onnx");
  reported(job_ + "--trainable head --steps 3 --checkpoint c --save t.onnx");
  expect_exit(2, resume_ + "--loss output:y", "as its --loss");
  save_model(2, 2, "Tanh").save("m.onnx");
  expect_exit(2, resume_ + "--new-data", R"(the frozen weights differ, in "base")");
  save_model(1, 3, "Tanh").save("m.onnx");
  expect_exit(2, resume_, "is of another model");
  save_model(1, 2, "Relu").save("m.onnx");
  expect_exit(2, resume_, "is of another model");

  // The same numbers in other files are the same job.
  test::OnnxFile moved = save_model(1, 2, "Tanh");
  moved.data_file = "weights.bin";
  moved.producer = "another";
  moved.save("m.onnx");
  Tensors data = rows();
  data["x"] = io::load(io::converted(io::stored(data["x"]), ElementType::float64));
  save_tensors("same.safetensors", data);
  reported("train t.onnx --data same.safetensors --checkpoint c --resume --steps 4");

  data.at("labels").values<std::int64_t>().back() ^= 1;
  save_tensors("d.npz", data);
  expect_exit(2, resume_, R"(it differs in "labels"; give --new-data)");
  save_tensors("d.npz", rows(20, 5));
  expect_exit(2, resume_, "it had 40 rows, not 20");
  const auto report = reported(resume_ + "--new-data --epochs 1");
  EXPECT_EQ(report["first_step"], 4);
  EXPECT_EQ(report["losses"].size(), 5);
  EXPECT_THAT(troupe(resume_ + "--new-data").errors, Not(HasSubstr("new data")));
}

TEST_F(Keeping, TheClassAxisIsPartOfTheLoss) {
  test::OnnxFile file;
  const auto bias = file.initializer("bias", Tensor::of<float>({2, 2}, {0, 0, 0, 0}));
  file.output("y", file.node("Add", {file.input("x", float32, {"n", 2, 2}), bias}));
  file.save("m.onnx");
  save_tensors("d.npz", {{"x", Tensor::of<float>({1, 2, 2}, {1, 1, 0, 0})},
                         {"labels", Tensor::of<std::int64_t>({1, 2}, {0, 0})}});
  const std::string line = bare_ + "--trainable bias --lr 0 --class-axis ";
  EXPECT_THAT(losses_from(line + "2"), near(std::array{std::log(2.0)}));
  const std::array along_one{std::log(1 + std::exp(-1.0))};
  EXPECT_THAT(losses_from(line + "1 --checkpoint c"), near(along_one));
  EXPECT_THAT(losses_from(resume_ + "--steps 2"), near(along_one));
  expect_exit(2, resume_ + "--class-axis 2", "as its --class-axis");
}

TEST_F(Keeping, ACheckpointOfFormat1ResumesToPyTorchsLosses) {
  std::filesystem::copy(CLI_FIXTURES "/format-1", "c", std::filesystem::copy_options::recursive);
  const std::vector<double> answer = nlohmann::json::parse(contents_of("answers.json"))["image"];
  EXPECT_THAT(losses_from("train image.onnx --data image.npz --lr 0.05 --steps 6 --checkpoint c --resume"),
              near(std::span{answer}.subspan(3)));
}

}  // namespace
}  // namespace troupe::cli
