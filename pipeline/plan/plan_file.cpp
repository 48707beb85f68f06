#include "pipeline/plan/plan_file.h"

#include <numeric>

#include "pipeline/compile/layout/replicas.h"
#include "pipeline/plan/json_file.h"
#include "pipeline/schedule/csv.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

using json_file::Json;

/// Only a plan with replicas needs the second, so older releases still read the others.
constexpr int plan_format = 2;

/// Whether its name and size say all there is to it.
bool is_published(const Schedule& schedule) {
  const std::vector<Schedule> published =
      generate_for_placement(schedule.rank_of_stage, schedule.micro_batch_count);
  return std::ranges::find(published, schedule) != published.end();
}

/// Plans are edited by hand, and a misspelt cap must not pass for none.
void allow_only(const Json& object, const std::vector<std::string>& keys) {
  if (!object.is_object()) refuse("expected an object with the keys {}", quote_all(keys));
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(keys, key) == 0)
      refuse("the key {} is not one of {}", quote(key), quote_all(keys));
  }
}

Precision precision_in(const Json& json) { return parse_precision(json.value("precision", "model")); }

std::vector<Device> read_devices(const Json& json) {
  std::vector<Device> devices;
  for (const Json& entry : json_file::list(json, "devices")) {
    allow_only(entry, {"name", "capacity_bytes", "threads"});
    const auto name = entry.at("name").get<std::string>();
    const std::vector<Device> named = parse_devices(name);
    if (named.size() > 1) refuse("{} names more than one device", quote(name));
    Device& device = devices.emplace_back(named.front());
    if (entry.contains("capacity_bytes"))
      device.capacity = Bytes(json_file::integer(entry, "capacity_bytes", 1, std::int64_t{1} << 62));
    if (entry.contains("threads"))
      device.threads = static_cast<int>(json_file::integer(entry, "threads", 1, 4096));
  }
  if (devices.empty()) refuse("it has no devices");
  return devices;
}

Schedule read_schedule(const Json& json, const ScheduleSize& size) {
  if (!json.contains("schedule")) {
    if (json.contains("actions")) refuse(R"(it has "actions", but no "schedule" to name them)");
    std::vector<int> ranks(size.ranks);
    std::iota(ranks.begin(), ranks.end(), 0);
    return inference_schedule(ranks, 1);
  }
  auto name = json.at("schedule").get<std::string>();
  if (!json.contains("actions")) return generate_schedule(name, size);
  std::string rows;
  for (const Json& row : json_file::list(json, "actions")) rows += row.get<std::string>() + '\n';
  Schedule schedule = parse_schedule_csv(rows, std::move(name));
  if (schedule.micro_batch_count != size.micro_batches || schedule.rank_count() != size.ranks ||
      !schedule.has_backward())
    refuse("its actions do not train {} on {}", counted(size.micro_batches, "micro-batch", "micro-batches"),
           counted(size.ranks, "device"));
  return schedule;
}

void read_stages(const Json::array_t& entries, const graph::Model& model, Plan& plan) {
  if (std::ssize(entries) != plan.stage_count())
    refuse("it has {}, but its devices hold {}", counted(entries.size(), "stage"), plan.stage_count());
  const std::map<std::string, graph::Origin> nodes = json_file::nodes_by_name(model);
  const bool trains = plan.schedule.has_backward();
  for (const Json& entry : entries) {
    allow_only(entry, {"device", "first_node", "recompute"});
    const auto stage = static_cast<int>(plan.stages.size());
    const Json& name = entry.at("first_node");
    const auto found = nodes.find(json_file::dump(name));
    if (!name.is_null() && found == nodes.end())
      refuse("stage {} starts at {}, but the model has no such node", stage, quote(name.get<std::string>()));
    const auto first = name.is_null() ? static_cast<graph::Origin>(model.nodes.size()) : found->second;
    if (stage == 0 && first != 0)
      refuse("stage 0 must start at the model's first node, {}", quote(model.nodes.front().name));
    if (stage > 0 && first < plan.stages.back().first_node)
      refuse("stage {} starts before stage {}", stage, stage - 1);
    if (entry.at("device") != plan.rank_of(stage))
      refuse("stage {} must be on device {}, by the order of the devices", stage, plan.rank_of(stage));
    plan.stages.push_back(
        {first, trains ? parse_recomputation(entry.value("recompute", "none")) : Recomputation::none});
  }
}

