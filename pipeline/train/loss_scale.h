#pragma once

#include <cstdint>

namespace troupe::pipeline {

/// The factor on the loss that keeps float16's gradients from vanishing, as PyTorch's GradScaler adjusts it.
struct LossScale {
  static constexpr std::int64_t growth_interval = 2000;

  double factor = 65536;
  std::int64_t steady_steps = 0;
  std::int64_t skipped_steps = 0;

  void note_step(bool has_overflowed) {
    skipped_steps += has_overflowed ? 1 : 0;
    if (!has_overflowed && ++steady_steps < growth_interval) return;
    factor *= has_overflowed ? 0.5 : 2;
    steady_steps = 0;
  }

  /// No overflow explains a gradient that is still not finite at such a scale.
  bool is_exhausted() const { return factor < 0x1p-14; }

  friend bool operator==(const LossScale&, const LossScale&) = default;
};

}  // namespace troupe::pipeline
