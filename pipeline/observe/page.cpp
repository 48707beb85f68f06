// Gathers what page/page.js draws.
#include "pipeline/observe/page.h"

#include "base/lists.h"
#include "page_template.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/observe/findings.h"
#include "pipeline/plan/json_file.h"

namespace troupe::pipeline {
namespace {

using PageData = nlohmann::ordered_json;

/// More would be too narrow to see, and slow to draw.
constexpr std::size_t served_micro_batches_max = 1024;

/// A place among the passes of page.js.
int colour_of(const Chart::Bar& bar) {
  constexpr int update = 4;
  if (bar.kind == TraceContext::Kind::prompt) return update + 1;
  if (bar.kind == TraceContext::Kind::decode) return update + 2;
  return bar.pass ? static_cast<int>(*bar.pass) : update;
}

/// Numbers come in flat lists, and times as millionths of the chart's length, to keep a large page small.
PageData chart_data(const Chart& chart) {
  const double length = chart.length();
  const auto tick = [&](double time) { return length > 0 ? std::llround(time / length * 1e6) : 0; };
  PageData data{{"length", length}};
  for (const Chart::Row& row : chart.rows) {
    std::vector<std::int64_t> bars;
    for (const Chart::Bar& bar : row.bars) {
      bars.insert(bars.end(), {tick(bar.start), tick(bar.end), colour_of(bar), bar.stage, bar.micro_batch});
    }
    PageData memory = PageData::array();
    for (const auto& [time, held] : row.memory) {
      memory.push_back(tick(time));
      memory.push_back(held);
    }
    data["rows"].push_back({{"bars", bars}, {"memory", std::move(memory)}});
  }
  return data;
}

PageData findings_data(const Chart& chart, const Schedule& schedule, std::span<const std::string> names) {
  PageData data = PageData::array();
  for (const auto& [share, headline, detail, suggestion] : explain_idleness(chart, schedule, names))
    data.push_back({{"share", share}, {"headline", headline}, {"detail", detail}, {"remedy", suggestion}});
  return data;
}

void add_layout(const Report& report, const Plan& plan, const Chart& chart, PageData& data) {
  const bool is_reported = plan == report.fit.plan;
  for (std::size_t rank = 0; const std::string& name : device_names(plan)) {
    PageData& device = data["devices"][rank] = {
        {"name", name}, {"capacity", plan.devices[rank].capacity.value_or(Bytes{}).count()}};
    if (is_reported) device["reserved"] = report.fit.memory[rank].total().count();
    for (const memory::Use use : memory::all_uses) {
      if (is_reported) device["uses"][to_string(use)] = report.fit.memory[rank][use].count();
    }
    ++rank;
  }
  const Costs costs = chart.mean_costs(plan.stage_count());
  for (int index = 0; index < plan.stage_count(); ++index) {
    const std::span<const graph::ModelNode> nodes = report.nodes_of(plan, index);
    PageData& stage = data["stages"][index] = {{"device", plan.rank_of(index)},
                                               {"nodes", nodes.size()},
                                               {"first", nodes.empty() ? "" : nodes.front().name},
                                               {"last", nodes.empty() ? "" : nodes.back().name},
                                               {"recompute", to_string(plan.stages[index].recomputation)},
                                               {"forward", costs.stages[index].forward},
                                               {"backward", costs.stages[index].time_of(Pass::backward)}};
    if (is_reported && !report.weight_bytes.empty()) stage["weights"] = report.weight_bytes[index].count();
    if (const std::vector<std::string> modules = report.modules_of(plan, index); !modules.empty())
      stage["modules"] = {modules.front(), modules.back()};
  }
}

void add_history(const Report& report, PageData& data) {
  constexpr std::array reasons{"a capacity changed", "the devices changed", "a larger shape came",
                               "a device slowed down", "a device was lost"};
  for (const Rebalance& rebalance :
       report.measured ? report.measured->rebalances : std::vector<Rebalance>{}) {
    data["rebalances"].push_back({{"step", rebalance.step},
                                  {"reason", reasons.at(static_cast<std::size_t>(rebalance.reason))},
                                  {"moved", rebalance.moved.count()},
                                  {"pause", rebalance.pause.count()}});
  }
  if (!report.training || report.training->losses.empty()) return;
  data["training"] = {{"firstStep", report.training->first_step},
                      {"losses", report.training->losses},
                      {"evaluations", transformed(report.training->evaluations, [](const auto& entry) {
                         return std::pair{entry.first, entry.second.loss};
                       })}};
}

/// Those of the micro-batches in turn, and then any update's.
std::vector<SharedProgram> programs_behind(std::span<const Span* const> spans) {
  std::vector<SharedProgram> programs;
  SharedProgram update;
  for (const Span* span : spans) {
    if (span->kind != Command::Kind::run) continue;
    if (!span->task().pass) update = span->program;
    if (span->task().pass == Pass::forward && span->stage() == span->program->first_stage())
      programs.push_back(span->program);
  }
  std::ranges::stable_sort(programs, {}, &Program::first_stage);
  if (update) programs.push_back(update);
  return programs;
}

std::string filled_template(const PageData& data) {
  std::string text;
  // Within a script, only a '<' can start anything that is not text.
  for (const char letter : json_file::dump(data))
    text += letter == '<' ? std::string_view{"\\u003c"} : std::string_view{&letter, 1};
  constexpr std::string_view mark = "\"data goes here\"";
  std::string page{page_template};
  return page.replace(page.find(mark), mark.size(), text);
}

/// It shows the memory and the cuts alone.
std::string page_of_refusal(const Report& report, std::string_view title) {
  const Chart nothing{std::vector<Chart::Row>(report.fit.plan.devices.size())};
  PageData data{{"title", title},
                {"kind", "refusal"},
                {"microBatches", report.micro_batches},
                {"predicted", chart_data(nothing)}};
  add_layout(report, report.fit.plan, nothing, data);
  return filled_template(data);
}

}  // namespace

std::string to_html(const Report& report, const Recording& recording, std::string_view title) {
  if (report.programs.empty()) return page_of_refusal(report, title);
  std::vector<const Span*> spans = typical_spans(recording);
  std::vector<SharedProgram> programs = programs_behind(spans);
  if (programs.empty()) {
    spans.clear();
    programs = report.programs;
    if (!report.training) programs.resize(std::min(programs.size(), served_micro_batches_max));
  }
  const Plan& plan = spans.empty() ? report.fit.plan : *spans.front()->plan;
  const bool trains = report.training.has_value();
  const Schedule schedule = trains ? plan.schedule : inference_schedule(plan, programs);
  const Chart predicted = predicted_chart(plan, programs);
  const Chart shown = spans.empty() ? predicted : measured_chart(spans);

  PageData data{{"title", title},
                {"kind", trains              ? "training"
                         : report.generation ? "generation"
                                             : "inference"},
                {"schedule", trains ? schedule.name : ""},
                {"microBatches", schedule.micro_batch_count},
                {"replicas", plan.replica_count()},
                {"predicted", chart_data(predicted)},
                {"findings", findings_data(shown, schedule, device_names(plan))}};
  if (!spans.empty()) {
    data["measured"] = chart_data(shown);
    if (trains) data["step"] = spans.front()->trace_context->number;
  }
  add_layout(report, plan, shown, data);
  add_history(report, data);
  if (report.generation) {
    data["cacheTokens"] = report.generation->cache_tokens;
    if (report.measured) data["generatedTokens"] = report.generation->counts.generated_tokens;
  }
  return filled_template(data);
}

std::string to_html(const Schedule& schedule, const Costs& costs) {
  const Chart chart = simulated_chart(simulate(schedule, costs), costs);
  PageData data{{"title", schedule.name},
                {"kind", "schedule"},
                {"microBatches", schedule.micro_batch_count},
                {"predicted", chart_data(chart)}};
  std::vector<std::string> names;
  for (int rank = 0; rank < schedule.rank_count(); ++rank)
    data["devices"].push_back({{"name", names.emplace_back(fmt::format("rank {}", rank))}});
  data["findings"] = findings_data(chart, schedule, names);
  return filled_template(data);
}

}  // namespace troupe::pipeline
