#pragma once

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "cli/command_line.h"
#include "io/catalog.h"
#include "io/tensor_writer.h"
#include "support/files.h"

namespace troupe::cli {

struct Outcome {
  int status = 0;
  std::string out;
  std::string errors;
};

/// Runs the program in a fresh folder that holds the fixtures.
class Command : public testing::Test {
 protected:
  Command() {
    std::filesystem::copy(CLI_FIXTURES, folder_.path());
    std::filesystem::current_path(folder_.path());
  }
  ~Command() override { std::filesystem::current_path(before_); }

  /// Arguments are separated by spaces.
  static Outcome troupe(const std::string& line) {
    std::vector<std::string> arguments;
    for (const std::string_view word : split(line, ' ')) {
      if (!word.empty()) arguments.emplace_back(word);
    }
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    const int status = run_command_line(std::move(arguments));
    return {status, testing::internal::GetCapturedStdout(), testing::internal::GetCapturedStderr()};
  }

  /// Expects success, and gives the report.
  static nlohmann::json reported(const std::string& line) {
    const Outcome outcome = troupe(line + " --report report.json");
    EXPECT_EQ(outcome.status, 0) << line << "\n" << outcome.errors;
    return nlohmann::json::parse(contents_of("report.json"));
  }

  /// Expects that status and message, and no new file.
  static void expect_exit(int status, const std::string& line, const std::string& message) {
    const std::set<std::string> before = entries_of(".");
    const Outcome outcome = troupe(line);
    EXPECT_EQ(outcome.status, status) << line;
    EXPECT_THAT(outcome.errors, testing::HasSubstr(message)) << line;
    EXPECT_EQ(entries_of("."), before) << line;
  }

  static Tensor tensor_in(const std::string& file, const std::string& name) {
    return io::load(io::open_tensors(file).at(name));
  }

  static std::vector<float> floats_in(const std::string& file, const std::string& name) {
    const Tensor tensor = tensor_in(file, name);
    return {tensor.values<float>().begin(), tensor.values<float>().end()};
  }

  template <class Numbers>
  static auto near(const Numbers& expected) {
    return testing::Pointwise(testing::DoubleNear(2e-5),
                              std::vector<double>(expected.begin(), expected.end()));
  }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
  TemporaryFolder folder_;
};

}  // namespace troupe::cli
