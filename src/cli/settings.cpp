#include "cli/settings.h"

#include <charconv>

#include "base/errors.h"
#include "base/text.h"
#include "graph/onnx/onnx.h"
#include "io/file.h"
#include "memory/devices.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/train/job_settings.h"

namespace troupe::cli {
namespace {

pipeline::Optimizer optimizer_of(const TrainingFlags& flags) {
  using Rule = kernels::Update::Rule;
  const Rule rule = flags.optimizer == "adamw" ? Rule::adamw : Rule::sgd;
  return {{.rule = rule,
           .weight_decay = flags.weight_decay.value_or(pipeline::default_weight_decay(rule)),
           .momentum = flags.momentum.value_or(0)},
          flags.clip_norm};
}

std::optional<std::int64_t> size_of(std::string_view text) {
  std::int64_t size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  return error == std::errc{} && end == text.data() + text.size() && size >= 0 ? std::optional{size}
                                                                               : std::nullopt;
}

std::vector<graph::PaddingChoice> padding_of(const std::vector<std::string>& texts) {
  std::vector<graph::PaddingChoice> choices;
  for (const std::string& text : texts) {
    const auto [pattern, row] = split_assignment("--padding-row", text);
    if (row != "none" && !size_of(row))
      refuse("--padding-row takes a row's number or none, but got {}", quote(text));
    choices.push_back({pattern, size_of(row)});
  }
  return choices;
}

std::vector<Device> devices_in(const std::string& file) {
  const std::string text = io::read_text(file);
  try {
    return parse_devices(text);
  } catch (const Refusal& refusal) {
    refuse("{}: {}", quote(file), refusal.what());
  }
}

/// The part of a recipe that a checkpoint records. It is filled in member by member, since GCC 12 destroys a
/// nested initializer twice if a later one throws.
pipeline::Recipe recorded_part(const PipelineFlags& flags, const TrainingFlags& training) {
  using Decay = pipeline::LearningRate::Decay;
  pipeline::Recipe recipe;
  recipe.choices.batch_size = training.batch_size;
  recipe.choices.optimizer = optimizer_of(training);
  recipe.whole = flags.whole;
  if (!training.loss.empty()) recipe.loss = pipeline::parse_loss(training.loss);
  if (!flags.outputs.empty()) recipe.output = flags.outputs.front();
  recipe.shift_labels = training.shift_labels;
  recipe.class_axis = training.class_axis;
  recipe.labels = training.labels;
  recipe.trainable = {training.trainable, training.freeze};
  recipe.padding = padding_of(training.padding_rows);
  recipe.loading = {!training.no_tie, training.tie, training.untie};
  recipe.learning_rate = {training.learning_rate, training.warmup_steps,
                          training.learning_rate_decay == "cosine" ? Decay::cosine : Decay::none};
  recipe.steps = training.steps;
  recipe.epochs = training.epochs;
  recipe.shuffle = training.shuffle;
  recipe.seed = training.seed;
  if (!training.checkpoint.empty()) {
    recipe.checkpoints = {training.checkpoint, training.checkpoint_every, training.keep,
                          training.resume,     training.new_data,         training.checkpoint_minutes};
  }
  pipeline::apply_settings(training.kept, recipe);
  return recipe;
}

}  // namespace

std::vector<Device> devices_of(const DeviceFlags& flags) {
  std::vector<Device> devices;
  if (!flags.file.empty() || !flags.list.empty()) {
    devices = flags.file.empty() ? parse_devices(flags.list) : devices_in(flags.file);
  } else if (flags.threads > 0) {
    devices = memory::resolve_devices({}, true);
    for (Device& device : devices) device.capacity.reset();
  }
  for (Device& device : devices) {
    if (device.kind == DeviceKind::host) device.threads = flags.threads;
  }
  return devices;
}

std::pair<std::string, std::string> split_assignment(const std::string& flag, const std::string& text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string::npos) refuse("{} takes a name and '=' first, but got {}", flag, quote(text));
  return {text.substr(0, equals), text.substr(equals + 1)};
}

