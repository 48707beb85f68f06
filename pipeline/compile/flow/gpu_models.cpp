#include "pipeline/compile/flow/gpu_models.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

constexpr std::array gpu_models{
    GpuModel{"a100", "A100 SXM 80GB", 81920_MiB, 19.5, 156, 312, 2039, 300, 25},
    GpuModel{"a100-40gb", "A100 SXM 40GB", 40960_MiB, 19.5, 156, 312, 1555, 300, 25},
    GpuModel{"h100", "H100 SXM", 81559_MiB, 67, 495, 989, 3350, 450, 50},
    GpuModel{"h200", "H200 SXM", 143771_MiB, 67, 495, 989, 4800, 450, 50},
    GpuModel{"b200", "B200", 183359_MiB, 75, 1100, 2250, 7700, 900, 50},
    GpuModel{"v100", "V100 SXM2 32GB", 32768_MiB, 15.7, 15.7, 125, 900, 150, 6.25},
    GpuModel{"l40s", "L40S", 46068_MiB, 91.6, 183, 362, 864, 32, 6.25},
    GpuModel{"l4", "L4", 23034_MiB, 30.3, 60, 121, 300, 32, 1.56},
    GpuModel{"a10", "A10", 23028_MiB, 31.2, 62.5, 125, 600, 32, 1.56},
    GpuModel{"t4", "T4", 15360_MiB, 8.1, 8.1, 65, 320, 16, 1.56},
    GpuModel{"rtx4090", "GeForce RTX 4090", 24564_MiB, 82.6, 82.6, 165, 1008, 32, 1.56},
};

}  // namespace

Speed GpuModel::speed(bool crosses_machines) const {
  constexpr double of_products = 0.65;
  constexpr double of_bandwidth = 0.8;
  const double link = crosses_machines ? network_gigabytes_per_second : link_gigabytes_per_second;
  return {.matrix_operations_per_second = of_products * fp32_teraflops * 1e12,
          .bytes_per_second = of_bandwidth * memory_gigabytes_per_second * 1e9,
          .launch_seconds = 5e-6,
          .link = {of_bandwidth * link * 1e9, 20e-6},
          .half_speedup = half_teraflops / fp32_teraflops,
          .tf32_speedup = tf32_teraflops / fp32_teraflops};
}

const GpuModel& gpu_model(std::string_view key) {
  const auto* const found = std::ranges::find(gpu_models, lower_case(key), &GpuModel::key);
  if (found == gpu_models.end())
    refuse("the GPU {} is not known; use {}", quote(key),
           fmt::join(transformed(gpu_models, &GpuModel::key), ", "));
  return *found;
}

const GpuModel& default_gpu() { return gpu_models.front(); }

}  // namespace troupe::pipeline
