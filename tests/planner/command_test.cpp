#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/command_line.h"
#include "graph/onnx/onnx.h"
#include "io/tensor_writer.h"
#include "pipeline/plan/node_statistics.h"
#include "pipeline/plan/profile_file.h"
#include "planner/jobs.h"

namespace troupe::pipeline {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

/// Runs the program in a folder with "mlp.onnx", whose layers are 8, 16, 16, 16 and 4 wide, and 10 rows for
/// it.
class Planning : public testing::Test {
 protected:
  Planning() {
    std::filesystem::current_path(folder_.path());
    test::tiny_mlp().save("mlp.onnx");
    save_data("data.npz",
              {{"x", test::random_floats({10, 8}, 1)}, {"labels", test::random_integers({10}, 2, 4)}});
  }
  ~Planning() override { std::filesystem::current_path(before_); }

  static void save_data(const std::string& path, const Tensors& tensors) {
    io::TensorTypes types;
    for (const auto& [name, tensor] : tensors) types.emplace(name, tensor.type());
    io::TensorWriter writer{path, types};
    for (const auto& [name, tensor] : tensors) writer.sink(name)(0, tensor.bytes());
    writer.commit();
  }

  /// Expects that exit status, and gives the messages.
  static std::string troupe(const std::string& line, int status = 0) {
    std::vector<std::string> arguments;
    for (const std::string_view word : split(line, ' ')) arguments.emplace_back(word);
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    const int actual = cli::run_command_line(std::move(arguments));
    testing::internal::GetCapturedStdout();
    std::string messages = testing::internal::GetCapturedStderr();
    EXPECT_EQ(actual, status) << line << "\n" << messages;
    return messages;
  }

  static Json json_in(const std::string& path) { return Json::parse(contents_of(path)); }

  static Json reported(const std::string& line) {
    troupe(line + " --report report.json");
    return json_in("report.json");
  }

  static std::string replaced(std::string text, std::string_view old_part, std::string_view new_part) {
    for (std::size_t at = 0; (at = text.find(old_part, at)) != std::string::npos; at += new_part.size())
      text.replace(at, old_part.size(), new_part);
    return text;
  }

