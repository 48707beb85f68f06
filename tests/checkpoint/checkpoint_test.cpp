#include "pipeline/train/checkpoint.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "pipeline/train/batches.h"
#include "support/files.h"
#include "support/throws.h"

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;
using Entries = std::set<std::string>;
using Numbers = std::vector<std::int64_t>;

Numbers numbers_of(const Tensor& tensor) {
  return {tensor.values<std::int64_t>().begin(), tensor.values<std::int64_t>().end()};
}

/// Row r has the label r and the input [r, -r].
io::StoredTensors numbered_rows(std::int64_t rows) {
  Numbers labels;
  Numbers inputs;
  for (std::int64_t row = 0; row < rows; ++row) {
    labels.push_back(row);
    inputs.insert(inputs.end(), {row, -row});
  }
  return {{"labels", io::stored(Tensor::of({rows}, labels))},
          {"x", io::stored(Tensor::of({rows, 2}, inputs))}};
}

Numbers epoch_order(std::int64_t rows, std::uint64_t seed, std::int64_t epoch) {
  Numbers order(rows);
  for (std::int64_t index = 0; index < rows; ++index) order[index] = shuffled_row(index, rows, seed, epoch);
  return order;
}

TEST(Batches, WrapAroundTheData) {
  const Batches batches{numbered_rows(5), {.batch_size = 3, .shuffle = false}};
  EXPECT_EQ(to_string(batches.types().at("x")), "int64[3, 2]");
  EXPECT_EQ(numbers_of(batches.read(0).at("labels")), (Numbers{0, 1, 2}));
  EXPECT_EQ(numbers_of(batches.read(3).at("x")), (Numbers{3, -3, 4, -4, 0, 0}));
  EXPECT_EQ(numbers_of(Batches(numbered_rows(1), {.batch_size = 3}).read(0).at("labels")),
            (Numbers{0, 0, 0}));
}

TEST(Batches, GiveEachRowOnceAnEpochFromAnyPosition) {
  const Batches unbroken{numbered_rows(10), {.batch_size = 4, .seed = 3}};
  Numbers seen;
  for (std::int64_t position = 0; position < 20; position += 4) {
    const Batches resumed{numbered_rows(10), {.batch_size = 4, .seed = 3}};
    const Numbers labels = numbers_of(unbroken.read(position).at("labels"));
    const Numbers inputs = numbers_of(resumed.read(position).at("x"));
    for (int row = 0; row < 4; ++row) EXPECT_EQ(inputs[2 * row + 1], -labels[row]);
    seen.insert(seen.end(), labels.begin(), labels.end());
  }
  EXPECT_EQ(Numbers(seen.begin(), seen.begin() + 10), epoch_order(10, 3, 0));
  EXPECT_EQ(Numbers(seen.begin() + 10, seen.end()), epoch_order(10, 3, 1));
}

TEST(Batches, ThatAreLargeComeInOrderAndAreInspectedOnce) {
  constexpr std::int64_t rows = 1001;
  constexpr std::int64_t width = 1024;
  Numbers elements(rows * width);
  std::iota(elements.begin(), elements.end(), 0);
  io::StoredTensor stored = io::stored(Tensor::of({rows, width}, elements));
  const Batches batches{{{"x", stored}}, {.batch_size = rows, .seed = 3}};
  std::atomic<std::int64_t> inspected = 0;
  const Tensor batch = batches.read(0, 3, [&](const Tensor& part) { inspected += part.shape()[0]; }).at("x");
  EXPECT_EQ(inspected, rows);
  for (auto row = batch.values<std::int64_t>(); const std::int64_t number : epoch_order(rows, 3, 0)) {
    ASSERT_TRUE(std::ranges::equal(row.first(width), std::span{elements}.subspan(number * width, width)));
    row = row.subspan(width);
  }

  stored.read = [](std::size_t offset, std::span<std::byte> /*part*/) {
    if (offset == 500 * width * sizeof(std::int64_t)) refuse("row 500 is damaged");
  };
  EXPECT_REFUSAL("row 500", Batches({{"x", stored}}, {.batch_size = rows}).read(0, 3));
}

