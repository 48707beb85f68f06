#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "troupe/device.h"
#include "troupe/observation.h"
#include "troupe/precision.h"
#include "troupe/tensor_type.h"

namespace troupe {

class Ranks;

/// What the planner reads and writes. docs/planning.md has the formats.
struct PlanningFiles {
  std::filesystem::path plan;             ///< A saved plan to follow.
  std::filesystem::path profile;          ///< Measured times to plan with.
  std::filesystem::path node_statistics;  ///< ONNX Runtime's CSV, whose sizes are allowed for.

  // These are written as soon as there is a plan.
  std::filesystem::path save_plan;
  std::filesystem::path memory_profile;  ///< Every tensor's offset, size and lifetime.
  std::filesystem::path annotate;        ///< The model, with ONNX's `pipeline_stage` annotations.

  // These are written by make_profile.
  std::filesystem::path save_profile;
  std::filesystem::path save_node_statistics;
};

struct PipelineOptions {
  /// In the order of the stages. By default every visible GPU, or else host devices.
  std::vector<Device> devices;

  /// How many parts a batch is split into. 1 feeds the tensors unsplit, and 0 leaves it to the planner.
  int micro_batches = 0;

  /// Nodes, or paths of modules, that start a stage. The planner chooses any other cuts.
  std::vector<std::string> cuts;

  /// The largest shape that each input will have. Every request within them is sure to fit.
  Shapes max_shapes;

  /// The outputs to compute, or inner tensors; by default all outputs.
  std::vector<std::string> outputs;

  /// Inputs that go whole to every micro-batch, although they seem to have a batch axis.
  std::vector<std::string> whole;

  /// The pipeline fails if work is waiting and no device has finished any for this long.
  std::chrono::duration<double> timeout = std::chrono::minutes{10};

  /// The cuts move once a device has been slower than planned for this long. 0 never moves them for that.
  std::chrono::duration<double> slowdown_patience = std::chrono::seconds{10};

  Observation observation;

  Precision precision = Precision::model;

  /// Spreads the pipeline over these processes, with one of the devices for each.
  const Ranks* ranks = nullptr;

  /// Holds the device list, in place of `devices`. The pipeline follows it as it changes.
  std::filesystem::path devices_file;

  /// If it is above 0, the threads of every host device.
  int threads = 0;

  PlanningFiles planning;

  /// Of a served model's random operators. Training has its own.
  std::uint64_t seed = 0;

  /// Small requests that wait together go as one micro-batch, where their rows are proved independent. A
  /// result's last bits may then depend on its company.
  bool join_requests = true;

  /// Copies of the pipeline, to which the devices are dealt out in runs of equal length. 0 is one, or as many
  /// as a saved plan has.
  int replicas = 0;

  /// For planning: the kind of GPU, such as "h100", whose published speeds and memory to go by.
  std::string gpu;
};

}  // namespace troupe
