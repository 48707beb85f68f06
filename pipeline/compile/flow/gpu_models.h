#pragma once

#include <string_view>

#include "pipeline/compile/flow/cost.h"

namespace troupe::pipeline {

/// What NVIDIA publishes of a GPU. Rates are dense peaks, and those of links are for one direction.
struct GpuModel {
  static constexpr std::size_t in_one_machine = 8;

  std::string_view key;
  std::string_view name;
  Bytes memory;
  double fp32_teraflops = 0;
  double tf32_teraflops = 0;
  double half_teraflops = 0;
  double memory_gigabytes_per_second = 0;
  double link_gigabytes_per_second = 0;     ///< NVLink, or else PCIe.
  double network_gigabytes_per_second = 0;  ///< What each GPU of such a machine usually has.

  /// The share of those that real kernels reach.
  Speed speed(bool crosses_machines) const;
};

/// Throws Refusal for a key that it does not know.
const GpuModel& gpu_model(std::string_view key);

const GpuModel& default_gpu();

}  // namespace troupe::pipeline