TEST(Batches, RefuseDataWithoutCommonRows) {
  io::StoredTensors data = numbered_rows(5);
  data["x"] = numbered_rows(4).at("x");
  EXPECT_REFUSAL("has 5 rows, but a tensor has 4", Batches(data, {}).rows());
  data["x"] = io::stored(Tensor::of<float>({}, {1}));
  EXPECT_REFUSAL("is a scalar", Batches(data, {}).rows());
  EXPECT_REFUSAL("has no rows", Batches(numbered_rows(0), {}).rows());
  EXPECT_REFUSAL("no data", Batches({}, {}).rows());
  EXPECT_REFUSAL("at least 1, not 0", Batches(numbered_rows(5), {.batch_size = 0}).rows());
}

TEST(Shuffle, IsAPermutationOfAnyCount) {
  for (const std::int64_t rows : {1, 2, 3, 16, 17, 1000}) {
    Numbers order = epoch_order(rows, rows, 5);
    std::ranges::sort(order);
    for (std::int64_t row = 0; row < rows; ++row) ASSERT_EQ(order[row], row);
  }
  EXPECT_NE(epoch_order(100, 0, 1), epoch_order(100, 1, 0));
}

TEST(Shuffle, DrawsEveryOrderEquallyOften) {
  std::map<Numbers, int> counts;
  for (int epoch = 0; epoch < 24 * 200; ++epoch) ++counts[epoch_order(4, 0, epoch)];
  ASSERT_EQ(counts.size(), 24U);
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 200.) * (count - 200.) / 200;
  EXPECT_LT(chi_squared, 49.7);  // The 99.9th percentile for 23 degrees of freedom.
}

// A saved position means the same rows only as long as this holds.
TEST(Shuffle, NeverChanges) { EXPECT_EQ(epoch_order(10, 42, 1), (Numbers{0, 3, 6, 1, 4, 9, 8, 2, 5, 7})); }

JobState state_at(std::int64_t step) {
  return {.step = step,
          .data_position = 8 * step,
          .data_rows = 100,
          .order = {.batch_size = 8, .shuffle = true, .seed = UINT64_MAX},
          .micro_batches = 4,
          .threads = 2,
          .optimizer = "adamw"};
}

/// Writes two tensors that are full of `step`, each from a thread of its own.
fs::path write_step(CheckpointFolder& folder, std::int64_t step, std::int64_t size = 2) {
  const Tensor tensor = Tensor::of({size}, Numbers(size, step));
  const auto draft = folder.begin(state_at(step), {{"w", tensor.type()}, {"w.moment", tensor.type()}});
  auto other = std::async(std::launch::async, draft->sink("w.moment"), 0, tensor.bytes());
  draft->sink("w")(8, tensor.bytes().subspan(8));
  draft->sink("w")(0, tensor.bytes().first(8));
  other.get();
  return draft->commit();
}

/// The step of the latest checkpoint, whose contents must be those that `write_step` gave it.
std::int64_t latest_step(CheckpointFolder& folder) {
  const Checkpoint checkpoint = folder.latest().value();
  EXPECT_TRUE(checkpoint.state == state_at(checkpoint.state.step));
  EXPECT_EQ(checkpoint.tensors.size(), 2U);
  for (const auto& [name, tensor] : checkpoint.tensors) {
    EXPECT_EQ(numbers_of(io::load(tensor)), Numbers(tensor.type.shape[0], checkpoint.state.step));
  }
  return checkpoint.state.step;
}

void replace_in(const fs::path& path, const std::string& old, const std::string& replacement) {
  std::string contents = contents_of(path);
  std::ofstream{path, std::ios::binary} << contents.replace(contents.rfind(old), old.size(), replacement);
}

TEST(Checkpoints, KeepTheLatestAndTouchNothingElse) {
  const TemporaryFolder root;
  CheckpointFolder folder{root / "new/job", 2};
  fs::create_directory(root / "new/job/000001-step-10-best");
  EXPECT_TRUE(folder.empty());
  EXPECT_FALSE(folder.latest());
  for (const std::int64_t step : {10, 20, 30, 30}) {
    write_step(folder, step);
    EXPECT_EQ(latest_step(folder), step);
  }
  EXPECT_FALSE(folder.empty());
  EXPECT_EQ(entries_of(root / "new/job"),
            (Entries{".lock", "000001-step-10-best", "000003-step-30", "000004-step-30"}));
}

