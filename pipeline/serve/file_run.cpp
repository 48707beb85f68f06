// One request from files to a file, and the plan and the profile for one.

#include "base/text.h"
#include "io/tensor_writer.h"
#include "memory/devices.h"
#include "model/composed_model.h"
#include "pipeline/job/job_context.h"
#include "pipeline/job/job_data.h"
#include "pipeline/job/plan_advice.h"
#include "pipeline/plan/fit_suggestions.h"
#include "pipeline/serve/server.h"
#include "troupe/pipeline.h"
#include "troupe/planning.h"

namespace troupe {
namespace pipeline {
namespace {

PlannerHints for_one_request(const JobContext& context) {
  PlannerHints hints = context.planner_io.hints();
  hints.serves_once = true;
  return hints;
}

PipelineOptions with_resolved_devices(PipelineOptions options, bool must_exist) {
  options.devices = memory::resolve_devices(std::move(options.devices), must_exist);
  return options;
}

/// Follows the file of devices, and looks for slow ones, until the request has ended.
void await(std::future<void> finished, Server& server, JobContext& context) try {
  while (finished.wait_for(std::chrono::milliseconds{20}) != std::future_status::ready) {
    context.devices_file.look([&](std::vector<Device> devices) { server.set_devices(std::move(devices)); });
    server.review();
  }
  finished.get();
} catch (const Error&) {
  context.observation_files->salvage(*context.model, server.observer().recording());
  throw;
}

RunResult run_to_file(JobContext& context, const JobData& data, const std::filesystem::path& output_file,
                      const RunListener& listener) {
  // These outlive the server, whose threads use them until it is gone.
  std::optional<io::TensorWriter> writer;
  std::shared_ptr<std::promise<void>> done;
  Request request{.inputs = data.tensors(), .progress = listener.progressed};
  request.done = [&](const std::exception_ptr& error) {
    const auto own = std::move(done);  // The next round makes another.
    error ? own->set_exception(error) : own->set_value();
  };
  Server server{context.model, context.options, actors::threads(), for_one_request(context),
                context.membership.peers()};
  RunResult result;
  const auto run = [&](Request round) {
    done = std::make_shared<std::promise<void>>();
    std::future<void> finished = done->get_future();
    const auto start = std::chrono::steady_clock::now();
    server.submit(std::move(round));
    await(std::move(finished), server, context);
    result.seconds += std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
  };
  auto executable = data.explaining([&] { return server.prepare(request.inputs); });
  while (executable->batch_split.is_partial) {
    run(partial_round(request, [&](const Request& rest) {
      request.inputs = rest.inputs;
      rest.done(nullptr);
    }));
    executable = server.prepare(request.inputs);
  }
  for (const BatchSplit::Output& output : executable->batch_split.outputs) {
    if (!output.name.starts_with(modeling::row_count_prefix)) continue;
    refuse("a stage counts the rows of {} as it runs, so they cannot be streamed to a file; use `submit`",
           quote(output.name.substr(modeling::row_count_prefix.size())));
  }
  context.planner_io.write(context.options, server.fit().plan, *executable, *server.deployment());
  if (listener.planned) listener.planned(context.summary_of(server.report()));

  request.open_outputs = [&](const io::TensorTypes& types) {
    writer.emplace(output_file, types);
    OutputSinks sinks;
    for (const auto& [name, type] : types) sinks[name] = writer->sink(name);
    return sinks;
  };
  run(request);
  writer->commit();

  const std::vector<StageReport> stages = server.drain();
  Report report = server.report();
  report.measure(result.seconds, stages, server.statistics().rebalances);
  for (const Rebalance& rebalance : report.measured->rebalances) {
    if (listener.rebalanced) listener.rebalanced(describe(rebalance, "micro-batch"));
  }
  context.observation_files->write(report, server.observer().recording());
  for (const BatchSplit::Output& output : executable->batch_split.outputs)
    result.outputs.emplace_back(output.name, output.type);
  return result;
}

PlanSummary plan_one_request(JobContext& context, const io::StoredTensors& offered) {
  const PipelineOptions options = with_resolved_devices(context.options, false);
  PlannerHints hints = for_one_request(context);
  hints.computed_sizes = graph::ComputedSizes::on_host;
  const io::StoredTensors inputs = suit_to_model(*context.model, offered);
  note_assumptions(*context.model, inputs);
  return plan_with_advice(
      context,
      [&] {
        const ServingPlanner planner{context.model, options, inputs, hints};
        const Executable& executable = planner.latest_executable();
        context.planner_io.write(context.options, planner.plan(), executable, *planner.deployment());
        return Report{*context.model, planner.fit(), planner.deployment()->state, executable};
      },
      {[&](const Fit& closest) {
         return serving_suggestions(context.model, options, inputs, hints, closest);
       },
       [&](int replicas) {
         PipelineOptions changed = options;
         changed.replicas = replicas;
         return ServingPlanner{context.model, changed, inputs, hints}.fit();
       }});
}

}  // namespace
}  // namespace pipeline

RunResult Pipeline::run(const Model& model, const Dataset& inputs, const std::filesystem::path& output_file,
                        const PipelineOptions& options, const RunListener& listener) {
  pipeline::JobContext context{model, options, nullptr,
                               modeling::FileGuard{}.reads(inputs).writes("--output", output_file)};
  const std::vector<std::string>& wanted = context.options.outputs;
  io::check_output_path(output_file, (wanted.empty() ? context.model->outputs : wanted).size());
  return pipeline::run_to_file(context, {*context.model, inputs}, output_file, listener);
}

PlanSummary make_plan(const Model& model, const Dataset& inputs, const PipelineOptions& options) {
  pipeline::JobContext context{model, pipeline::without_ranks(options), nullptr,
                               modeling::FileGuard{}.reads(inputs)};
  pipeline::JobData data{*context.model, inputs};
  return data.explaining([&] {
    data.add_fixed_shapes(*context.model);
    return pipeline::plan_one_request(context, data.tensors());
  });
}

std::string make_profile(const Model& model, const Dataset& inputs, const PipelineOptions& options) {
  const pipeline::JobContext context{model, pipeline::without_ranks(options), nullptr,
                                     modeling::FileGuard{}.reads(inputs)};
  const pipeline::JobData data{*context.model, inputs};
  const auto measure = [&] {
    return pipeline::profile_inference(context.model, pipeline::suit_to_model(*context.model, data.tensors()),
                                       pipeline::with_resolved_devices(context.options, true));
  };
  return write_profile(context, [&] { return data.explaining(measure); });
}

}  // namespace troupe
