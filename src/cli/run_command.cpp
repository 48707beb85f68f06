#include "base/text.h"
#include "cli/commands.h"
#include "cli/data.h"
#include "cli/launch.h"
#include "cli/planning_files.h"
#include "cli/progress.h"
#include "cli/report_file.h"
#include "cli/settings.h"
#include "graph/onnx/onnx.h"
#include "io/tensor_writer.h"
#include "pipeline/report/observation_files.h"
#include "pipeline/run/devices_file.h"
#include "pipeline/run/server.h"

namespace troupe::cli {

Status run_inference(const PipelineFlags& flags, const std::string& output_path, pipeline::Company* company) {
  files_of(flags, nullptr).writes("--output", output_path).check();
  pipeline::DevicesFile devices_file{flags.devices.file, flags.devices.threads};
  PipelineOptions options = options_of(flags);
  const std::shared_ptr<const graph::Model> model = graph::load_onnx(flags.model);
  io::check_output_path(output_path, (flags.outputs.empty() ? model->outputs : flags.outputs).size());
  const Data data{*model, flags.data, flags};
  ReportFile report_file{flags.report};
  pipeline::ObservationFiles observation_files{flags.observation, flags.model};
  PlanningFiles planning{flags, *model};
  pipeline::Guidance guidance = planning.guide(options);

  // These outlive the server, whose threads use them until it is gone.
  std::optional<io::TensorWriter> writer;
  std::optional<ProgressBar> bar;
  std::promise<void> done;
  pipeline::Server server{model, std::move(options), actors::threads(), std::move(guidance),
                          peers_for(*model, flags, company)};
  std::shared_ptr<const pipeline::Route> route;
  data.explaining([&] { route = server.prepare(data.tensors()); });
  planning.write(server.fit().plan, *route, *server.deployment());
  const auto report_now = [&] { return pipeline::Report{*model, server.fit(), server.state(), *route}; };
  if (!flags.quiet) fmt::print(stderr, "{}\n", plan_table(report_now()));

  bar.emplace(flags.quiet);
  std::future<void> finished = done.get_future();
  const auto start = std::chrono::steady_clock::now();
  server.submit(
      {.inputs = data.tensors(),
       .open_outputs =
           [&](const io::TensorTypes& types) {
             writer.emplace(output_path, types);
             pipeline::OutputSinks sinks;
             for (const auto& [name, type] : types) sinks[name] = writer->sink(name);
             return sinks;
           },
       .done = [&](const std::exception_ptr& error) { error ? done.set_exception(error) : done.set_value(); },
       .progress = [&](std::int64_t through,
                       std::int64_t count) { bar->show(through, count, "micro-batch"); }});
  while (finished.wait_for(std::chrono::milliseconds{20}) != std::future_status::ready) {
    devices_file.look([&](std::vector<Device> devices) { server.set_devices(std::move(devices)); });
    server.review();
  }
  try {
    finished.get();
  } catch (const Error&) {
    observation_files.salvage(*model, server.observer().recording());
    throw;
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  writer->commit();
  bar.reset();
  const std::vector<pipeline::StageReport> stages = server.drain();
  pipeline::Report report = report_now();
  report.measure(seconds.count(), stages, server.statistics().rebalances);
  for (const pipeline::Rebalance& rebalance : report.measured->rebalances) {
    if (!flags.quiet) fmt::print(stderr, "{}\n", describe(rebalance, "micro-batch"));
  }
  report_file.write(report);
  observation_files.write(report, server.observer().recording());
  for (const pipeline::Division::Output& output : route->division.outputs) {
    fmt::print("{}  {}\n", printable(output.name), to_string(output.type));
  }
  fmt::print("Wrote {} after {:.3g} s.\n", printable(output_path), seconds.count());
  return Status::done;
}

}  // namespace troupe::cli
