#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <limits>

#include "base/text.h"
#include "cli/command_line.h"
#include "io/file.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/schedule/generators.h"
#include "pipeline/schedule/search.h"
#include "pipeline/schedule/simulator.h"
#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

/// These files were written by torch.distributed.pipelining.
std::string pytorch_file(const std::string& name) { return PYTORCH_SCHEDULES "/" + name + ".csv"; }

std::string scratch_csv() {
  return testing::TempDir() + "troupe-schedule-" + std::to_string(getpid()) + ".csv";
}

std::string refusal_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
  return "accepted";
}

std::string csv_refusal(std::string_view text) {
  return refusal_of([&] { parse_schedule_csv(text, "s.csv"); });
}

/// What `troupe schedule` prints, and then any refusal.
std::string output_of(const std::string& line) {
  std::vector<std::string> words{"schedule"};
  for (const std::string_view word : split(line, ' ')) words.emplace_back(word);
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const int status = cli::run_command_line(words);
  const std::string errors = testing::internal::GetCapturedStderr();
  EXPECT_EQ(status, errors.empty() ? 0 : 2);
  return testing::internal::GetCapturedStdout() + std::string{trim(errors.substr(errors.find(' ') + 1))};
}

void expect_same(Schedule read, const Schedule& expected) {
  EXPECT_EQ(to_csv(read), to_csv(expected));
  read.name = expected.name;
  EXPECT_TRUE(read == expected);
}

TEST(Csv, PyTorchWritesWhatTheGeneratorsDo) {
  const auto expect = [](const std::string& file, std::string_view kind, const ScheduleSize& size) {
    expect_same(read_schedule_csv(pytorch_file(file)), generate_schedule(kind, size));
  };
  expect("interleaved-4x8", "interleaved", {4, 8});
  expect("interleaved-2x3", "interleaved", {2, 3, 3});
  expect("zb-v-4x8", "zb-v", {4, 8});
  expect("zb-v-4x8-lowered", "zb-v", {4, 8});
  expect("zb-v-3x2", "zb-v", {3, 2});
  expect("dualpipe-v-4x8", "dualpipe-v", {4, 8});
  expect("dualpipe-v-3x7", "dualpipe-v", {3, 7});
}

TEST(Csv, PyTorchsLoopedBfsDiffersOnlyInItsDescendingBackwards) {
  Schedule theirs = read_schedule_csv(pytorch_file("looped-bfs-3x4"));
  for (auto& row : theirs.actions) {
    for (Action& action : row) {
      if (action.pass == Pass::backward) action.micro_batch = 3 - action.micro_batch;
    }
  }
  expect_same(theirs, generate_schedule("looped-bfs", {3, 4}));
}

TEST(Csv, ReadsWhatItWrites) {
  for (const std::string_view kind : schedule_kinds()) {
    const Schedule schedule = generate_schedule(kind, {6, 11});
    expect_same(parse_schedule_csv(to_csv(schedule), "s.csv"), schedule);
  }
  const Schedule inference = inference_schedule({1, 0, 1}, 2);
  expect_same(parse_schedule_csv(to_csv(inference), "s.csv"), inference);
}

TEST(Csv, ReadsFilesAsSpreadsheetsAndEditorsSaveThem) {
  const std::filesystem::path path = scratch_csv();
  for (const std::string_view saved : {
           "\uFEFF0F0,0F1,0B0,0I1,0W1\r\n,1F0,(1F1;1B0)OVERLAP_F_B,1B1,\r\n,,,,\r\n",
           "\n 0F0 , 0F1,0B0 ,\t0I1,0W1\n\n1F0, (1F1; 1B0)OVERLAP_F_B ,1B1",
           "\"0F0\",\"0F1\",\"0B0\",\"0I1\",\"0W1\"\n\"\",\" 1F0 \",\"(1F1;1B0)OVERLAP_F_B\",\"1B1\"\n",
           "0F0;0F1;0B0;0I1;0W1\n;1F0;\"(1F1;1B0)OVERLAP_F_B\";1B1;\n",
           "0f0\t0f1\t0b0\t0i1\t0w1\r1f0\t1f1\t1b0\t1b1\r",
       }) {
    io::write_file(path, saved);
    EXPECT_EQ(to_csv(read_schedule_csv(path)), "0F0,0F1,0B0,0I1,0W1\n1F0,1F1,1B0,1B1\n") << saved;
  }
  std::filesystem::remove(path);
}

