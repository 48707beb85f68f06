#pragma once

#include <thread>

#include "model/file_guard.h"
#include "pipeline/job/devices_file.h"
#include "pipeline/job/membership.h"
#include "pipeline/job/planner_io.h"
#include "pipeline/observe/observation_files.h"
#include "pipeline/observe/profile/profiler.h"
#include "troupe/model.h"
#include "troupe/plan_summary.h"

namespace troupe::pipeline {

/// What every job, and every dry run of one, makes of its model and options before any work. It throws
/// Refusal for files that cannot be read or written, or that would replace each other, and if the ranks
/// disagree.
struct JobContext : Immovable {
  /// `training` is null for inference. `more` has the files that the options do not name.
  JobContext(const Model& described, PipelineOptions given, const TrainingOptions* training,
             modeling::FileGuard more = {});

  PlanSummary summary_of(const Report& report) const;

  /// A thread that passes on each new list in the file of devices, if the options name one.
  std::jthread watch_devices(std::function<void(std::vector<Device>)> set_devices);

  std::shared_ptr<const graph::Model> model;
  modeling::FileGuard files;
  Membership membership;
  DevicesFile devices_file;
  PlannerIo planner_io;
  PipelineOptions options;  ///< With the devices as the user listed them, and with what a saved plan settles.
  std::optional<ObservationFiles> observation_files;  ///< Absent once they are written or given up.
};

/// Runs the stages of a rank other than 0, for a job that does not train.
void follow_inference(const Model& model, const PipelineOptions& options,
                      FollowerSetup (*set_up)(const std::shared_ptr<const graph::Model>&,
                                              const PipelineOptions&, const PlannerHints&));

/// The options for planning or measuring, which this process does alone.
PipelineOptions without_ranks(PipelineOptions options);

/// Opens the files for a profile, measures, and writes them. It gives the tables for people.
std::string write_profile(const JobContext& context, const std::function<Measurements()>& measure);

}  // namespace troupe::pipeline
