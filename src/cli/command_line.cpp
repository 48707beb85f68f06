#include "cli/command_line.h"

#include <CLI/CLI.hpp>

#include <cerrno>
#include <cmath>
#include <cstdlib>

#include "base/errors.h"
#include "cli/commands.h"
#include "cli/demo.h"
#include "cli/launch.h"
#include "cli/schedule_command.h"

namespace troupe::cli {
namespace {

/// CLI11's own validators let NaN through, and report a bound of 309 digits.
CLI::Validator number_from(double least, bool inclusive) {
  const std::string wanted = fmt::format("a number {} {}", inclusive ? "of at least" : "above", least);
  const auto check = [=](const std::string& text) {
    double number = 0;
    const bool suits = CLI::detail::lexical_cast(text, number) && std::isfinite(number) &&
                       (inclusive ? number >= least : number > least);
    return suits ? std::string{} : fmt::format("{} is not {}", text, wanted);
  };
  return {check, ""};
}

CLI::Validator positive() { return number_from(0, false); }
CLI::Validator not_negative() { return number_from(0, true); }

/// CLI11 takes the nearest value for one beyond 64 bits, and wraps a negative one that is to be unsigned.
void refuse_overflow(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const bool is_unsigned = option->get_type_name().starts_with("UINT");
    if (!is_unsigned && !option->get_type_name().starts_with("INT")) continue;
    option->check([=](const std::string& text) {
      errno = 0;
      if (is_unsigned) {
        std::strtoull(text.c_str(), nullptr, 0);
      } else {
        std::strtoll(text.c_str(), nullptr, 0);
      }
      return errno == ERANGE || (is_unsigned && text.starts_with('-')) ? text + " is out of range"
                                                                       : std::string{};
    });
  }
}

/// One value each time it is given, so that it cannot swallow the model's path.
void add_repeated(CLI::App& command, const std::string& name, const std::string& kind,
                  std::vector<std::string>& values, const std::string& help) {
  command.add_option(name, values, help)->type_name(kind)->allow_extra_args(false);
}

void add_device_flags(CLI::App& command, DeviceFlags& flags) {
  CLI::Option* list = command.add_option("--devices", flags.list,
                                         "In order, with optional caps: cuda:0,cuda:1@12GiB,cpu@512MiB");
  command.add_option("--devices-file", flags.file, "A file that holds such a list")->excludes(list);
  command.add_option("--threads", flags.threads, "For each host device; by default they share the cores")
      ->check(CLI::Range(1, 4096));
}

void add_model_flags(CLI::App& command, PipelineFlags& flags) {
  command.add_option("model", flags.model, "An ONNX file")->required();
  add_device_flags(command, flags.devices);
  command.add_option("--micro-batches", flags.micro_batches, "Parts of a batch; 1 feeds it unsplit")
      ->check(positive());
  command.add_option_function<std::string>(
      "--precision", [&](const std::string& name) { flags.precision = parse_precision(name); },
      "model, fp32, tf32, bf16 or fp16; by default the model's own types");
  add_repeated(command, "--set", "NAME=VALUE", flags.scalars, "The value of a scalar input");
  add_repeated(command, "--whole", "NAME", flags.whole, "An input that has no batch axis");
  add_repeated(command, "--outputs", "NAME", flags.outputs, "An output to compute; the rest is pruned");
}

void add_planning_flags(CLI::App& command, PlanningFlags& flags) {
  command.add_option("--plan", flags.plan, "Follow a plan that --save-plan wrote");
  command.add_option("--save-plan", flags.save_plan, "Write the cuts and the schedule as JSON");
  command.add_option("--profile", flags.profile, "Plan with the times that `troupe profile` measured");
  command.add_option("--node-stats", flags.node_statistics, "Allow for ONNX Runtime's node statistics CSV");
  command.add_option("--memory-profile", flags.memory_profile,
                     "Write every tensor's offset, size and lifetime");
}

void add_page_flag(CLI::App& command, std::filesystem::path& page) {
  command.add_option("--html", page, "Write a page on where the time and the memory go")->type_name("FILE");
}

void add_observation_flags(CLI::App& command, Observation& flags) {
  using Nvtx = Observation::Nvtx;
  const auto set_nvtx = [&](const std::string& level) {
    flags.nvtx = level == "off" ? Nvtx::off : level == "nodes" ? Nvtx::nodes : Nvtx::stages;
  };
  const auto set_capture = [&](const std::vector<std::int64_t>& ends) {
    flags.capture = {ends.front(), ends.back()};
  };
  command.option_defaults()->group("Seeing");
  add_page_flag(command, flags.html);
  command.add_option("--trace", flags.trace, "Write a trace for Perfetto")->type_name("FILE");
  command
      .add_option_function<std::string>("--nvtx", set_nvtx, "Ranges for Nsight Systems; stages by default")
      ->check(CLI::IsMember({"off", "stages", "nodes"}));
  command
      .add_option_function<std::vector<std::int64_t>>("--capture", set_capture,
                                                      "Record only these steps, counted from 0")
      ->type_name("FIRST[:LAST]")
      ->delimiter(':')
      ->expected(1, 2)
      ->allow_extra_args(false);
  add_repeated(command, "--dump", "PATTERN", flags.dump, "Print the tensors and gradients of matching nodes");
  command.add_option("--dump-dir", flags.dump_folder, "Save them there too, as .npy files")->type_name("DIR");
  command.add_flag("--check-finite", flags.check_finite,
                   "Stop at the first node that makes a NaN of finite inputs");
}

void add_pipeline_flags(CLI::App& command, PipelineFlags& flags) {
  add_model_flags(command, flags);
  add_planning_flags(command, flags.planning);
  add_repeated(command, "--cut", "NODE", flags.cuts, "A node that starts a stage");
  add_repeated(command, "--max-shape", "NAME=8x2048", flags.max_shapes,
               "The largest shape to plan an input for");
  command
      .add_option("--slowdown-patience", flags.slowdown_patience,
                  "Seconds that a device may stay slower than planned before the cuts move; 0 for ever")
      ->check(not_negative())
      ->capture_default_str();
  command.add_option("--timeout", flags.timeout, "Seconds without progress that count as a stall")
      ->check(positive())
      ->capture_default_str();
  command.add_option("--report", flags.report, "Write the plan and the measurements as JSON");
  command.add_flag("--quiet", flags.quiet, "Leave out the plan and the progress");
}

void add_training_flags(CLI::App& command, TrainingFlags& flags) {
  command.option_defaults()->group("Training");
  command.add_option("--loss", flags.loss,
                     "cross-entropy, mse or output:NAME; by default from the labels' type");
  command.add_option("--labels", flags.labels, "Their name in the data")->capture_default_str();
  command.add_flag_callback(
      "--shift-labels", [&] { flags.shift_labels = true; }, "Score position t against label t+1");
  command
      .add_flag_callback(
          "--no-shift-labels", [&] { flags.shift_labels = false; },
          "Take labels that equal an input as they are")
      ->excludes("--shift-labels");
  command.add_option("--class-axis", flags.class_axis,
                     "Of cross-entropy; by default where the graph puts them");
  command.add_option("--optimizer", flags.optimizer)
      ->check(CLI::IsMember({"sgd", "adamw"}))
      ->capture_default_str();
  command.add_option("--lr", flags.learning_rate, "The learning rate")
      ->check(not_negative())
      ->capture_default_str();
  command.add_option("--momentum", flags.momentum, "Of SGD; 0 by default")->check(not_negative());
  command.add_option("--weight-decay", flags.weight_decay, "By default 0.01 for AdamW and 0 for SGD")
      ->check(not_negative());
  command.add_option("--clip-norm", flags.clip_norm, "The largest global norm of the gradient")
      ->check(positive());
  command.add_option("--warmup-steps", flags.warmup_steps, "Steps over which the rate rises from 0")
      ->check(not_negative());
  command.add_option("--lr-decay", flags.learning_rate_decay)
      ->check(CLI::IsMember({"none", "cosine"}))
      ->capture_default_str();
  add_repeated(command, "--eval-data", "DATA", flags.evaluation_data,
               "Scored after each epoch, and at the end");
  command.add_option("--batch-size", flags.batch_size, "Rows in a step; 32 by default")->check(positive());
  CLI::Option* steps =
      command.add_option("--steps", flags.steps, "In all, resumed ones included")->check(not_negative());
  command.add_option("--epochs", flags.epochs)
      ->check(positive())
      ->check(CLI::Range(0.0, 1e9))
      ->excludes(steps)
      ->capture_default_str();
  command.add_flag_callback(
      "--no-shuffle", [&] { flags.shuffle = false; }, "Take the rows in the file's order");
  command
      .add_flag_callback(
          "--shuffle", [&] { flags.shuffle = true; }, "The default; it overrides a checkpoint's --no-shuffle")
      ->excludes("--no-shuffle");
  command.add_option("--seed", flags.seed, "Of shuffling and dropout")->capture_default_str();
  command.add_option("--schedule", flags.schedule, "A kind, or a CSV file; by default the planner's choice");
  command.add_option("--chunks", flags.chunks, "Stages on each device, for interleaved and the looped kinds")
      ->check(positive());
  command.add_option("--recompute", flags.recompute, "What the backward pass computes again to save memory")
      ->check(CLI::IsMember({"auto", "none", "cheap", "all"}))
      ->capture_default_str();
  add_repeated(command, "--trainable", "PATTERN", flags.trainable, "Train only what matches");
  add_repeated(command, "--freeze", "PATTERN", flags.freeze, "Do not train what matches");
  add_repeated(command, "--padding-row", "PATTERN=ROW|none", flags.padding_rows,
               "An embedding's padding_idx");
  command.add_flag("--no-tie", flags.no_tie, "Keep equal copies of a matrix apart");
  add_repeated(command, "--tie", "PATTERN", flags.tie, "Train these as one where the file leaves it open");
  add_repeated(command, "--untie", "PATTERN", flags.untie, "Train these apart where the file leaves it open");
  command.add_option("--save", flags.save, "Write the trained model here, and not as NAME.trained.onnx");
  command.add_flag("--no-save", flags.no_save, "Write no trained model")->excludes("--save");
  CLI::Option* folder = command.add_option("--checkpoint", flags.checkpoint, "A folder for checkpoints");
  command.add_option("--checkpoint-every", flags.checkpoint_every, "Steps between checkpoints")
      ->check(positive())
      ->needs(folder);
  command.add_option("--checkpoint-minutes", flags.checkpoint_minutes, "The longest time between them")
      ->check(positive())
      ->needs(folder)
      ->capture_default_str();
  command.add_option("--keep", flags.keep, "Checkpoints to keep")
      ->check(positive())
      ->needs(folder)
      ->capture_default_str();
  command.add_flag("--resume", flags.resume, "Go on from the latest checkpoint, if there is one")
      ->needs(folder);
  command.add_flag("--new-data", flags.new_data, "Resume even on other data than the checkpoint's")
      ->needs("--resume");
}

void add_schedule_flags(CLI::App& command, ScheduleFlags& flags) {
  command.add_option("kind", flags.kind, "A kind, or a CSV file")->required();
  command.add_option("--ranks", flags.ranks, "4 by default");
  command.add_option("--micro-batches", flags.micro_batches, "By default twice the ranks");
  command.add_option("--chunks", flags.chunks, "Stages on each rank");
  command.add_option("--costs", flags.costs, "F,I,W,HOP")->capture_default_str();
  command.add_option("--activation-limit", flags.activation_limit,
                     "In micro-batches, for all ranks or for each");
  command.add_option("--kept-for-w", flags.kept_for_w, "The share of the activations that I leaves for W")
      ->capture_default_str();
  command.add_option("--export", flags.export_path, "Write it as PyTorch's CSV");
  add_page_flag(command, flags.html);
  command.add_flag("--json", flags.json, "Print the figures as JSON");
}

/// The model is compared by its contents, not by its path.
pipeline::Terms typed_flags(const CLI::App& command) {
  pipeline::Terms terms{{"the command", command.get_name()}};
  for (const CLI::Option* option : command.get_options()) {
    if (option->nonpositional()) terms[option->get_name()] = CLI::detail::join(option->results(), " ");
  }
  return terms;
}

std::set<std::string> given_flags(const CLI::App& command) {
  std::set<std::string> names;
  for (const CLI::Option* option : command.parse_order())
    names.insert(option->get_lnames().begin(), option->get_lnames().end());
  return names;
}

Status parse_and_run(std::vector<std::string> arguments) {
  CLI::App app{"Trains and serves a model as a pipeline over several devices.", "troupe"};
  app.set_version_flag("--version", "troupe " TROUPE_VERSION);
  app.require_subcommand(0, 1);
  PipelineFlags flags;
  TrainingFlags training;
  ScheduleFlags schedule;
  DemoFlags demonstration;
  std::string output;
  bool plans_training = false;
  bool check = false;

  CLI::App& demo = *app.add_subcommand("demo", "Train a small GPT that fits no single device, and prompt it");
  add_device_flags(demo, demonstration.devices);
  demo.add_option("--steps", demonstration.steps)->check(positive())->capture_default_str();
  add_page_flag(demo, demonstration.html);
  demo.add_option("--report", demonstration.report, "Write the plan and the measurements as JSON");

  CLI::App& run = *app.add_subcommand("run", "Run inference");
  add_pipeline_flags(run, flags);
  add_repeated(run, "--input", "DATA", flags.data,
               "An .npz or .safetensors file, or NAME=FILE with .npy or .pb");
  run.add_option("--output", output, "An .npz, .safetensors or .npy file")->required();
  add_observation_flags(run, flags.observation);

  CLI::App& train = *app.add_subcommand("train", "Train a model");
  add_pipeline_flags(train, flags);
  add_repeated(train, "--data", "DATA", flags.data, "The inputs and the labels");
  train.get_option("--data")->required();
  add_training_flags(train, training);
  add_observation_flags(train, flags.observation);

  CLI::App& plan =
      *app.add_subcommand("plan", "Plan without running; the devices and weights need not exist");
  add_pipeline_flags(plan, flags);
  add_repeated(plan, "--input,--data", "DATA", flags.data, "Inputs to plan for");
  add_repeated(plan, "--shape", "NAME=8x128", flags.shapes, "The shape of an input, in place of data");
  add_page_flag(plan, flags.observation.html);
  plan.add_flag("--train", plans_training, "Plan training");
  plan.add_option("--annotate", flags.planning.annotate,
                  "Write the model with ONNX's pipeline_stage annotations");
  add_training_flags(plan, training);

  CLI::App& profile =
      *app.add_subcommand("profile", "Measure each node's time and memory, and the links' speed");
  add_model_flags(profile, flags);
  add_repeated(profile, "--input,--data", "DATA", flags.data, "Inputs to measure with");
  profile.add_option("--save-profile", flags.planning.save_profile,
                     "Write the measurements as JSON, for --profile");
  profile.add_option("--node-stats", flags.planning.save_node_statistics,
                     "Write ONNX Runtime's node statistics CSV");
  profile.add_flag("--quiet", flags.quiet, "Leave out the tables");
  profile.add_flag("--train", plans_training, "Measure the backward pass and the optimizer too");
  add_training_flags(profile, training);

  CLI::App& inspect =
      *app.add_subcommand("inspect", "List a model's inputs, outputs, parameters and unsupported operators");
  inspect.add_option("MODEL", flags.model, "An ONNX file")->required();

  CLI::App& devices = *app.add_subcommand("devices", "List the devices and their capacities");
  add_device_flags(devices, flags.devices);
  devices.add_flag("--check", check, "Compare every kernel and link on them with the host");

  CLI::App& simulate = *app.add_subcommand("schedule", "Simulate a schedule");
  add_schedule_flags(simulate, schedule);
  for (CLI::App* command : app.get_subcommands({})) refuse_overflow(*command);

  try {
    std::ranges::reverse(arguments);
    app.parse(std::move(arguments));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Status::done : Status::refused;
  }
  if (train || run) {
    training.given = given_flags(train);
    return launch(typed_flags(train ? train : run), flags, train ? &training : nullptr,
                  [&](const PipelineFlags& completed, pipeline::Company* company) {
                    return train ? run_training(completed, training, company)
                                 : run_inference(completed, output, company);
                  });
  }
  if (devices) return run_devices(flags.devices, check);
  if (plan) {
    run_planning(flags, plans_training ? std::optional{training} : std::nullopt);
  } else if (profile) {
    run_profiling(flags, plans_training ? std::optional{training} : std::nullopt);
  } else if (inspect) {
    run_inspection(flags.model);
  } else if (demo) {
    run_demo(demonstration);
  } else if (simulate) {
    run_schedule(schedule);
  } else {
    fmt::print(stderr, "{}", app.help());
    return Status::refused;
  }
  return Status::done;
}

}  // namespace

int run_command_line(std::vector<std::string> arguments) {
  try {
    return static_cast<int>(parse_and_run(std::move(arguments)));
  } catch (const std::exception& error) {
    fmt::print(stderr, "troupe: {}\n", error.what());
    return static_cast<int>(dynamic_cast<const Refusal*>(&error) != nullptr ? Status::refused
                                                                            : Status::failed);
  }
}

}  // namespace troupe::cli