TEST(Checkpoints, BelongToOneJobAtATime) {
  const TemporaryFolder root;
  {
    const CheckpointFolder first{root.path(), 1};
    EXPECT_REFUSAL("another job", CheckpointFolder(root.path(), 1).empty());
  }
  EXPECT_TRUE(CheckpointFolder(root.path(), 1).empty());
  EXPECT_REFUSAL("at least 1", CheckpointFolder(root.path(), 0).empty());
  EXPECT_REFUSAL("cannot keep checkpoints in", CheckpointFolder(root.write("file", ""), 1).empty());
}

TEST(Checkpoints, FallBackPastAnyDamage) {
  const std::vector<std::function<void(const fs::path&)>> damages{
      [](const fs::path& path) { replace_in(path / "tensors.safetensors", "\2", "\3"); },
      [](const fs::path& path) { replace_in(path / "tensors.safetensors", "I64", "F64"); },
      [](const fs::path& path) { replace_in(path / "tensors.safetensors", "moment", "mement"); },
      [](const fs::path& path) { fs::resize_file(path / "tensors.safetensors", 150); },
      [](const fs::path& path) { replace_in(path / "manifest.json", "\"step\": 2", "\"step\": 3"); },
      [](const fs::path& path) { replace_in(path / "manifest.json", "\"step\": 2", "\"step\": []"); },
      [](const fs::path& path) { fs::resize_file(path / "manifest.json", 0); },
  };
  for (const auto& damage : damages) {
    const TemporaryFolder root;
    CheckpointFolder folder{root.path(), 2};
    write_step(folder, 1);
    damage(write_step(folder, 2));
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(latest_step(folder), 1);
    const std::string warning = ::testing::internal::GetCapturedStderr();
    EXPECT_NE(warning.find("000002-step-2"), std::string::npos) << warning;
    write_step(folder, 2);
    EXPECT_EQ(entries_of(root.path()), (Entries{".lock", "000001-step-1", "000003-step-2"}));
  }
}

TEST(Checkpoints, ThatLackAFileArePassedOverAndKept) {
  for (const char* name : {"tensors.safetensors", "manifest.json"}) {
    const TemporaryFolder root;
    CheckpointFolder folder{root.path(), 1};
    const fs::path first = write_step(folder, 1);
    fs::copy(first, root / "000002-step-1");
    fs::remove(root / "000002-step-1" / name);
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(folder.latest().value().path, first);
    EXPECT_NE(::testing::internal::GetCapturedStderr().find("000002-step-1"), std::string::npos);
    write_step(folder, 2);
    EXPECT_EQ(entries_of(root.path()), (Entries{".lock", "000002-step-1", "000003-step-2"}));
  }
}

TEST(Checkpoints, ThatCannotBeReadAreNeitherPassedOverNorRemoved) {
  for (const std::string name : {"/tensors.safetensors", "/manifest.json", ""}) {
    const TemporaryFolder root;
    CheckpointFolder folder{root / "job", 2};
    write_step(folder, 1);
    const fs::path linked = write_step(folder, 2).string() + name;
    fs::rename(linked, root / "away");
    fs::create_symlink(root / "mounted", linked);
    EXPECT_REFUSAL("000002-step-2\" cannot be read", folder.latest());
    for (const std::int64_t step : {3, 4, 5}) write_step(folder, step);
    EXPECT_EQ(entries_of(root / "job"),
              (Entries{".lock", "000002-step-2", "000004-step-4", "000005-step-5"}));

    fs::remove_all(root / "job/000004-step-4");
    fs::remove_all(root / "job/000005-step-5");
    fs::rename(root / "away", root / "mounted");
    EXPECT_EQ(latest_step(folder), 2);
  }
}

TEST(Checkpoints, AreNotPassedOverWhenNewerOrAllDamaged) {
  const TemporaryFolder root;
  CheckpointFolder folder{root.path(), 2};
  const fs::path first = write_step(folder, 1);
  const fs::path second = write_step(folder, 2);
  replace_in(second / "manifest.json", "\"format\": 2", "\"format\": 3");
  EXPECT_REFUSAL("has checkpoint format 3, but this troupe reads only up to format 2", folder.latest());
  fs::remove_all(second);
  fs::remove(first / "manifest.json");
  EXPECT_REFUSAL("every checkpoint", folder.latest());
}

