#pragma once

#include <filesystem>

#include "graph/model.h"
#include "pipeline/compile/layout/plan.h"
#include "troupe/precision.h"

namespace troupe::pipeline {

/// What `--save-plan` keeps. It holds decisions alone: bytes are laid out and checked anew when it is used.
struct SavedPlan {
  /// Its devices have only the caps and threads that the user gave, since the others depend on the moment.
  Plan plan;
  int micro_batches = 1;
  Precision precision = Precision::model;

  bool trains() const { return plan.schedule.has_backward(); }

  friend bool operator==(const SavedPlan&, const SavedPlan&) = default;
};

std::string to_json(const SavedPlan& saved, const graph::Model& model);

/// Gives nothing for a file that cannot be read.
std::optional<Precision> precision_of_plan(const std::filesystem::path& path);

/// Throws Refusal for a file that is damaged, newer, or for another model.
SavedPlan read_plan(const std::filesystem::path& path, const graph::Model& model);

}  // namespace troupe::pipeline
