// Trains with checkpoints, is killed, resumes on other devices, and gets the losses of a run that was never
// broken off, bit for bit.

#include <sys/wait.h>
#include <troupe/troupe.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <iostream>

using namespace troupe;

constexpr std::int64_t rows = 200;
constexpr std::int64_t step_count = 40;

Model network() {
  Model model;
  model.input("x", ElementType::float32, {any_size, 1});
  model.add({"in", {"x"}, {"a"}}, [](const Expression& x) { return gelu(linear("in", x, 1, 32)); });
  model.add({"middle", {"a"}, {"b"}}, [](const Expression& x) { return gelu(linear("middle", x, 32, 32)); });
  return model.add({"out", {"b"}, {"y"}}, [](const Expression& x) { return linear("out", x, 32, 1); });
}

Dataset sine_wave() {
  std::vector<float> x(rows);
  std::vector<float> y(rows);
  for (std::int64_t row = 0; row < rows; ++row) y[row] = std::sin(x[row] = static_cast<float>(row) / 32 - 3);
  return {.tensors = {{"x", Tensor::of({rows, 1}, x)}, {"labels", Tensor::of({rows, 1}, y)}}};
}

// The split and the threads decide the last bits. The devices, the cuts and the schedule do not.
std::vector<double> train(const char* devices, const std::filesystem::path& folder,
                          const FitOptions& options = {}) {
  Trainer trainer{network(),
                  {.devices = parse_devices(devices), .micro_batches = 4, .threads = 1},
                  {.learning_rate = 0.01,
                   .steps = step_count,
                   .checkpoints = {.folder = folder, .every = 10, .resume = !folder.empty()}}};
  return trainer.fit(sine_wave(), options).losses;
}

int main(int count, char** arguments) {
  if (count != 2 || std::filesystem::exists(arguments[1])) {
    std::cerr << "usage: resume NEW_FOLDER\n";
    return 2;
  }
  const std::filesystem::path folder = arguments[1];
  if (fork() == 0) {
    const auto die_midway = [](const FitOptions::Step& step) {
      if (step.number == 24) std::raise(SIGKILL);
    };
    train("cpu,cpu", folder, {.stepped = die_midway});
    return 1;
  }
  int status = 0;
  wait(&status);
  std::cout << (WIFSIGNALED(status) ? "Killed" : "Not killed") << " in step 24, on two devices.\n";

  const std::vector<double> resumed = train("cpu,cpu,cpu", folder);
  const std::vector<double> unbroken = train("cpu", {});
  const bool are_equal = std::equal(resumed.rbegin(), resumed.rend(), unbroken.rbegin());
  std::cout << "Resumed at step " << step_count - std::ssize(resumed) << ", on three. The losses "
            << (are_equal ? "equal" : "differ from") << " an unbroken run's, and end at " << resumed.back()
            << ".\n";
  std::filesystem::remove_all(folder);
  return are_equal ? 0 : 1;
}
