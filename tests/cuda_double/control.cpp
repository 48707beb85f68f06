#include "cuda_double/control.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "cuda_double/machine.h"

namespace troupe::cuda_double {

Gpus::Gpus(const Options& options) {
  const std::lock_guard lock{Machine::mutex};
  ensure(!Machine::instance, "there is one set of GPUs at a time");
  Machine::instance = std::make_unique<Machine>(options);
  setenv("TROUPE_GPU_FAST_PATHS", options.fast_paths ? "1" : "0", 1);
}

Gpus::~Gpus() {
  const std::string context =
      fmt::format("on the CUDA double with seed {}: ", Machine::instance->options().seed);
  for (const std::string& misuse : take_misuses()) ADD_FAILURE() << context << misuse;
  for (const std::string& leak : leaks()) ADD_FAILURE() << context << "leaked " << leak;
  const std::lock_guard lock{Machine::mutex};
  Machine::instance.reset();
}

void Gpus::fail(Call call, int nth) {
  const std::lock_guard lock{Machine::mutex};
  Machine::instance->failures[call] = Machine::instance->counts[call] + nth;
}

int Gpus::count(Call call) const {
  const std::lock_guard lock{Machine::mutex};
  return Machine::instance->counts[call];
}

Load Gpus::load() const {
  const std::lock_guard lock{Machine::mutex};
  return Machine::instance->load;
}

Bytes Gpus::peak(int gpu) const {
  const std::lock_guard lock{Machine::mutex};
  return Bytes{Machine::instance->gpu(gpu).memory.peak()};
}

std::vector<std::string> Gpus::take_misuses() {
  const std::lock_guard lock{Machine::mutex};
  return std::exchange(Machine::instance->misuses, {});
}

std::vector<std::string> Gpus::leaks() const {
  const std::lock_guard lock{Machine::mutex};
  std::vector<std::string> leaks;
  for (const auto& [kind, count] : Machine::instance->alive) {
    if (count != 0) leaks.push_back(counted(count, kind));
  }
  return leaks;
}

}  // namespace troupe::cuda_double
