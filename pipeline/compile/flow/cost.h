#pragma once

#include <array>

#include "kernels/kernel.h"

namespace troupe::pipeline {

/// What work asks of a device, in terms that add up and hold for any device.
struct Cost {
  double matrix_operations = 0;
  double bytes_moved = 0;
  double launches = 0;

  Cost& operator+=(const Cost& other) {
    matrix_operations += other.matrix_operations;
    bytes_moved += other.bytes_moved;
    launches += other.launches;
    return *this;
  }

  Cost operator*(double factor) const {
    return {matrix_operations * factor, bytes_moved * factor, launches * factor};
  }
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

  static Speed of(const Device& device);

  /// With all but transfers taking `factor` times as long.
  Speed slowed(double factor) const {
    return {matrix_operations_per_second / factor, bytes_per_second / factor, launch_seconds * factor, link};
  }

  double seconds(const Cost& cost) const {
    return cost.matrix_operations / matrix_operations_per_second + cost.bytes_moved / bytes_per_second +
           cost.launches * launch_seconds;
  }

  double transfer_seconds(Bytes bytes) const {
    return link.latency_seconds + static_cast<double>(bytes.count()) / link.bytes_per_second;
  }
};

}  // namespace troupe::pipeline
