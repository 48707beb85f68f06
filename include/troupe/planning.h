#pragma once

#include "troupe/generation_options.h"
#include "troupe/trainer.h"

// Planning and measuring, with no job to run. Both write the files that the options ask for.
namespace troupe {

/// Plans Pipeline::run. The devices and the weights need not exist, and shapes may stand in for the data.
/// Throws DoesNotFit, with the changes that would make it fit.
PlanSummary make_plan(const Model& model, const Dataset& inputs, const PipelineOptions& options = {});

/// Likewise for training, and the labels may be left out. Shapes alone are taken as those of a batch.
PlanSummary make_plan(const Model& model, const Dataset& data, const PipelineOptions& options,
                      const TrainingOptions& training);

/// Likewise for a Generator. The summary says how many tokens the pages hold.
PlanSummary make_plan(const Model& model, const PipelineOptions& options, const GeneratorOptions& limits);

/// Times each node and link on the devices, for PlanningFiles::save_profile. It gives tables for people.
std::string make_profile(const Model& model, const Dataset& inputs, const PipelineOptions& options = {});

/// Likewise with the backward pass and the optimizer. Nothing is trained.
std::string make_profile(const Model& model, const Dataset& data, const PipelineOptions& options,
                         const TrainingOptions& training);

}  // namespace troupe
