#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "troupe/observation.h"
#include "troupe/precision.h"

// The command line as it was typed. docs/cli.md says what each flag means.
namespace troupe::cli {

struct DeviceFlags {
  std::string list;
  std::string file;
  int threads = 0;
};

/// Paths, each empty if it is not given.
struct PlanningFlags {
  std::string plan;
  std::string save_plan;
  std::string profile;
  std::string save_profile;
  std::string node_statistics;
  std::string save_node_statistics;
  std::string memory_profile;
  std::string annotate;
};

/// What `run`, `train` and `plan` share.
struct PipelineFlags {
  std::string model;
  DeviceFlags devices;
  PlanningFlags planning;
  Observation observation;
  std::vector<std::string> data;
  std::vector<std::string> scalars;
  std::vector<std::string> shapes;
  std::vector<std::string> max_shapes;
  std::vector<std::string> whole;
  std::vector<std::string> outputs;
  std::vector<std::string> cuts;
  int micro_batches = 0;
  std::optional<Precision> precision;
  double timeout = 600;
  double slowdown_patience = 10;
  std::string report;
  bool quiet = false;
};

struct TrainingFlags {
  std::string loss;
  std::string labels = "labels";
  std::optional<bool> shift_labels;
  std::optional<std::int64_t> class_axis;
  std::string optimizer = "adamw";
  double learning_rate = 1e-3;
  std::optional<double> momentum;
  std::optional<double> weight_decay;
  std::optional<double> clip_norm;
  std::int64_t warmup_steps = 0;
  std::string learning_rate_decay = "none";
  std::vector<std::string> evaluation_data;
  std::int64_t batch_size = 0;
  std::optional<std::int64_t> steps;
  double epochs = 1;
  bool shuffle = true;
  std::uint64_t seed = 0;
  std::string schedule;
  int chunks = 0;
  std::string recompute = "auto";
  std::vector<std::string> trainable;
  std::vector<std::string> freeze;
  std::vector<std::string> padding_rows;
  bool no_tie = false;
  std::vector<std::string> tie;
  std::vector<std::string> untie;
  std::string save;
  bool no_save = false;
  std::string checkpoint;
  std::int64_t checkpoint_every = 0;
  double checkpoint_minutes = 10;
  int keep = 2;
  bool resume = false;
  bool new_data = false;

  std::set<std::string> given;              ///< The names of all flags that were typed, without dashes.
  std::map<std::string, std::string> kept;  ///< A checkpoint's settings, in place of those that were not.
};

}  // namespace troupe::cli
