#pragma once

#include <string>
#include <vector>

namespace troupe::cli {

/// Does what the arguments after the program's name say, and gives the exit status.
int run_command_line(std::vector<std::string> arguments);

}  // namespace troupe::cli
