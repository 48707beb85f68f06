#pragma once

#include <cstdint>
#include <memory>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {

/// A forward convolution in float32, of one group, over one or two axes. All but its image are dense.
struct PlainConvolution {
  struct Axis {
    std::int64_t image = 1;
    std::int64_t image_stride = 0;
    std::int64_t result = 1;
    std::int64_t taps = 1;
    std::int64_t step = 1;
    std::int64_t dilation = 1;
    std::int64_t padding = 0;
  };

  /// One image's memory, from a given feature on.
  struct Memory {
    float* image;
    const float* weights;
    Finish finish;
    float* result;
  };

  std::int64_t images = 0;
  std::int64_t image_stride = 0;
  std::int64_t channels = 0;
  std::int64_t channel_stride = 0;
  std::int64_t features = 0;
  Axis y;
  Axis x;
  bool rectifies = false;

  std::int64_t spots() const { return y.result * x.result; }
  std::int64_t taps() const { return y.taps * x.taps; }

  Memory find(const Arguments& arguments, std::int64_t image, std::int64_t feature) const;

  /// How many features a task takes, so that the threads have even shares of `others` times that many tasks.
  std::int64_t task_features(std::int64_t others, Threads threads) const;
};

/// Null unless it would be the faster.
std::unique_ptr<TunedKernel> tune_winograd(const PlainConvolution& convolution, Threads threads);

}  // namespace troupe::kernels::host