TEST(Csv, NamesACellThatIsNoAction) {
  for (const std::string cell : {"0F1junk", "F1", "0F", "0X1", "0F-1", "-0F1", "0F99999999999", "0F1 0F2",
                                 "SEND_F1", "(0F1)OVERLAP_F_B", "(0F1;0B0", "0SEND_F1x"}) {
    EXPECT_EQ(csv_refusal("\n0F0,," + cell + ",0B0"),
              "s.csv: row 2, column 3: \"" + cell +
                  "\" is not an action; write stage, F, I, W or B, and micro-batch, as in 2F0");
  }
}

TEST(Csv, NamesTheFaultOfAnInvalidSchedule) {
  const std::pair<std::string_view, std::string> cases[] = {
      {"", "0F0 is missing; each row lists one rank's actions"},
      {"0F0,0F1,0B0,0B0,0B1", "row 1, column 4: 0B0 repeats the work of 0B0"},
      {"0F0,0I0,0B0", "row 1, column 3: 0B0 repeats the work of 0I0"},
      {"0F0,0B0,0W0", "row 1, column 3: 0W0 repeats the work of 0B0"},
      {"0F0,0W0,0I0", "row 1, column 2: 0W0 needs 0I0 before it"},
      {"0F0,0F7,0B0,0B1", "row 1, column 2: 0F7 is out of range: the micro-batches are 0 to 1"},
      {"0F0,9F0,0B0", "row 1, column 2: 9F0 is out of range: the stages are 0 to 0"},
      {"0F0,1F0,0F1\n1F0,1F1", "row 1, column 2: 1F0 is on rank 0, but stage 1 is on rank 1"},
      {"0F0,0F1\n2F0,2F1", "stage 1 is missing: no row has its forwards"},
      {"0F0,0F1\n1F0", "1F1 is missing"},
      {"0F0,0B0\n1F0", "1B0 is missing"},
      {"0F0,0I0", "0W0 is missing"},
      {"1F0,0F0", "deadlock: 1F0 waits for 0F0, which rank 0 runs after 1F0"},
      {"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1",
       "deadlock: 0B0 waits for 1B0, which rank 1 runs after 1F1, which waits for 0F1, which rank 0 runs "
       "after 0B0"},
      // Rank 0 is stuck too, but is no part of the cycle.
      {"0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2I0,2W0,2B1",
       "deadlock: 1B0 waits for 2I0, which rank 2 runs after 2F1, which waits for 1F1, which rank 1 runs "
       "after 1B0"},
  };
  for (const auto& [text, fault] : cases) EXPECT_EQ(csv_refusal(text), "s.csv: " + fault);

  const std::string invalid = pytorch_file("invalid-1f1b-last-rank");
  EXPECT_EQ(refusal_of([&] { read_schedule_csv(invalid); }),
            invalid + ": row 4, column 2: 3B0 needs 3F0 before it");
}

TEST(Arguments, ThatDoNotMatchTheScheduleAreRefused) {
  EXPECT_EQ(refusal_of([] { simulate(generate_schedule("zb-v", {2, 2}), even_costs({0, 1})); }),
            "the schedule has 4 stages, but there are costs for 2");
  EXPECT_EQ(refusal_of([] { simulate(inference_schedule({0}, 1), even_costs({0}, {.forward = -1})); }),
            "a forward time must be from 0 to 1e+30, not -1");
  EXPECT_EQ(refusal_of([] { search_schedule({0, 1}, 2, even_costs({0, 1}), {1}); }),
            "there are 2 ranks, but 1 activation limits");
}

TEST(Command, DrawsEachActionOfAShortSchedule) {
  EXPECT_EQ(output_of("1F1B --ranks 2 --micro-batches 3"),
            R"(1f1b: 2 ranks, 2 stages, 3 micro-batches

time 0 to 12
rank 0 |0F0 0F1 ........0B0     0F2 0B1     ....0B2
rank 1 |....1F0 1B0     1F1 1B1     1F2 1B2     ........

2F0 is stage 2, pass F, micro-batch 0. F forward, I input gradient, W weight gradient, B both, . idle

makespan          12
span              12
bubble rate       0.2500
peak activations  2, 1
)");
}

