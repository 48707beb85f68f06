#pragma once

#include "pipeline/observe/report.h"
#include "pipeline/runtime/stage/recording.h"
#include "pipeline/schedule/simulator.h"

namespace troupe::pipeline {

/// One self-contained page on a plan and, if anything was recorded, on how it ran.
std::string to_html(const Report& report, const Recording& recording, std::string_view title);

/// The same for a simulated schedule, in the units of its costs.
std::string to_html(const Schedule& schedule, const Costs& costs);

}  // namespace troupe::pipeline
