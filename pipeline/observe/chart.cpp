#include "pipeline/observe/chart.h"

#include <ranges>

#include "base/lists.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/observe/usage.h"

namespace troupe::pipeline {
namespace {

constexpr std::size_t served_spans_max = 40'000;

Interval extent_of(std::span<const Span* const> spans) {
  Interval extent = spans.front()->interval;
  for (const Span* span : spans)
    extent = {std::min(extent.start, span->interval.start), std::max(extent.end, span->interval.end)};
  return extent;
}

std::vector<const Span*> median_step(const std::vector<const Span*>& spans) {
  std::map<const TraceContext*, std::vector<const Span*>> by_step;
  std::size_t whole = 0;
  for (const Span* span : spans) {
    if (span->trace_context->kind != TraceContext::Kind::step) continue;
    by_step[span->trace_context.get()].push_back(span);
    whole = std::max(whole, by_step[span->trace_context.get()].size());
  }
  std::multimap<std::chrono::steady_clock::duration, const TraceContext*> by_length;
  for (const auto& [step, own] : by_step) {
    // A device may fetch its inputs long before the step's turn comes.
    std::vector<const Span*> actions;
    std::ranges::copy_if(own, std::back_inserter(actions),
                         [](const Span* span) { return span->kind == Command::Kind::run; });
    if (own.size() == whole) by_length.emplace(extent_of(actions).end - extent_of(actions).start, step);
  }
  if (by_length.empty()) return {};
  return by_step[std::next(by_length.begin(), (std::ssize(by_length) - 1) / 2)->second];
}

bool is_update(const Program& program) { return program.tasks.empty() || !program.tasks.front().pass; }

}  // namespace

double Chart::Row::busy() const {
  double total = 0;
  for (const Bar& bar : bars) total += bar.end - bar.start;
  return total;
}

double Chart::length() const {
  double end = 0;
  for (const Row& row : rows) end = std::max(end, row.bars.empty() ? 0 : row.bars.back().end);
  return end;
}

Costs Chart::mean_costs(int stage_count) const {
  Costs costs{.stages = std::vector<StageCosts>(stage_count, {0, 0, 0})};
  std::vector<double> counts(stage_count);
  for (const Row& row : rows) {
    for (const Bar& bar : row.bars) counts[bar.stage] += bar.pass == Pass::forward ? 1 : 0;
    for (const Bar& bar : row.bars) {
      StageCosts& stage = costs.stages[bar.stage];
      const double share =
          (bar.end - bar.start) / std::max(counts[bar.stage], 1.0) / (bar.pass == Pass::backward ? 2 : 1);
      if (bar.pass == Pass::forward) stage.forward += share;
      if (bar.pass == Pass::input_gradient || bar.pass == Pass::backward) stage.input_gradient += share;
      if (bar.pass == Pass::weight_gradient || bar.pass == Pass::backward) stage.weight_gradient += share;
    }
  }
  return costs;
}

std::vector<std::string> device_names(const Plan& plan) {
  std::vector<std::string> names;
  std::map<int, int> entries;
  for (const Device& device : plan.devices) {
    if (device.kind == DeviceKind::host) {
      names.push_back(fmt::format("cpu {}", names.size()));
    } else {
      const int entry = ++entries[device.ordinal];
      names.push_back(to_string(device) + (entry > 1 ? fmt::format(" ({})", entry) : ""));
    }
  }
  return names;
}

std::vector<const Span*> typical_spans(const Recording& recording) {
  std::vector<const Span*> spans;
  for (const Span& span : recording.spans() | std::views::reverse) {
    if (span.plan != recording.spans().back().plan) break;
    spans.push_back(&span);
  }
  std::ranges::reverse(spans);
  if (std::vector<const Span*> step = median_step(spans); !step.empty()) return step;
  if (spans.size() > served_spans_max) spans.erase(spans.begin(), spans.end() - served_spans_max);
  return spans;
}

Chart measured_chart(std::span<const Span* const> spans) {
  const Plan& plan = *spans.front()->plan;
  auto zero = extent_of(spans).end;
  for (const Span* span : spans) {
    if (span->kind == Command::Kind::run) zero = std::min(zero, span->interval.start);
  }
  const auto seconds = [&](auto time) {
    return std::chrono::duration<double>{std::max(time, zero) - zero}.count();
  };
  Chart chart{std::vector<Chart::Row>(plan.devices.size())};
  for (const Span* span : spans) {
    if (span->kind != Command::Kind::run) continue;
    const TraceContext& context = *span->trace_context;
    chart.rows[plan.rank_of(span->stage())].bars.push_back(
        {span->stage(), span->task().pass, context.generates() ? context.number : span->micro_batch,
         seconds(span->interval.start), seconds(span->interval.end), context.kind});
  }
  for (auto row = chart.rows.begin(); const std::vector<Level>& levels : memory_in_use(spans)) {
    for (const auto& [time, held] : levels) row->memory.emplace_back(seconds(time), held.total().count());
    ++row;
  }
  return chart;
}

Chart predicted_chart(const Plan& plan, std::span<const SharedProgram> programs) {
  const SharedProgram update = is_update(*programs.back()) ? programs.back() : nullptr;
  const Schedule schedule = update ? plan.schedule : inference_schedule(plan, programs);
  const Costs costs = costs_of(programs.first(programs.size() - (update ? 1 : 0)), plan);
  const Timeline timeline = simulate(schedule, costs);

  const auto shared_plan = std::make_shared<const Plan>(plan);
  const auto context = std::make_shared<const TraceContext>();
  std::deque<Span> spans;
  const auto add = [&](const SharedProgram& program, int task, int micro_batch, double start,
                       double seconds) {
    const auto time = [](double since) {
      using Clock = std::chrono::steady_clock;
      return Clock::time_point{std::chrono::round<Clock::duration>(std::chrono::duration<double>{since})};
    };
    spans.push_back({context,
                     shared_plan,
                     program,
                     Command::Kind::run,
                     task,
                     micro_batch,
                     {time(start), time(start + seconds)}});
    return start + seconds;
  };
  std::vector<double> ends(plan.devices.size());
  for (const TimedAction& timed : timeline.actions | std::views::join) {
    const auto [stage, pass, micro_batch] = timed.action;
    const SharedProgram& program = programs[micro_batch];
    double& end = ends[plan.rank_of(stage)] = timed.start;
    const Speed speed = plan.speed_of(stage);
    for (const int task : program->tasks_of(stage, pass))
      end = add(program, task, micro_batch, end,
                speed.seconds(program->tasks[task].cost) + speed.launch_seconds);
  }
  for (int index = 0; update && index < std::ssize(update->tasks); ++index) {
    const Task& task = update->tasks[index];
    double& end = ends[plan.rank_of(task.stage)];
    end = add(update, index, 0, end, plan.speed_of(task.stage).seconds(task.cost));
  }
  const auto addresses = transformed(spans, [](const Span& span) { return &span; });
  return measured_chart(addresses);
}

Chart simulated_chart(const Timeline& timeline, const Costs& costs) {
  Chart chart;
  for (const std::vector<TimedAction>& actions : timeline.actions) {
    Chart::Row& row = chart.rows.emplace_back();
    row.memory.emplace_back(0, 0);
    for (const auto& [action, start, end] : actions) {
      row.bars.push_back({action.stage, action.pass, action.micro_batch, start, end});
      const double held = row.memory.back().second + costs.stages[action.stage].growth_of(action.pass);
      row.memory.emplace_back(action.pass == Pass::forward ? start : end, held);
    }
  }
  return chart;
}

}  // namespace troupe::pipeline
