#pragma once

#include <set>

#include "pipeline/train/checkpoint.h"
#include "pipeline/train/recipe.h"

// The settings that a checkpoint records, so that a resumed job need not repeat them.
namespace troupe::pipeline {

JobSettings settings_of(const Recipe& recipe);

/// Those of a checkpoint. Format 1 has only a few.
JobSettings settings_of(const JobState& state);

/// The latest checkpoint's settings, but for those that `given` names. It is empty if none can be read, and
/// leaves it to the job to say why.
JobSettings kept_settings(const std::filesystem::path& folder, const std::set<std::string>& given);

void apply_settings(const JobSettings& settings, Recipe& recipe);

}  // namespace troupe::pipeline
