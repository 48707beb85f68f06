#include "cli/settings.h"

#include <charconv>

#include "base/errors.h"
#include "base/text.h"
#include "graph/onnx/onnx.h"
#include "io/file.h"
#include "memory/devices.h"
#include "pipeline/schedule/csv.h"

namespace troupe::cli {
namespace {

std::optional<graph::Loss> loss_of(const std::string& text) {
  using Kind = graph::Loss::Kind;
  constexpr std::string_view prefix = "output:";
  if (text.empty()) return std::nullopt;
  if (text == "cross-entropy") return graph::Loss{Kind::cross_entropy};
  if (text == "mse") return graph::Loss{Kind::mean_squared_error};
  if (text.starts_with(prefix)) return graph::Loss{Kind::model_output, text.substr(prefix.size())};
  refuse("--loss is cross-entropy, mse or output:NAME, not {}", quote(text));
}

pipeline::Optimizer optimizer_of(const TrainingFlags& flags) {
  using Rule = kernels::Update::Rule;
  const bool adamw = flags.optimizer == "adamw";
  if (adamw && flags.momentum) refuse("--momentum is SGD's; give --optimizer sgd, or leave it out");
  return {{.rule = adamw ? Rule::adamw : Rule::sgd,
           .weight_decay = flags.weight_decay.value_or(adamw ? 0.01 : 0),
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
  return graph::load_onnx(flags.model, {!training->no_tie, training->tie, training->untie});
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
  using namespace pipeline;
  if (!flags.max_shapes.empty())
    refuse("--max-shape is for inference; every training batch has the data's shape");
  if (flags.outputs.size() > 1)
    refuse("the loss reads one output, but --outputs names {}", flags.outputs.size());
  Recipe recipe{.choices = {.devices = devices_of(flags.devices),
                            .batch_size = training.batch_size,
                            .micro_batches = flags.micro_batches,
                            .cuts = flags.cuts,
                            .schedule = training.schedule,
                            .chunks = training.chunks,
                            .recomputation = training.recompute == "auto"
                                                 ? std::nullopt
                                                 : std::optional{parse_recomputation(training.recompute)},
                            .optimizer = optimizer_of(training),
                            .precision = flags.precision},
                .whole = flags.whole,
                .timeout = std::chrono::duration<double>{flags.timeout},
                .slowdown_patience = std::chrono::duration<double>{flags.slowdown_patience},
                .loss = loss_of(training.loss),
                .output = flags.outputs.empty() ? "" : flags.outputs.front(),
                .shift_labels = training.shift_labels,
                .labels = training.labels,
                .trainable = {training.trainable, training.freeze},
                .padding = padding_of(training.padding_rows),
                .learning_rate = {training.learning_rate, training.warmup_steps,
                                  training.learning_rate_decay == "cosine" ? LearningRate::Decay::cosine
                                                                           : LearningRate::Decay::none},
                .steps = training.steps,
                .epochs = training.epochs,
                .shuffle = !training.no_shuffle,
                .seed = training.seed};
  recipe.observation = flags.observation;
  if (names_schedule_file(training.schedule)) recipe.choices.schedule = read_schedule_csv(training.schedule);
  if (!training.checkpoint.empty()) {
    recipe.checkpoints = {training.checkpoint, training.checkpoint_every, training.keep, training.resume};
  }
  return recipe;
}

}  // namespace troupe::cli
