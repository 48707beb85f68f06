#include "command_line.h"

#include "flags.h"
#include "values.h"

namespace troupe::cli {
namespace {

/// How many processes Open MPI's launcher, MPICH's or srun has started. Slurm's variable comes last, since
/// the others' processes may inherit it.
long launched_count() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::strtol(value, nullptr, 10);
  }
  return 1;
}

/// The model is compared by its contents, not by its path.
std::map<std::string, std::string> typed_flags(const CLI::App& command) {
  std::map<std::string, std::string> flags{{"the command", command.get_name()}};
  for (const CLI::Option* option : command.get_options()) {
    if (option->nonpositional()) flags[option->get_name()] = CLI::detail::join(option->results(), " ");
  }
  return flags;
}

class CommandLine {
 public:
  explicit CommandLine(Texts words) : reversed_words_(words.rbegin(), words.rend()) {
    app_.set_version_flag("--version", "troupe " TROUPE_VERSION);
    app_.require_subcommand(0, 1);
    add_commands(app_, arguments_);
  }

  Status run() {
    try {
      parse();
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? Status::done : Status::refused;
    }
    if (app_.get_subcommands().empty()) {
      fmt::print(stderr, "{}", app_.help());
      return Status::refused;
    }
    const CLI::App& command = *app_.get_subcommands().front();
    const std::string& name = command.get_name();
    return (name == "run" || name == "generate" || name == "train") && launched_count() > 1
               ? run_across_ranks(command)
               : run_here(name);
  }

 private:
  void parse() { app_.parse(Texts{reversed_words_}); }

  /// The flags that were typed count over what a checkpoint or a plan has recorded.
  void recall() {
    arguments_.training.checkpoints.resume &= arguments_.trains;
    recall_settings(arguments_.onnx, arguments_.pipeline, arguments_.training);
    parse();
  }

  Status run_here(const std::string& name) {
    static const std::map<std::string, Status (*)(const Arguments&)> commands{
        {"run", run_command},           {"train", train_command},     {"plan", plan_command},
        {"profile", profile_command},   {"inspect", inspect_command}, {"devices", devices_command},
        {"schedule", schedule_command}, {"demo", demo_command},       {"generate", generate_command}};
    recall();
    return commands.at(name)(arguments_);
  }

  Status run_across_ranks(const CLI::App& command) {
    const Ranks ranks;
    if (ranks.count() != launched_count()) {
      reject(
          "the launcher has started {} processes, but MPI sees {}; use the mpirun of the MPI that troupe was "
          "built with, or srun --mpi=pmix",
          launched_count(), ranks.count());
    }
    arguments_.pipeline.ranks = &ranks;
    if (ranks.rank() == 0) {
      ranks.agree(typed_flags(command));
      return run_here(command.get_name());
    }
    try {
      ranks.agree(typed_flags(command));
      recall();
      follow_command(arguments_);
    } catch (...) {
      ranks.give_up(std::current_exception());
    }
    return Status::done;  // So the launcher ends with the status of rank 0, once that has said why.
  }

  Texts reversed_words_;  ///< As CLI11 takes them.
  Arguments arguments_;
  CLI::App app_{"Trains and serves a model as a pipeline over several devices.", "troupe"};
};

}  // namespace

int run_command_line(std::vector<std::string> arguments) try {
  return static_cast<int>(CommandLine{std::move(arguments)}.run());
} catch (const std::exception& error) {
  fmt::print(stderr, "troupe: {}\n", error.what());
  return static_cast<int>(dynamic_cast<const Refusal*>(&error) != nullptr ? Status::refused : Status::failed);
}

}  // namespace troupe::cli
