#pragma once

#include <CLI/CLI.hpp>

#include "commands.h"

// Each flag writes straight into the library's options. docs/cli.md says what they mean.
namespace troupe::cli {

/// Adds the subcommands.
void add_commands(CLI::App& app, Arguments& arguments);

}  // namespace troupe::cli