  const std::string sample_ = contents_of(PLANNER_FIXTURES "/plan-format-1.json");
  const std::string train_ = "train mlp.onnx --data data.npz --steps 2 --threads 1";
  const std::filesystem::path before_ = std::filesystem::current_path();
  TemporaryFolder folder_;
};

TEST_F(Planning, ASavedPlanIsFollowed) {
  for (const std::string schedule : {"1f1b", "zb-v", "auto"}) {
    const Json planned = reported(
        "plan mlp.onnx --train --data data.npz --devices cpu@1MiB,cpu --micro-batches 5 "
        "--recompute all --cut tanh0 --save-plan plan.json --schedule " +
        schedule);
    const Json followed = reported(train_ + " --plan plan.json --save-plan again.json");
    for (const char* key : {"schedule", "micro_batches", "stages"}) EXPECT_EQ(followed[key], planned[key]);
    EXPECT_EQ(followed["devices"][0]["capacity_bytes"], 1 << 20);
    EXPECT_EQ(json_in("again.json").value("actions", Json{}), json_in("plan.json").value("actions", Json{}));
    EXPECT_EQ(followed["losses"], reported(train_ + " --devices cpu --micro-batches 5")["losses"]);
  }
  const Json planned = reported(
      "plan mlp.onnx --shape x=6x8 --devices cpu,cpu --cut fc3 --micro-batches 2 --save-plan plan.json");
  EXPECT_EQ(reported("run mlp.onnx --input data.npz --output y.npy --plan plan.json")["stages"],
            planned["stages"]);
}

TEST_F(Planning, TheSampleIsReadAsEditorsSaveIt) {
  std::string utf16 = "\xff\xfe";
  for (const char letter : sample_) utf16 += {letter, '\0'};
  for (const std::string& text :
       {sample_, "\xef\xbb\xbf" + replaced(sample_, "\n", " \r\n"), utf16, "// Mine.\n" + sample_}) {
    folder_.write("plan.json", text);
    const Json report =
        reported("plan mlp.onnx --train --data data.npz --plan plan.json --save-plan again.json");
    EXPECT_EQ(report["stages"][0]["nodes"], Json({"fc0", "tanh0"}));
    EXPECT_EQ(contents_of("again.json"), sample_);
  }
}

TEST_F(Planning, TheSampleWithReplicasIsReadWhole) {
  const Json report = reported("plan mlp.onnx --train --data data.npz --plan " PLANNER_FIXTURES
                               "/plan-format-2.json --save-plan again.json");
  EXPECT_EQ(report["replicas"], 2);
  EXPECT_EQ(contents_of("again.json"), contents_of(PLANNER_FIXTURES "/plan-format-2.json"));
}

TEST_F(Planning, TheSampleProfileIsReadWholeAndPlannedWith) {
  const std::string sample = contents_of(PLANNER_FIXTURES "/profile-format-1.json");
  const auto model = graph::load_onnx("mlp.onnx");
  EXPECT_EQ(to_json(read_profile(folder_.write("profile.json", sample), *model), *model), sample);

  const Json measured = Json::parse(sample)["samples"].front();
  double seconds = 0;
  for (const Json& node : measured["nodes"]) {
    for (const Json& phase : node) seconds += phase.is_object() ? phase["seconds"].get<double>() : 0;
  }
  const Json report = reported(
      "plan mlp.onnx --train --data data.npz --devices cpu --threads 1 --micro-batches 1 "
      "--profile profile.json --batch-size " +
      measured["rows"].dump());
  EXPECT_NEAR(report["predicted_step_seconds"].get<double>(), seconds, seconds / 100);
}

TEST_F(Planning, ABadPlanIsRefused) {
  const std::vector<std::array<std::string, 3>> faults{
      {"\"format\": 1", "\"format\": 3", "has format 3"},
      {"\"plan\"", "\"profile\"", "not one that --save-plan wrote"},
      {"\"node_count\": 7", "\"node_count\": 9", "for a model of 9 nodes"},
      {"fc1", "fc9", "no such node"},
      {"fc0", "fc1", "must start at the model's first node"},
      {"\"micro_batches\": 2", "\"micro_batches\": -2", "whole number"},
      {"\"micro_batches\": 2", "\"micro_batches\": 3", "do not train 3 micro-batches"},
      {"\"device\": 1", "\"device\": 0", "must be on device 1"},
      {"1F0,1I0", "1I0,1F0", "1I0"},
      {"1048576", "1000", "the saved plan does not fit"},
      {"\"stages\"", "\"stage\"", "stages"},
      {"capacity_bytes", "capacity", R"(the key "capacity" is not one of)"},
      {"\"schedule\"", "\"shedule\"", R"(the key "shedule" is not one of)"},
      {R"("schedule": "auto",)", "", R"(no "schedule")"},
      {"\"cpu\"", "\"cpu,cpu\"", "more than one device"},
      {"]\n}", "]", "unexpected end"}};
  for (const auto& [good, bad, message] : faults) {
    folder_.write("plan.json", replaced(sample_, good, bad));
    EXPECT_THAT(troupe(train_ + " --plan plan.json", 2), HasSubstr(message));
  }
  folder_.write("plan.json", sample_);
  for (const std::string flag : {"--micro-batches 5", "--cut fc2", "--schedule gpipe", "--recompute none"})
    EXPECT_THAT(troupe(train_ + " --plan plan.json " + flag, 2),
                HasSubstr("leave out " + flag.substr(0, flag.find(' '))));
  EXPECT_THAT(troupe(train_ + " --plan plan.json --devices cpu", 2), HasSubstr("for 2 devices, not 1"));
  EXPECT_THAT(troupe("plan mlp.onnx --input data.npz --plan plan.json", 2), HasSubstr("is for training"));
}

TEST_F(Planning, AnnotationsAreWrittenAndHonoured) {
  const std::string plan = " --shape x=6x8 --devices cpu,cpu,cpu";
  const Json fixed = reported("plan mlp.onnx --cut tanh0 --cut fc1 --annotate staged.onnx" + plan);
  EXPECT_NE(reported("plan mlp.onnx" + plan)["stages"], fixed["stages"]);
  EXPECT_EQ(reported("plan staged.onnx" + plan)["stages"], fixed["stages"]);
  // Field 10 of a node, with the configuration's name in field 1 and the stage in field 3.
  EXPECT_THAT(contents_of("staged.onnx"), HasSubstr("\x52\x0a\x0a\x06troupe\x18\x02"));

  const Json moved = reported("plan staged.onnx --cut fc2 --cut fc3 --annotate moved.onnx" + plan);
  EXPECT_EQ(reported("plan moved.onnx" + plan)["stages"], moved["stages"]);
  EXPECT_EQ(contents_of("moved.onnx").size(), contents_of("staged.onnx").size());
  EXPECT_THAT(troupe("plan staged.onnx --shape x=6x8 --devices cpu,cpu"),
              HasSubstr("annotated with 3 stages"));
}

TEST_F(Planning, KeysAreThoseOfOnnxRuntime) {
  test::OnnxFile file;
  file.input("X", ElementType::float32, {2, 2});
  file.initializer("W", test::random_floats({2, 2}, 1));
  file.nodes = {{"MatMul", {"X", "W"}, {"a"}, {}, "mm1"},
                {"Relu", {"a"}, {"b"}},
                {"Relu", {"b"}, {"d"}, {}, "again"},
                {"Dropout", {"d"}, {"e", ""}, {}, "drop"},
                {"MatMul", {"e", "W"}, {"Y"}, {}, "a,b"}};
  file.outputs = {"Y"};
  const std::vector<std::string> keys =
      graph::node_statistics_keys(*graph::load_onnx(file.save("keys.onnx")));
  EXPECT_THAT(keys, testing::IsSupersetOf({"mm1_13071826813214161985", "Relu_6434911266453471064",
                                           "drop_5399197222542054141", "a,b_7880072732739568562"}));
  for (const char* text :
       {"#name\n\na,b_7880072732739568562,1,2,3,4\ngone_1,0,0,0,0\n",
        "\xef\xbb\xbf#name\r\n,,,,\r\n\"a,b_7880072732739568562\", 1,2 ,3,4\r\ngone_1,0,0,0,0"}) {
    const NodeStatistics read = read_node_statistics(folder_.write("stats.csv", text), keys);
    EXPECT_EQ(read.row_count, 2);
    EXPECT_EQ(read.matched,
              (std::map<graph::Origin, NodeSizes>{{4, {Bytes{1}, Bytes{2}, Bytes{3}, Bytes{4}}}}));
  }
}

TEST_F(Planning, NodeStatisticsGoOutAndIn) {
  troupe("profile mlp.onnx --input data.npz --devices cpu --node-stats stats.csv");
  const std::vector<std::string> keys = graph::node_statistics_keys(*graph::load_onnx("mlp.onnx"));
  const NodeStatistics read = read_node_statistics("stats.csv", keys);
  ASSERT_EQ(read.matched.size(), 7);
  EXPECT_EQ(read.matched.at(0).inputs, Bytes{10 * 8 * sizeof(float)});
  EXPECT_EQ(read.matched.at(0).initializers, Bytes{(8 + 1) * 16 * sizeof(float)});
  EXPECT_EQ(read.matched.at(0).outputs, Bytes{10 * 16 * sizeof(float)});

  const std::string plan = "plan mlp.onnx --input data.npz --micro-batches 1 --devices cpu@1MiB";
  EXPECT_EQ(reported(plan + " --node-stats stats.csv")["devices"], reported(plan)["devices"]);
  folder_.write("large.csv", keys[2] + ",0,0,600000,0\nfused_1,0,0,0,0\n");
  EXPECT_THAT(troupe(plan + " --node-stats large.csv"), HasSubstr("1 of 2 rows"));
  EXPECT_GE(reported(plan + " --node-stats large.csv")["devices"][0]["planned_bytes"], 600000);
  folder_.write("large.csv", keys[2] + ",0,0,600000,600000\n");
  EXPECT_THAT(troupe(plan + " --node-stats large.csv", 2), HasSubstr("with --micro-batches"));
  folder_.write("bad.csv", "#name\n" + keys[2] + ",0,0,-1,0\n");
  EXPECT_THAT(troupe(plan + " --node-stats bad.csv", 2), HasSubstr("line 2"));
}

TEST_F(Planning, NodeStatisticsAreReadAsSpreadsheetsSaveThem) {
  const std::vector<std::string> keys{"a,\"b\";c_1"};
  const std::map<graph::Origin, NodeSizes> expected{{0, {Bytes{1}, Bytes{2}, Bytes{3}, Bytes{4}}}};
  for (const char* text :
       {"a,\"b\";c_1,1,2,3,4", "\xef\xbb\xbf#name,,\r\n a,\"b\";c_1 , 1 , 2 , 3 , 4 ,,\r\n,,,\r\n",
        "a,\"b\";c_1,1E+00,0.2E+01,3e0,4", R"("a,""b"";c_1","1","2"," 3 ","4","")",
        R"("a,""b"";c_1";1;2;3;4;)", "\"#name\"\tsizes\n\"a,\"\"b\"\";c_1\"\t1\t2\t3\t4\t\n\"\",\"\"\n"})
    EXPECT_EQ(read_node_statistics(folder_.write("saved.csv", text), keys).matched, expected) << text;
  // Digit groups must not be taken for columns.
  for (const char* text : {R"(a_1,"1,024","2,048","3,072","4,096")", "a_1;1.024;2.048;3.072;4.000"})
    EXPECT_THROW(read_node_statistics(folder_.write("saved.csv", text), keys), Refusal) << text;
}

TEST_F(Planning, AModelThatFitsNoDeviceIsProfiled) {
  test::tiny_mlp({8, 128, 128, 128, 128, 128, 128, 128, 4}).save("deep.onnx");
  const std::string job = " deep.onnx --train --data data.npz --devices cpu@384KiB,cpu@384KiB --threads 1";
  troupe("plan" + job, 2);
  troupe("profile" + job + " --save-profile profile.json");
  Json profile = json_in("profile.json");
  EXPECT_GT(profile["link"]["bytes_per_second"], 0);
  EXPECT_EQ(profile["samples"].back()["rows"], 10);
  for (Json& sample : profile["samples"]) {
    Json& second_layer = sample["nodes"][2];
    for (const char* phase : {"forward", "input_gradient", "weight_gradient", "update"})
      EXPECT_GT(second_layer[phase]["seconds"], 0);
    second_layer["forward"]["seconds"] = 100;
  }
  folder_.write("profile.json", profile.dump());
  const Json planned = reported(
      "plan deep.onnx --train --data data.npz --devices cpu --threads 1 --micro-batches 5 --profile "
      "profile.json");
  EXPECT_NEAR(planned["predicted_step_seconds"].get<double>(), 500, 5);
  EXPECT_THAT(troupe("plan mlp.onnx --input data.npz --profile profile.json", 2), HasSubstr("another model"));
  EXPECT_THAT(troupe("profile deep.onnx --input data.npz --devices cpu@32KiB", 2),
              HasSubstr("(Gemm) alone needs"));
}

TEST_F(Planning, TheMemoryProfileHasTrueSizesAndNoOverlaps) {
  for (const std::string& command :
       {train_ + " --schedule zb-h1", std::string{"run mlp.onnx --input data.npz --output y.npy"}}) {
    const Json report =
        reported(command + " --devices cpu,cpu --cut fc2 --micro-batches 2 --memory-profile memory.json");
    std::map<int, int> device_of_process;
    std::map<std::pair<int, int>, std::multimap<std::int64_t, std::int64_t>> live;
    std::map<std::pair<int, int>, Json> summaries;
    std::map<std::string, std::set<std::int64_t>> sizes;
    for (const Json& event : json_in("memory.json")) {
      const Json& about = event["args"];
      if (event["ph"] == "M") {
        device_of_process[event["pid"]] = about["device"];
      } else if (event["name"] == "Summary") {
        summaries[{event["pid"], event["tid"]}] = about;
      } else {
        EXPECT_TRUE(event["ts"] == about["offset"] && event["dur"] == about["size"]);
        live[{event["pid"], event["tid"]}].emplace(about["offset"], about["size"]);
        sizes[about["name"]].insert(about["size"].get<std::int64_t>());
      }
    }
    std::array<std::int64_t, 2> allocated{};
    for (const auto& [place, summary] : summaries) {
      std::int64_t end = 0;
      std::int64_t used = 0;
      for (const auto& [offset, size] : live[place]) {
        EXPECT_GE(offset, std::exchange(end, offset + size));
        used += size;
      }
      EXPECT_LE(end, summary["total_bytes"]);
      EXPECT_EQ(used, summary["used_bytes"]);
      if (place.second == 0)
        allocated.at(device_of_process[place.first]) += summary["total_bytes"].get<std::int64_t>();
    }
    for (const int rank : {0, 1}) EXPECT_EQ(allocated.at(rank), report["devices"][rank]["peak_bytes"]);
    EXPECT_THAT(sizes["x"], testing::ElementsAre(5 * 8 * 4));
    EXPECT_THAT(sizes["tanh1"], testing::ElementsAre(5 * 16 * 4));
    EXPECT_THAT(sizes["fc0.weight"], testing::ElementsAre(8 * 16 * 4));
  }
}

}  // namespace
}  // namespace troupe::pipeline