Plan read_pipeline(const Json& json, const graph::Model& model, int micro_batches) {
  Plan plan{read_devices(json)};
  const Json::array_t& stages = json_file::list(json, "stages");
  const auto ranks = static_cast<int>(plan.devices.size());
  plan.schedule = read_schedule(json, {ranks, micro_batches, static_cast<int>(stages.size()) / ranks});
  read_stages(stages, model, plan);
  return plan;
}

int micro_batches_in(const Json& json) {
  return static_cast<int>(json_file::integer(json, "micro_batches", 1, std::numeric_limits<int>::max()));
}

Plan read_replicas(const Json& json, const graph::Model& model) {
  allow_only(json, {"troupe", "format", "node_count", "micro_batches", "precision", "replicas"});
  std::vector<Plan> plans;
  for (const Json& entry : json_file::list(json, "replicas")) {
    allow_only(entry, {"devices", "micro_batches", "schedule", "stages", "actions"});
    plans.push_back(read_pipeline(entry, model, micro_batches_in(entry)));
    if (plans.back().devices.size() != plans.front().devices.size() ||
        plans.back().schedule.has_backward() != plans.front().schedule.has_backward())
      refuse("its replicas must have equally many devices, and all or none a schedule");
  }
  if (plans.empty()) refuse("it has no replicas");
  Plan whole = side_by_side(plans);
  if (whole.schedule.has_backward() && whole.schedule.micro_batch_count != micro_batches_in(json))
    refuse("its replicas have {} micro-batches in all, not {}", whole.schedule.micro_batch_count,
           micro_batches_in(json));
  return whole;
}

void write_pipeline(const SavedPlan& saved, const graph::Model& model, Json& json) {
  const Plan& plan = saved.plan;
  for (const Device& device : plan.devices) {
    Json& entry = json["devices"].emplace_back(Json{{"name", to_string(device)}});
    if (device.capacity) entry["capacity_bytes"] = device.capacity->count();
    if (device.threads > 0) entry["threads"] = device.threads;
  }
  json["micro_batches"] = saved.micro_batches;
  if (saved.precision != Precision::model) json["precision"] = to_string(saved.precision);
  if (saved.trains()) json["schedule"] = plan.schedule.name;
  for (int stage = 0; stage < plan.stage_count(); ++stage) {
    const graph::Origin first = plan.stages[stage].first_node;
    Json& entry = json["stages"].emplace_back(
        Json{{"device", plan.rank_of(stage)},
             {"first_node", first < std::ssize(model.nodes) ? Json(model.nodes[first].name) : Json()}});
    if (saved.trains()) entry["recompute"] = to_string(plan.stages[stage].recomputation);
  }
  if (saved.trains() && !is_published(plan.schedule)) {
    const std::string rows = to_csv(plan.schedule);
    for (const std::string_view row : split(trim(rows), '\n')) json["actions"].push_back(trim(row));
  }
}

}  // namespace

std::string to_json(const SavedPlan& saved, const graph::Model& model) {
  const bool is_replicated = saved.plan.replica_count() > 1;
  Json json{
      {"troupe", "plan"}, {"format", is_replicated ? plan_format : 1}, {"node_count", model.nodes.size()}};
  if (is_replicated) {
    json["micro_batches"] = saved.micro_batches;
    if (saved.precision != Precision::model) json["precision"] = to_string(saved.precision);
    for (const Replica& replica : replicas_of(saved.plan))
      write_pipeline({replica.plan, replica.plan.schedule.micro_batch_count}, model,
                     json["replicas"].emplace_back());
  } else {
    write_pipeline(saved, model, json);
  }
  return json_file::dump(json, 2) + '\n';
}

std::optional<Precision> precision_of_plan(const std::filesystem::path& path) try {
  return json_file::read(path, "plan", plan_format, precision_in);
} catch (const Refusal&) {
  return std::nullopt;
}

SavedPlan read_plan(const std::filesystem::path& path, const graph::Model& model) {
  return json_file::read(path, "plan", plan_format, [&](const Json& json) {
    allow_only(json, {"troupe", "format", "node_count", "devices", "micro_batches", "precision", "schedule",
                      "stages", "actions", "replicas"});
    if (json.at("node_count") != model.nodes.size())
      refuse("it is for a model of {} nodes, and this one has {}",
             printable(json_file::dump(json.at("node_count"))), model.nodes.size());
    const int micro_batches = micro_batches_in(json);
    return SavedPlan{
        json.contains("replicas") ? read_replicas(json, model) : read_pipeline(json, model, micro_batches),
        micro_batches, precision_in(json)};
  });
}

}  // namespace troupe::pipeline
