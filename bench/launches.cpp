// Counts what a steady training step in bf16 asks of a GPU, on the test double, for launches.py.
//   launches_bench MODEL BATCH.npz

#include <fmt/core.h>

#include <iostream>

#include "cuda_double/control.h"
#include "troupe/troupe.h"

int main(int count, char** arguments) try {
  using namespace troupe;
  if (count != 3) return std::cerr << "usage: launches_bench MODEL BATCH.npz\n", 2;
  const cuda_double::Gpus gpus{{.count = 1, .memory = 1024_MiB}};
  const Tensors batch = load_tensors(arguments[2]);
  Trainer trainer{Model{arguments[1]},
                  {.devices = parse_devices("cuda:0"), .micro_batches = 1, .precision = Precision::bf16}};
  constexpr int steps_to_capture = 4;
  for (int step = 0; step < steps_to_capture; ++step) trainer.step(batch);
  const cuda_double::Load before = gpus.load();
  const double loss = trainer.step(batch);
  const cuda_double::Load after = gpus.load();
  fmt::print("{} launches, {} kernels and {:.1f} MB a step; the loss is {:.4f}\n",
             after.launches - before.launches, after.kernels - before.kernels,
             static_cast<double>(after.bytes - before.bytes) / 1e6, loss);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
