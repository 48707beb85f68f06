#pragma once

#include <filesystem>

#include "graph/model.h"
#include "pipeline/plan/profile.h"

namespace troupe::pipeline {

/// What `--save-profile` writes.
std::string to_json(const Profile& profile, const graph::Model& model);

/// Throws Refusal for a file that is damaged, newer, or for another model.
Profile read_profile(const std::filesystem::path& path, const graph::Model& model);

/// The time of each size of micro-batch, and the slowest nodes of the largest, for people.
std::string profile_table(const Profile& profile, const graph::Model& model);

}  // namespace troupe::pipeline
