// Every flag that the help lists is given bad values, so a new flag cannot be forgotten.

#include <regex>

#include "cli/command.h"
#include "models/tiny_models.h"

namespace troupe::cli {
namespace {

/// It is no number, name or pattern, and as a path it can be neither read nor made.
constexpr const char* nonsense = "mlp.onnx/nonsense";

struct ListedFlag {
  std::string name;
  std::string type;  ///< Empty for a switch.
  bool needs_checkpoint = false;
};

class Flags : public Command {
 protected:
  using Line = std::map<std::string, std::string>;

  Flags() {
    test::tiny_mlp().save("mlp.onnx");
    save_tensors("mlp.npz",
                 {{"x", test::random_floats({4, 8}, 1)}, {"labels", test::random_integers({4}, 2, 4)}});
  }

  static std::vector<ListedFlag> flags_of(const std::string& command) {
    const std::string help = troupe(command + " --help").out;
    const std::regex entry{R"(\n  (--[a-z-]+)[^ \n]*(?: ([A-Z]+)(?![a-z]))?([^\n]*))"};
    std::vector<ListedFlag> flags;
    for (std::sregex_iterator match{help.begin(), help.end(), entry}; match != std::sregex_iterator{};
         ++match)
      flags.push_back(
          {match->str(1), match->str(2), match->str(3).find("Needs: --checkpoint") != std::string::npos});
    return flags;
  }

  static std::vector<std::string> bad_values(const ListedFlag& flag) {
    if (flag.name == "--class-axis") return {nonsense, "-3", "2"};
    if (flag.type == "INT" || flag.type == "UINT") return {nonsense, "-1", "0.5", "99999999999999999999"};
    if (flag.type == "FLOAT") return {nonsense, "-1", "nan", "inf"};
    return {nonsense};
  }

  /// `good` is a line that works, and `unused` are the flags that the command takes and has no use for.
  static void expect_all_refused(const std::string& command, const Line& good,
                                 const std::set<std::string>& unused = {}) {
    const auto run = [&](const Line& line) {
      std::string text = command;
      for (const auto& [name, value] : line) text += fmt::format(" {}={}", name, value);
      return troupe(text);
    };
    ASSERT_EQ(run(good).status, 0) << command;
    const std::vector<ListedFlag> flags = flags_of(command);
    ASSERT_GE(flags.size(), good.size());
    for (const ListedFlag& flag : flags) {
      if (flag.type.empty() || unused.contains(flag.name)) continue;
      for (const std::string& value : bad_values(flag)) {
        Line line = good;
        if (flag.name == "--devices-file") line.erase("--devices");
        if (flag.name == "--dump-dir") line["--dump"] = "fc0";
        if (flag.needs_checkpoint) line["--checkpoint"] = "kept";
        line[flag.name] = value;
        const Outcome outcome = run(line);
        EXPECT_EQ(outcome.status, 2) << command << " " << flag.name << " " << value << "\n" << outcome.errors;
        EXPECT_NE(outcome.errors, "") << command << " " << flag.name << " " << value;
      }
    }
  }

  const std::set<std::string> only_for_running_{"--save", "--save-adapter", "--checkpoint", "--eval-data",
                                                "--labels"};
};

TEST_F(Flags, OfRun) {
  expect_all_refused("run mlp.onnx",
                     {{"--input", "mlp.npz"}, {"--output", "out.npz"}, {"--devices", "cpu,cpu"}});
}

TEST_F(Flags, OfTrain) {
  expect_all_refused("train mlp.onnx",
                     {{"--data", "mlp.npz"}, {"--devices", "cpu,cpu"}, {"--optimizer", "sgd"}});
}

TEST_F(Flags, OfPlan) {
  const Line good{{"--input", "mlp.npz"}, {"--devices", "cpu,cpu"}, {"--optimizer", "sgd"}};
  expect_all_refused("plan mlp.onnx --train", good, only_for_running_);
}

TEST_F(Flags, OfProfile) {
  const Line good{{"--input", "mlp.npz"}, {"--devices", "cpu"}, {"--optimizer", "sgd"}};
  std::set<std::string> unused = only_for_running_;
  unused.insert("--schedule");
  expect_all_refused("profile mlp.onnx --train", good, unused);
}

TEST_F(Flags, OfTheOtherCommands) {
  expect_all_refused("demo", {{"--devices", "cpu"}, {"--steps", "1"}});
  expect_all_refused("devices", {{"--devices", "cpu"}});
  expect_all_refused("schedule 1f1b", {{"--ranks", "2"}});
  EXPECT_TRUE(flags_of("inspect").empty());
}

}  // namespace
}  // namespace troupe::cli
