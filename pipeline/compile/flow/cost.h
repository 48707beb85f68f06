#pragma once

#include <array>

#include "kernels/kernel.h"

namespace troupe::pipeline {

/// What work asks of a device, in terms that add up and hold for any device.
struct Cost {
  double matrix_operations = 0;
  double bytes_moved = 0;
  double launches = 0;
  double half_operations = 0;  ///< Those of the matrix operations that are in 16 bits,
  double tf32_operations = 0;  ///< and those that may be rounded to TF32.

  Cost& operator+=(const Cost& other) {
    matrix_operations += other.matrix_operations;
    bytes_moved += other.bytes_moved;
    launches += other.launches;
    half_operations += other.half_operations;
    tf32_operations += other.tf32_operations;
    return *this;
  }

  Cost operator*(double factor) const {
    return {matrix_operations * factor, bytes_moved * factor, launches * factor, half_operations * factor,
            tf32_operations * factor};
  }

  /// A measurement shows by itself what the precision gains.
  Cost in_float32() const { return {matrix_operations, bytes_moved, launches}; }
};

/// The kinds of work that are timed apart. Unlike a schedule's passes, they do not depend on the cuts.
enum class Phase : std::uint8_t { forward, input_gradient, weight_gradient, update };

inline constexpr std::array all_phases{Phase::forward, Phase::input_gradient, Phase::weight_gradient,
                                       Phase::update};

Cost cost_of(const kernels::Call& call);

struct LinkSpeed {
  double bytes_per_second = 0;
  double latency_seconds = 0;  ///< From the end of one task to the start of one that waits for it elsewhere.

  friend bool operator==(const LinkSpeed&, const LinkSpeed&) = default;
};

/// Nominal rates of a kind of device. Only their proportions decide a plan.
struct Speed {
  double matrix_operations_per_second = 0;
  double bytes_per_second = 0;
  double launch_seconds = 0;
  LinkSpeed link;
  double half_speedup = 1;
  double tf32_speedup = 1;

  /// A GPU is taken to be the default one of gpu_models.h.
  static Speed of(const Device& device);

  /// With all but transfers taking `factor` times as long.
  Speed slowed(double factor) const {
    return {matrix_operations_per_second / factor,
            bytes_per_second / factor,
            launch_seconds * factor,
            link,
            half_speedup,
            tf32_speedup};
  }

  double seconds(const Cost& cost) const {
    const double saved =
        cost.half_operations * (1 - 1 / half_speedup) + cost.tf32_operations * (1 - 1 / tf32_speedup);
    return (cost.matrix_operations - saved) / matrix_operations_per_second +
           cost.bytes_moved / bytes_per_second + cost.launches * launch_seconds;
  }

  double transfer_seconds(Bytes bytes) const {
    return link.latency_seconds + static_cast<double>(bytes.count()) / link.bytes_per_second;
  }

  friend bool operator==(const Speed&, const Speed&) = default;
};

}  // namespace troupe::pipeline