Shapes shapes_of(const std::string& flag, const std::vector<std::string>& texts) {
  Shapes shapes;
  for (const std::string& text : texts) {
    const auto [name, sizes] = split_assignment(flag, text);
    Shape& shape = shapes[name] = {};
    const std::string lowered = lower_case(sizes);
    for (const std::string_view part :
         sizes.empty() ? std::vector<std::string_view>{} : split(lowered, 'x')) {
      if (!size_of(part)) refuse("{} takes sizes like NAME=8x128, but got {}", flag, quote(text));
      shape.push_back(*size_of(part));
    }
  }
  return shapes;
}

std::shared_ptr<const graph::Model> load_model(const PipelineFlags& flags, const TrainingFlags* training) {
  if (training == nullptr) return graph::load_onnx(flags.model);
  return graph::load_onnx(flags.model, recorded_part(flags, *training).loading);
}

PipelineOptions options_of(const PipelineFlags& flags) {
  return {.devices = devices_of(flags.devices),
          .micro_batches = flags.micro_batches,
          .cuts = flags.cuts,
          .max_shapes = shapes_of("--max-shape", flags.max_shapes),
          .outputs = flags.outputs,
          .whole = flags.whole,
          .timeout = std::chrono::duration<double>{flags.timeout},
          .slowdown_patience = std::chrono::duration<double>{flags.slowdown_patience},
          .observation = flags.observation,
          .precision = flags.precision.value_or(Precision::model)};
}

pipeline::Recipe recipe_of(const PipelineFlags& flags, const TrainingFlags& training) {
  if (!flags.max_shapes.empty())
    refuse("--max-shape is for inference; every training batch has the data's shape");
  if (flags.outputs.size() > 1)
    refuse("the loss reads one output, but --outputs names {}", flags.outputs.size());
  pipeline::Recipe recipe = recorded_part(flags, training);
  pipeline::TrainingChoices& choices = recipe.choices;
  if (training.momentum && choices.optimizer.rule.rule == kernels::Update::Rule::adamw)
    refuse("--momentum is SGD's; give --optimizer sgd, or leave it out");
  choices.devices = devices_of(flags.devices);
  choices.micro_batches = flags.micro_batches;
  choices.cuts = flags.cuts;
  choices.schedule = training.schedule;
  if (pipeline::names_schedule_file(training.schedule))
    choices.schedule = pipeline::read_schedule_csv(training.schedule);
  choices.chunks = training.chunks;
  if (training.recompute != "auto") choices.recomputation = pipeline::parse_recomputation(training.recompute);
  choices.precision = flags.precision;
  recipe.timeout = std::chrono::duration<double>{flags.timeout};
  recipe.slowdown_patience = std::chrono::duration<double>{flags.slowdown_patience};
  recipe.observation = flags.observation;
  recipe.result.path = training.save;
  if (!training.no_save)
    recipe.result.fallback = std::filesystem::path{flags.model}.stem() += ".trained.onnx";
  return recipe;
}

pipeline::JobFiles files_of(const PipelineFlags& flags, const TrainingFlags* training) {
  pipeline::JobFiles files;
  const auto reads_data = [&](const std::vector<std::string>& arguments) {
    // A path may hold '=' too, so whatever could be the FILE of NAME=FILE counts.
    for (const std::string& argument : arguments) {
      files.reads("data", argument);
      for (std::size_t at = argument.find('='); at != std::string::npos; at = argument.find('=', at + 1))
        files.reads("data", argument.substr(at + 1));
    }
  };
  reads_data(flags.data);
  if (training != nullptr) {
    reads_data(training->evaluation_data);
    if (pipeline::names_schedule_file(training->schedule)) files.reads("schedule", training->schedule);
  }
  const std::filesystem::path model = flags.model;
  const PlanningFlags& planning = flags.planning;
  files.reads_models({&model, 1}).reads("list of devices", flags.devices.file);
  files.reads("plan", planning.plan)
      .reads("profile", planning.profile)
      .reads("node statistics", planning.node_statistics);
  files.writes("--save-plan", planning.save_plan).writes("--save-profile", planning.save_profile);
  files.writes("--node-stats", planning.save_node_statistics)
      .writes("--memory-profile", planning.memory_profile);
  files.writes_model("--annotate", planning.annotate)
      .writes("--report", flags.report)
      .writes(flags.observation);
  return files;
}

}  // namespace troupe::cli
