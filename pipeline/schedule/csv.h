#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// Whether a KIND|FILE argument is a file.
bool names_schedule_file(std::string_view argument);

/// Reads and verifies PyTorch's pipeline schedule CSV: a row for each rank, an action in each cell. `name`
/// becomes the schedule's, and starts each refusal.
Schedule parse_schedule_csv(std::string_view text, std::string name);
Schedule read_schedule_csv(const std::filesystem::path& path);

std::string to_csv(const Schedule& schedule);

}  // namespace troupe::pipeline
