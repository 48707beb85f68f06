#include "commands.h"

#include <fmt/ranges.h>

#include "progress.h"
#include "stop_signals.h"
#include "troupe/text.h"

namespace troupe::cli {
namespace {

Model model_of(const Arguments& arguments) {
  OnnxOptions options = arguments.onnx;
  options.inference_only = !arguments.trains;
  return Model{arguments.model, options};
}

std::string in_steps(std::size_t count) { return fmt::format("{} step{}", count, count == 1 ? "" : "s"); }

FitOptions fit_options_of(const Arguments& arguments) {
  FitOptions options{.save = arguments.save, .save_adapter = arguments.save_adapter, .should_stop = [] {
                       return StopSignals::received.load();
                     }};
  if (!arguments.no_save) options.fallback_save = arguments.model.stem() += ".trained.onnx";
  if (!arguments.evaluation_files.empty())
    options.evaluation = {.files = arguments.evaluation_files, .scalars = arguments.data.scalars};
  return options;
}

}  // namespace

Status run_command(const Arguments& arguments) {
  ProgressBar bar{arguments.quiet};
  const RunResult result =
      Pipeline::run(model_of(arguments), arguments.data, arguments.output, arguments.pipeline,
                    {.planned = [&](const PlanSummary& plan) { bar.begin(plan.notes + plan.text); },
                     .progressed = [&](std::int64_t finished,
                                       std::int64_t count) { bar.show(finished, count, "micro-batch"); },
                     .rebalanced = [&](const std::string& line) { bar.note(line); }});
  bar.clear();
  for (const auto& [name, type] : result.outputs) fmt::print("{}  {}\n", printable(name), to_string(type));
  fmt::print("Wrote {} after {:.3g} s.\n", printable(arguments.output.string()), result.seconds);
  return Status::done;
}

Status generate_command(const Arguments& arguments) {
  ProgressBar bar{arguments.quiet};
  const GenerationResult result = Generator::run(
      model_of(arguments), arguments.data, arguments.output, arguments.generation, arguments.pipeline,
      arguments.generator,
      {.planned = [&](const PlanSummary& plan) { bar.begin(plan.notes + plan.text); },
       .progressed = [&](std::int64_t finished, std::int64_t count) { bar.show(finished, count, "row"); },
       .rebalanced = [&](const std::string& line) { bar.note(line); }});
  bar.clear();
  fmt::print("Wrote {} after {:.3g} s: {} new tokens from {} in the prompts, at {:.4g} a second.\n",
             printable(arguments.output.string()), result.seconds, result.generated_tokens,
             result.prompt_tokens, static_cast<double>(result.generated_tokens) / result.seconds);
  return Status::done;
}

Status train_command(const Arguments& arguments) {
  Trainer trainer{model_of(arguments), arguments.pipeline, arguments.training};
  ProgressBar bar{arguments.quiet, trainer.steps_done()};
  std::optional<StopSignals> signals;
  FitOptions options = fit_options_of(arguments);
  options.planned = [&](const PlanSummary& plan) {
    bar.note(plan.notes + plan.text);
    if (trainer.steps_done() > 0) bar.note(fmt::format("Resuming after {}.", in_steps(trainer.steps_done())));
  };
  options.loaded = [&] {
    signals.emplace();
    bar.start();
  };
  options.stepped = [&](const FitOptions::Step& step) {
    bar.show(step.number + 1, step.count, "step",
             fmt::format("loss {:.4f}  {:.4g} rows/s", step.loss, step.rows_per_second));
  };
  options.rebalanced = [&](const std::string& line) { bar.note(line); };
  options.checkpointed = [&](const std::filesystem::path& path) {
    bar.note("Wrote the checkpoint " + printable(path.string()));
  };
  options.evaluated = [&](const Evaluation& evaluation) {
    bar.clear();
    fmt::print("Evaluation after {}: loss {:.6f}{}{}\n", in_steps(trainer.steps_done()), evaluation.loss,
               evaluation.accuracy ? fmt::format(", accuracy {:.2f}%", 100 * *evaluation.accuracy) : "",
               evaluation.perplexity ? fmt::format(", perplexity {:.5g}", *evaluation.perplexity) : "");
  };
  options.saved = [&](const std::filesystem::path& path) {
    bar.clear();
    fmt::print("Saved {} after {}.\n", printable(path.string()), in_steps(trainer.steps_done()));
  };
  const FitResult result = trainer.fit(arguments.data, options);
  bar.clear();
  signals.reset();

  if (!result.losses.empty()) {
    fmt::print("Trained {} in {:.3g} s; the loss went from {:.6f} to {:.6f}.\n",
               in_steps(result.losses.size()), result.seconds, result.losses.front(), result.losses.back());
  } else if (trainer.steps_done() > 0) {
    fmt::print("Trained no further: {} are done already; --steps or --epochs gives the total.\n",
               in_steps(trainer.steps_done()));
  }
  trainer.close();
  if (result.is_finished) return Status::done;
  fmt::print(stderr, "Stopped after {} of {} steps.\n", trainer.steps_done(), result.step_count);
  return Status::stopped;
}

void follow_command(const Arguments& arguments) {
  const Model model = model_of(arguments);
  if (arguments.generates) return Generator::follow(model, arguments.pipeline);
  if (!arguments.trains) return Pipeline::follow(model, arguments.pipeline);
  const StopSignals signals;
  Trainer::follow(model, arguments.pipeline, arguments.training, [] { return StopSignals::received.load(); });
}

Status plan_command(const Arguments& arguments) {
  const Model model = model_of(arguments);
  const PlanSummary plan = arguments.generates ? make_plan(model, arguments.pipeline, arguments.generator)
                           : arguments.trains
                               ? make_plan(model, arguments.data, arguments.pipeline, arguments.training)
                               : make_plan(model, arguments.data, arguments.pipeline);
  if (!arguments.quiet) fmt::print(stderr, "{}", plan.notes);
  fmt::print("{}", plan.text);
  return Status::done;
}

Status profile_command(const Arguments& arguments) {
  const Model model = model_of(arguments);
  const std::string tables = arguments.trains
                                 ? make_profile(model, arguments.data, arguments.pipeline, arguments.training)
                                 : make_profile(model, arguments.data, arguments.pipeline);
  if (!arguments.quiet) fmt::print("{}", tables);
  return Status::done;
}

Status inspect_command(const Arguments& arguments) {
  fmt::print("{}", to_string(inspect_onnx(arguments.model)));
  return Status::done;
}

Status devices_command(const Arguments& arguments) {
  const DeviceSummary summary = inspect_devices(arguments.pipeline);
  fmt::print("{}", to_string(summary));
  if (!summary.why_no_gpu.empty()) fmt::print(stderr, "No GPU: {}\n", summary.why_no_gpu);
  const auto say = [](const std::string& line) { fmt::print("{}\n", line); };
  return !arguments.checks_devices || check_devices(summary.devices, say) ? Status::done : Status::failed;
}

Status schedule_command(const Arguments& arguments) {
  const SimulationResult result = simulate_schedule(arguments.simulation);
  if (arguments.prints_json) {
    fmt::print(
        R"({{"makespan": {:.12g}, "span": {:.12g}, "bubble_rate": {:.12f}, "peak_activations": [{:.10g}]}})"
        "\n",
        result.makespan, result.span, result.bubble_rate, fmt::join(result.peak_activations, ", "));
  } else {
    fmt::print("{}", result.text);
  }
  return Status::done;
}

}  // namespace troupe::cli
