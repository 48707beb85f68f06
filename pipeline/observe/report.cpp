#include "pipeline/observe/report.h"

#include <fmt/ranges.h>

#include "pipeline/plan/json_file.h"

namespace troupe::pipeline {
namespace {

std::string_view name_of(Rebalance::Reason reason) {
  constexpr std::array names{"capacity", "devices", "shape", "slowdown", "device_lost"};
  return names.at(static_cast<std::size_t>(reason));
}

}  // namespace

Report::Report(const graph::Model& described, Fit planned, const std::set<StateTensor>& state,
               std::int64_t micro_batch_count)
    : model(&described),
      fit(std::move(planned)),
      micro_batches(micro_batch_count),
      weight_bytes(fit.plan.stage_count()) {
  for (const StateTensor& tensor : state) {
    if (tensor.key.kind == StateKey::Kind::weight) weight_bytes[tensor.stage] += tensor.type.bytes();
  }
}

Report::Report(const graph::Model& described, Fit closest)
    : model(&described), fit(std::move(closest)), micro_batches(fit.plan.schedule.micro_batch_count) {
  if (fit.plan.schedule.has_backward()) training = Training{};
}

void Report::measure(double seconds, std::span<const StageReport> stages, std::vector<Rebalance> rebalances) {
  const std::size_t device_count = fit.plan.devices.size();
  measured = {seconds,
              std::vector<Bytes>(device_count),
              std::vector<double>(device_count),
              std::move(rebalances),
              seconds,
              std::vector<kernels::CallCounts>(device_count)};
  if (!measured->rebalances.empty()) {
    const std::chrono::duration<double> since =
        std::chrono::steady_clock::now() - measured->rebalances.back().ended;
    measured->last_plan_seconds = std::min(seconds, since.count());
  }
  for (const StageReport& stage : stages) {
    const int rank = fit.plan.rank_of(stage.stage);
    measured->peak_bytes[rank] = stage.device_peak.total();
    measured->busy_seconds[rank] += std::chrono::duration<double>{stage.busy}.count();
    measured->calls[rank] += stage.calls;
  }
}

std::span<const graph::ModelNode> Report::nodes_of(const Plan& plan, int stage) const {
  return std::span{model->nodes}
      .first(plan.end_of(stage, model->nodes.size()))
      .subspan(plan.stages[stage].first_node);
}

std::vector<std::string> Report::modules_of(const Plan& plan, int stage) const {
  std::vector<std::string> paths;
  for (const graph::ModelNode& node : nodes_of(plan, stage)) {
    if (!node.module_path.empty() && (paths.empty() || paths.back() != node.module_path))
      paths.push_back(node.module_path);
  }
  return paths;
}

std::string describe(const Rebalance& rebalance, std::string_view unit) {
  if (!rebalance.lost.empty())
    return fmt::format("Lost {}, and went on from {} {} after {:.3g} s.", fmt::join(rebalance.lost, " and "),
                       unit, rebalance.step, rebalance.pause.count());
  return fmt::format("Rebalanced ({}) at {} {}: moved {} in a pause of {:.3g} s.", name_of(rebalance.reason),
                     unit, rebalance.step, to_string(rebalance.moved), rebalance.pause.count());
}

std::string to_json(const Report& report) {
  using Json = nlohmann::ordered_json;
  const Plan& plan = report.fit.plan;
  Json json{{"format", 1}};
  if (report.training) json["schedule"] = plan.schedule.name;
  json["micro_batches"] = report.micro_batches;
  json["replicas"] = plan.replica_count();
  json["fits"] = report.fit.fits();
  if (report.measured) json["seconds"] = report.measured->seconds;
  json["predicted_step_seconds"] = report.fit.seconds;
  for (std::size_t rank = 0; rank < plan.devices.size(); ++rank) {
    Json& device = json["devices"][rank] = {{"name", to_string(plan.devices[rank])},
                                            {"capacity_bytes", plan.devices[rank].capacity->count()},
                                            {"planned_bytes", report.fit.memory[rank].total().count()}};
    for (const memory::Use use : memory::all_uses) {
      std::string key = to_string(use);
      std::ranges::replace(key, ' ', '_');
      device["planned_bytes_by_use"][key] = report.fit.memory[rank][use].count();
    }
    if (!report.generation) device["predicted_bubble"] = report.fit.bubble(static_cast<int>(rank));
    if (!report.measured) continue;
    device["peak_bytes"] = report.measured->peak_bytes[rank].count();
    device["busy_fraction"] =
        std::min(1.0, report.measured->busy_seconds[rank] / report.measured->last_plan_seconds);
    if (plan.devices[rank].kind != DeviceKind::cuda) continue;
    for (std::size_t kind = 0; const auto& [vendor, plain] : report.measured->calls[rank].by_kind)
      device["calls"][kernels::CallCounts::kinds[kind++]] = {{"vendor", vendor}, {"plain", plain}};
  }
  for (int index = 0; index < plan.stage_count(); ++index) {
    Json& stage = json["stages"][index] = {{"device", plan.rank_of(index)},
                                           {"replica", plan.schedule.replica_of(index)},
                                           {"nodes", Json::array()},
                                           {"modules", report.modules_of(plan, index)}};
    if (!report.weight_bytes.empty()) stage["weight_bytes"] = report.weight_bytes[index].count();
    for (const graph::ModelNode& node : report.nodes_of(plan, index)) stage["nodes"].push_back(node.name);
    if (report.training) stage["recompute"] = to_string(plan.stages[index].recomputation);
  }
  if (report.training) json["trainable"] = report.training->trainable;
  if (report.training && report.measured) {
    json["first_step"] = report.training->first_step;
    json["losses"] = report.training->losses;
    json["step_seconds"] = report.training->step_seconds;
    for (const auto& [step, evaluation] : report.training->evaluations) {
      Json& entry = json["evaluations"].emplace_back(Json{{"step", step}, {"loss", evaluation.loss}});
      if (evaluation.accuracy) entry["accuracy"] = *evaluation.accuracy;
      if (evaluation.perplexity) entry["perplexity"] = *evaluation.perplexity;
    }
    if (report.training->skipped_steps) json["skipped_steps"] = *report.training->skipped_steps;
  }
  if (report.generation) {
    json["max_context"] = report.generation->context;
    json["cache_tokens"] = report.generation->cache_tokens;
  }
  if (report.generation && report.measured) {
    const TokenCounts& counts = report.generation->counts;
    json["prompt_tokens"] = counts.prompt_tokens;
    json["generated_tokens"] = counts.generated_tokens;
    json["cached_prompt_tokens"] = counts.cached_prompt_tokens;
    json["preemptions"] = counts.preemptions;
    json["first_token_seconds"] = report.generation->first_token_seconds;
  }
  if (report.measured) {
    Json& rebalances = json["rebalances"] = Json::array();
    for (const Rebalance& rebalance : report.measured->rebalances) {
      rebalances.push_back({{"step", rebalance.step},
                            {"reason", name_of(rebalance.reason)},
                            {"moved_bytes", rebalance.moved.count()},
                            {"pause_seconds", rebalance.pause.count()}});
      if (!rebalance.lost.empty()) rebalances.back()["lost"] = rebalance.lost;
    }
  }
  return json_file::dump(json, 1) + "\n";
}

}  // namespace troupe::pipeline