TEST(Checkpoints, SurviveAFullDiskAndAnUnfinishedDraft) {
  const TemporaryFolder root;
  CheckpointFolder folder{root.path(), 1};
  write_step(folder, 1);
  // The disk fills within the first tensor, the second, and the manifest.
  for (const std::size_t room : {0, 150, 250}) {
    const FullDisk full{room};
    EXPECT_ERROR("cannot write", write_step(folder, 2));
  }
  EXPECT_ERROR("not written whole", folder.begin(state_at(2), {{"w", {ElementType::int64, {2}}}})->commit());
  EXPECT_EQ(latest_step(folder), 1);
  EXPECT_EQ(entries_of(root.path()), (Entries{".lock", "000001-step-1"}));
}

/// Writes checkpoints from `step` on, and tells the pipe of each, until it is killed.
[[noreturn]] void checkpoint_for_ever(const fs::path& path, std::int64_t step, int pipe) noexcept {
  CheckpointFolder folder{path, 1};
  do {
    write_step(folder, ++step, 1000);
  } while (::write(pipe, "+", 1) == 1);
  std::_Exit(1);
}

TEST(Checkpoints, SurviveAKillAtAnyMoment) {
  const TemporaryFolder root;
  std::mt19937 random{1};
  std::int64_t step = 0;
  for (int round = 0; round < 25; ++round) {
    std::array<int, 2> pipe{};
    ASSERT_EQ(::pipe(pipe.data()), 0);
    const pid_t job = ::fork();
    ASSERT_GE(job, 0);
    if (job == 0) checkpoint_for_ever(root.path(), step, pipe[1]);
    ::close(pipe[1]);
    char mark = 0;
    step += ::read(pipe[0], &mark, 1);
    std::this_thread::sleep_for(std::chrono::microseconds{random() % 5000});
    ::kill(job, SIGKILL);
    ::waitpid(job, nullptr, 0);
    while (::read(pipe[0], &mark, 1) == 1) ++step;
    ::close(pipe[0]);

    CheckpointFolder folder{root.path(), 1};
    const std::int64_t found = latest_step(folder);
    ASSERT_TRUE(found == step || found == step + 1) << found << " after " << step << " were committed";
    step = found;
    EXPECT_FALSE(fs::exists(root / ".partial-checkpoint"));
  }
}

TEST(Checkpoints, OfFormat1StillOpen) {
  const TemporaryFolder root;
  fs::copy(fs::path{CHECKPOINT_SAMPLES} / "format-1", root.path(), fs::copy_options::recursive);
  CheckpointFolder folder{root.path(), 2};
  EXPECT_EQ(latest_step(folder), 120);
  replace_in(root / "000007-step-120/manifest.json", "{\n  \"batch_size\"", "\uFEFF{\r\n\t\"batch_size\"");
  EXPECT_EQ(latest_step(folder), 120);
}

TEST(Checkpoints, OfFormat2OpenWholeAndAreWhatIsWritten) {
  JobState state = state_at(120);
  state.precision = Precision::bf16;
  state.settings = {{"lr", "0.02"}, {"freeze", R"(["head.*"])"}, {"clip-norm", "null"}};
  state.operators = 7;
  state.frozen = {{"head", 8}};
  state.data = {{"x", 9}};
  state.met_bad_data = true;

  const TemporaryFolder root;
  fs::copy(fs::path{CHECKPOINT_SAMPLES} / "format-2", root.path(), fs::copy_options::recursive);
  CheckpointFolder folder{root.path(), 2};
  const Checkpoint sample = folder.latest().value();
  EXPECT_TRUE(sample.state == state);
  const Tensor tensor = io::load(sample.tensors.at("w"));
  EXPECT_EQ(numbers_of(tensor), (Numbers{120, 120}));

  const auto draft = folder.begin(state, {{"w", tensor.type()}, {"w.moment", tensor.type()}});
  for (const char* name : {"w", "w.moment"}) draft->sink(name)(0, tensor.bytes());
  EXPECT_EQ(contents_of(draft->commit() / "manifest.json"), contents_of(sample.path / "manifest.json"));
}

}  // namespace
}  // namespace troupe::pipeline
