#include "pipeline/train/job_settings.h"

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/job/membership.h"
#include "pipeline/plan/plan_file.h"
#include "troupe/trainer.h"

namespace troupe {

NLOHMANN_JSON_SERIALIZE_ENUM(TrainingOptions::Loss, {{TrainingOptions::Loss::by_labels, nullptr},
                                                     {TrainingOptions::Loss::cross_entropy, "cross-entropy"},
                                                     {TrainingOptions::Loss::mean_squared_error, "mse"},
                                                     {TrainingOptions::Loss::binary_cross_entropy, "bce"},
                                                     {TrainingOptions::Loss::output, "output"}})
NLOHMANN_JSON_SERIALIZE_ENUM(TrainingOptions::Optimizer, {{TrainingOptions::Optimizer::adamw, "adamw"},
                                                          {TrainingOptions::Optimizer::sgd, "sgd"},
                                                          {TrainingOptions::Optimizer::adam, "adam"},
                                                          {TrainingOptions::Optimizer::nesterov, "nesterov"}})
NLOHMANN_JSON_SERIALIZE_ENUM(TrainingOptions::Decay, {{TrainingOptions::Decay::none, "none"},
                                                      {TrainingOptions::Decay::cosine, "cosine"},
                                                      {TrainingOptions::Decay::linear, "linear"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Quantization, {{Quantization::none, nullptr},
                                            {Quantization::int8, "int8"},
                                            {Quantization::int4, "int4"}})

namespace pipeline {
namespace {

using Json = nlohmann::json;

/// Names each setting once, by its flag.
void for_each_setting(auto& onnx, auto& options, auto& training, const auto& visit) {
  visit("loss", training.loss);
  visit("outputs", training.output);
  visit("labels", training.labels);
  visit("shift-labels", training.shift_labels);
  visit("class-axis", training.class_axis);
  visit("whole", options.whole);
  visit("trainable", training.trainable);
  visit("freeze", training.freeze);
  visit("padding-row", training.padding_rows);
  visit("tie-copies", onnx.tie_copies);
  visit("tie", onnx.tie);
  visit("untie", onnx.untie);
  visit("optimizer", training.optimizer);
  visit("momentum", training.momentum);
  visit("weight-decay", training.weight_decay);
  visit("clip-norm", training.clip_norm);
  visit("lr", training.learning_rate);
  visit("warmup-steps", training.warmup_steps);
  visit("lr-decay", training.learning_rate_decay);
  visit("batch-size", training.batch_size);
  visit("steps", training.steps);
  visit("epochs", training.epochs);
  visit("shuffle", training.shuffle);
  visit("seed", training.seed);
  visit("trim", training.trim);
  visit("checkpoint-every", training.checkpoints.every);
  visit("checkpoint-minutes", training.checkpoints.minutes);
  visit("keep", training.checkpoints.keep);
  visit("keep-best", training.checkpoints.keep_best);
  visit("label-smoothing", training.label_smoothing);
  visit("betas", training.betas);
  visit("eps", training.epsilon);
  visit("no-decay", training.no_decay);
  visit("group", training.groups);
  visit("lora-rank", onnx.lora.rank);
  visit("lora-alpha", onnx.lora.alpha);
  visit("lora-targets", onnx.lora.targets);
  visit("lora-dropout", onnx.lora.dropout);
  visit("adapter", onnx.adapter);
  visit("quantize", onnx.quantize);
}

void for_each_setting(auto& group, const auto& visit) {
  visit("patterns", group.patterns);
  visit("lr", group.learning_rate);
  visit("weight-decay", group.weight_decay);
  visit("momentum", group.momentum);
  visit("betas", group.betas);
  visit("eps", group.epsilon);
}

template <class T>
Json to_setting(const T& value) {
  return value;
}

template <class T>
Json to_setting(const std::optional<T>& value) {
  return value ? Json(*value) : Json{};
}

Json to_setting(const std::vector<PaddingRow>& rows) {
  Json list = Json::array();
  for (const auto& [pattern, row] : rows) list.push_back(Json::array({pattern, to_setting(row)}));
  return list;
}

Json to_setting(const std::vector<ParameterGroup>& groups) {
  Json list = Json::array();
  for (const ParameterGroup& group : groups) {
    Json& entry = list.emplace_back();
    for_each_setting(group, [&](const char* name, const auto& value) { entry[name] = to_setting(value); });
  }
  return list;
}

template <class T>
void from_setting(const Json& json, T& value) {
  json.get_to(value);
}

template <class T>
void from_setting(const Json& json, std::optional<T>& value) {
  value = json.is_null() ? std::nullopt : std::optional{json.get<T>()};
}

void from_setting(const Json& json, std::vector<PaddingRow>& rows) {
  rows.clear();
  for (const Json& pair : json) {
    PaddingRow& row = rows.emplace_back();
    from_setting(pair.at(0), row.pattern);
    from_setting(pair.at(1), row.row);
  }
}

void from_setting(const Json& json, std::vector<ParameterGroup>& groups) {
  groups.clear();
  for (const Json& entry : json)
    for_each_setting(groups.emplace_back(),
                     [&](const char* name, auto& value) { from_setting(entry.at(name), value); });
}

/// What cannot be read is left out, for the job to say why.
JobSettings stored_settings(const PipelineOptions& options, const CheckpointOptions& checkpoints) {
  const std::optional<JobState> state =
      checkpoints.resume ? latest_state_in(checkpoints.folder) : std::nullopt;
  JobSettings settings = state ? settings_of(*state) : JobSettings{};
  if (state) settings["precision"] = to_string(state->precision);
  if (options.planning.plan.empty()) return settings;
  if (const auto precision = precision_of_plan(options.planning.plan))
    settings["precision"] = to_string(*precision);
  return settings;
}

}  // namespace

JobSettings settings_of(const TrainingConfig& config) {
  JobSettings settings;
  for_each_setting(config.onnx, config.pipeline, config.training, [&](const char* name, const auto& value) {
    settings[name] = to_setting(value).dump(-1, ' ', false, Json::error_handler_t::replace);
  });
  return settings;
}

JobSettings settings_of(const JobState& state) {
  if (state.knows_its_job()) return state.settings;
  return {{"optimizer", Json(state.optimizer).dump()},
          {"batch-size", Json(state.order.batch_size).dump()},
          {"shuffle", Json(state.order.shuffle).dump()},
          {"seed", Json(state.order.seed).dump()}};
}

}  // namespace pipeline

void recall_settings(OnnxOptions& onnx, PipelineOptions& options, TrainingOptions& training) {
  const pipeline::JobSettings settings = pipeline::Membership::from_rank_zero(
      options.ranks, [&] { return pipeline::stored_settings(options, training.checkpoints); });
  pipeline::for_each_setting(onnx, options, training, [&](const char* name, auto& value) {
    const auto found = settings.find(name);
    try {
      if (found != settings.end()) pipeline::from_setting(pipeline::Json::parse(found->second), value);
    } catch (const pipeline::Json::exception&) {
      refuse("the checkpoint's --{} cannot be {}", name, printable(found->second));
    }
  });
  if (settings.contains("precision")) options.precision = parse_precision(settings.at("precision"));
  // The job has begun, so its labels were meant as they are.
  training.allow_unshifted_labels |= settings.contains("shift-labels");
}

}  // namespace troupe
