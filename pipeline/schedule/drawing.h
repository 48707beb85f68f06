#pragma once

#include <string>

#include "pipeline/schedule/simulator.h"

namespace troupe::pipeline {

/// A line of text for each rank, with time running to the right, and a key. A short timeline shows every
/// action; a long one shows how busy each rank is.
std::string draw(const Timeline& timeline);

}  // namespace troupe::pipeline