TEST(Command, DrawsALongScheduleAsBusyShares) {
  // Rank 1 works from 1000 to 2000 of 3000.
  const std::string output = output_of("gpipe --ranks 2 --micro-batches 500 --costs 1,1,0,999");
  const std::string idle(32, '.');
  EXPECT_NE(output.find("rank 1 |" + idle + std::string(32, '#') + idle + "\n"), std::string::npos) << output;
}

TEST(Command, ExportsAFileThatSimulatesAlike) {
  const std::string path = scratch_csv();
  const std::string flags = " --micro-batches 9 --kept-for-w 0.25 --json";
  const std::string expected =
      R"({"makespan": 30, "span": 30, "bubble_rate": 0.100000000000, "peak_activations": [4, 3.25, 2.5, 1.75]})"
      "\n";
  EXPECT_EQ(output_of("zb-h1 --export " + path + flags), expected);
  EXPECT_EQ(output_of(path + flags), expected);
  EXPECT_EQ(output_of(path + flags + " --ranks 3"),
            "--ranks is 3, but " + path + " has 4; leave the flag out");
  std::filesystem::remove(path);
}

TEST(Command, SearchesWithinTheLimit) {
  // Holding one micro-batch, the first rank runs them one after another, at F + F + I + I + W each.
  EXPECT_EQ(output_of("auto --ranks 2 --activation-limit 1,1 --json"),
            R"({"makespan": 20, "span": 20, "bubble_rate": 0.400000000000, "peak_activations": [1, 1]})"
            "\n");
}

TEST(Command, RefusesBadFlagsAndPrintsNothing) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"zb",
       "unknown schedule \"zb\"; use gpipe, 1f1b, interleaved, looped-bfs, looped-half, zb-h1, zb-h2, zb-v, "
       "v-half, "
       "v-min, "
       "dualpipe-v, auto or a .csv file"},
      {"1f1b --ranks 0", "a schedule takes 1 to 1024 ranks, not 0"},
      {"1f1b --ranks 2147483647", "a schedule takes 1 to 1024 ranks, not 2147483647"},
      {"auto --micro-batches -1", "a schedule takes 1 to 65536 micro-batches, not -1"},
      {"zb-v --ranks 1024", "a schedule of 2048 stages takes at most 512 micro-batches, not 2048"},
      {"interleaved --chunks 1073741824", "a schedule takes 1 to 4096 stages, not 4294967296"},
      {"interleaved --chunks 0", "--chunks is at least 1, not 0"},
      {"zb-v --chunks 3",
       "zb-v has 2 chunks on each rank, not 3; interleaved and the looped kinds take any number"},
      {"1f1b --costs 1,1", "--costs takes F,I,W,HOP, as in 1,1,1,0, not \"1,1\""},
      {"1f1b --costs 1,1ms,1,0", "--costs: \"1ms\" is not a number of 0 or more"},
      {"1f1b --costs 1,nan,1,0", "--costs: \"nan\" is not a number of 0 or more"},
      {"1f1b --costs 1e308,1,1,0", "a forward time must be from 0 to 1e+30, not 1e+308"},
      {"auto --costs 1e308,1,1,0", "a forward time must be from 0 to 1e+30, not 1e+308"},
      {"1f1b --kept-for-w 2", "--kept-for-w is a share from 0 to 1, not 2"},
      {"auto --activation-limit 0.5",
       "rank 0 needs 1 of activations for one micro-batch, but its limit is 0.5"},
      {"auto --activation-limit 4,4",
       "--activation-limit takes one number, or one for each of the 4 ranks, not 2"},
      {"gpipe --activation-limit 4",
       "gpipe holds 8 activations on rank 0, over the limit of 4; auto searches within a limit"},
  };
  for (const auto& [flags, refusal] : cases) EXPECT_EQ(output_of(flags), refusal);
}

}  // namespace
}  // namespace troupe::pipeline
