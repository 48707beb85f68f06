#include "pipeline/train/job_settings.h"

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

using Json = nlohmann::json;
using Rule = kernels::Update::Rule;

/// Names each setting once, by its flag.
template <class AnyRecipe, class Visit>
void for_each_setting(AnyRecipe& recipe, Visit visit) {
  visit("loss", recipe.loss);
  visit("outputs", recipe.output);
  visit("labels", recipe.labels);
  visit("shift-labels", recipe.shift_labels);
  visit("class-axis", recipe.class_axis);
  visit("whole", recipe.whole);
  visit("trainable", recipe.trainable.train);
  visit("freeze", recipe.trainable.freeze);
  visit("padding-row", recipe.padding);
  visit("tie-copies", recipe.loading.tie_copies);
  visit("tie", recipe.loading.tie);
  visit("untie", recipe.loading.untie);
  visit("optimizer", recipe.choices.optimizer.rule.rule);
  visit("momentum", recipe.choices.optimizer.rule.momentum);
  visit("weight-decay", recipe.choices.optimizer.rule.weight_decay);
  visit("clip-norm", recipe.choices.optimizer.clip_norm);
  visit("lr", recipe.learning_rate.peak);
  visit("warmup-steps", recipe.learning_rate.warmup_steps);
  visit("lr-decay", recipe.learning_rate.decay);
  visit("batch-size", recipe.choices.batch_size);
  visit("steps", recipe.steps);
  visit("epochs", recipe.epochs);
  visit("shuffle", recipe.shuffle);
  visit("seed", recipe.seed);
  if (!recipe.checkpoints) return;
  visit("checkpoint-every", recipe.checkpoints->every);
  visit("checkpoint-minutes", recipe.checkpoints->minutes);
  visit("keep", recipe.checkpoints->keep);
}

/// Flags that give a setting of another name.
constexpr std::array<std::pair<const char*, const char*>, 5> other_spellings{
    {{"epochs", "steps"},
     {"steps", "epochs"},
     {"no-shuffle", "shuffle"},
     {"no-shift-labels", "shift-labels"},
     {"no-tie", "tie-copies"}}};

template <class T>
Json to_setting(const T& value) {
  return value;
}
Json to_setting(Rule rule) { return rule == Rule::adamw ? "adamw" : "sgd"; }
Json to_setting(LearningRate::Decay decay) {
  return decay == LearningRate::Decay::cosine ? "cosine" : "none";
}
Json to_setting(const graph::Loss& loss) { return name_of(loss); }

template <class T>
Json to_setting(const std::optional<T>& value) {
  return value ? to_setting(*value) : Json{};
}

Json to_setting(const std::vector<graph::PaddingChoice>& choices) {
  Json list = Json::array();
  for (const auto& [pattern, row] : choices) list.push_back(Json::array({pattern, to_setting(row)}));
  return list;
}

template <class T>
void from_setting(const Json& json, T& value) {
  json.get_to(value);
}
void from_setting(const Json& json, Rule& rule) { rule = json == "adamw" ? Rule::adamw : Rule::sgd; }
void from_setting(const Json& json, LearningRate::Decay& decay) {
  decay = json == "cosine" ? LearningRate::Decay::cosine : LearningRate::Decay::none;
}
void from_setting(const Json& json, graph::Loss& loss) { loss = parse_loss(json.get<std::string>()); }

template <class T>
void from_setting(const Json& json, std::optional<T>& value) {
  value.reset();
  if (!json.is_null()) from_setting(json, value.emplace());
}

void from_setting(const Json& json, std::vector<graph::PaddingChoice>& choices) {
  choices.clear();
  for (const Json& pair : json) {
    graph::PaddingChoice& choice = choices.emplace_back();
    from_setting(pair.at(0), choice.pattern);
    from_setting(pair.at(1), choice.row);
  }
}

}  // namespace

JobSettings settings_of(const Recipe& recipe) {
  JobSettings settings;
  for_each_setting(recipe, [&](const char* name, const auto& value) {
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

JobSettings kept_settings(const std::filesystem::path& folder, const std::set<std::string>& given) {
  const std::optional<JobState> state = latest_state_in(folder);
  if (!state) return {};
  JobSettings settings = settings_of(*state);
  // Its default depends on the optimizer, which may be a kept one.
  settings.try_emplace(
      "weight-decay",
      Json(default_weight_decay(state->optimizer == "adamw" ? Rule::adamw : Rule::sgd)).dump());
  for (const std::string& name : given) settings.erase(name);
  for (const auto& [flag, name] : other_spellings) {
    if (given.contains(flag)) settings.erase(name);
  }
  return settings;
}

void apply_settings(const JobSettings& settings, Recipe& recipe) {
  for_each_setting(recipe, [&](const char* name, auto& value) {
    const auto found = settings.find(name);
    try {
      if (found != settings.end()) from_setting(Json::parse(found->second), value);
    } catch (const Json::exception&) {
      refuse("the checkpoint's --{} cannot be {}", name, printable(found->second));
    }
  });
}

}  // namespace troupe::pipeline
