#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pipeline/compile/flow/dataflow.h"

namespace troupe::pipeline {

/// A node's memory in the forward pass, in the terms of ONNX Runtime's node statistics.
struct NodeSizes {
  Bytes inputs;
  Bytes initializers;
  Bytes outputs;
  Bytes temporaries;

  friend bool operator==(const NodeSizes&, const NodeSizes&) = default;
};

/// By model node. Nodes that were fused count as the one that computes for them.
std::vector<NodeSizes> node_sizes(const Dataflow& flow, const Device& device, std::size_t node_count);

/// How long a model's nodes and the devices' links were measured to take.
struct Profile {
  /// With the cost that it was for, so that it carries over to other shapes.
  struct Timing {
    double seconds = 0;
    Cost cost;

    Timing& operator+=(const Timing& other) {
      seconds += other.seconds;
      cost += other.cost;
      return *this;
    }
  };

  struct Node {
    std::array<Timing, all_phases.size()> timings;  ///< By Phase.
    NodeSizes sizes;

    double seconds() const;
  };

  /// One micro-batch.
  struct Sample {
    std::int64_t rows = 1;
    std::vector<Node> nodes;  ///< By model node.

    Timing total(Phase phase) const;
  };

  /// Another kind of device, with its time for the model over that of `device`, beyond what nominal speeds
  /// say.
  struct Peer {
    Device device;
    double slowdown = 1;
  };

  Device device;
  std::vector<Sample> samples;  ///< At least one, by ascending rows.
  std::vector<Peer> peers;
  std::optional<LinkSpeed> link;  ///< The slowest between neighbours.

  /// Scales each operation's cost, so that nominal speeds give the time that its node was measured to take.
  void calibrate(Dataflow& flow, std::int64_t rows) const;

  /// Measured time over nominal time, or nothing if there was no work.
  std::optional<double> factor_of(const Timing& timing) const;
};

/// Whether two entries of a device list compute equally fast.
bool is_same_hardware(const Device& one, const Device& other);

}  // namespace troupe::pipeline
