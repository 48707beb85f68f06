#include "base/text.h"
#include "cli/commands.h"
#include "cli/data.h"
#include "cli/launch.h"
#include "cli/planning_files.h"
#include "cli/progress.h"
#include "cli/report_file.h"
#include "cli/settings.h"
#include "cli/stop_signals.h"
#include "cli/training_summary.h"
#include "pipeline/report/observation_files.h"
#include "pipeline/run/devices_file.h"
#include "pipeline/train/course.h"

namespace troupe::cli {
namespace {

void check_files(const PipelineFlags& flags, const TrainingFlags& training,
                 const pipeline::ResultPolicy& result) {
  pipeline::JobFiles files = files_of(flags, &training);
  files.writes_model("--save", result.path).keeps_checkpoints(training.checkpoint);
  // If that name is taken, the model gets another.
  std::error_code ignored;
  if (result.path.empty() && !std::filesystem::exists(result.fallback, ignored))
    files.writes("the trained model", result.fallback);
  files.check();
}

/// Runs the course, showing its progress, noting its losses, and following the file of devices.
bool follow(pipeline::Course& course, pipeline::Trainer& trainer, pipeline::DevicesFile& devices_file,
            pipeline::Report::Training& record, bool quiet, const pipeline::Company* company) {
  const StopSignals signals;
  ProgressBar bar{quiet, course.steps_done()};
  const auto rebalance_after = [&](std::int64_t step) {
    for (const pipeline::Rebalance& rebalance : trainer.statistics().rebalances) {
      if (quiet || rebalance.step != step) continue;
      bar.clear();
      fmt::print(stderr, "{}\n", describe(rebalance, "step"));
    }
    // The next step is under way already.
    if (step + 2 < course.step_count())
      devices_file.look([&](std::vector<Device> devices) { trainer.set_devices(std::move(devices)); });
  };
  return course.run(
      {.stepped =
           [&](std::int64_t step, double loss, double seconds) {
             record.losses.push_back(loss);
             record.step_seconds.push_back(seconds);
             rebalance_after(step);
             const double rate = static_cast<double>(course.batch_size()) / seconds;
             bar.show(step + 1, course.step_count(), "step",
                      fmt::format("loss {:.4f}  {:.4g} rows/s", loss, rate));
           },
       .evaluated =
           [&](std::int64_t steps_done, double loss) {
             record.evaluations.emplace_back(steps_done, loss);
             bar.clear();
             fmt::print("Evaluation after {}: loss {:.6f}\n", counted(steps_done, "step"), loss);
           },
       .checkpointed =
           [&](const std::filesystem::path& path) {
             bar.clear();
             if (!quiet) fmt::print(stderr, "Wrote the checkpoint {}\n", printable(path.string()));
           },
       .saved =
           [&](const std::filesystem::path& path) {
             bar.clear();
             fmt::print("Saved {} after {}.\n", printable(path.string()),
                        counted(course.steps_done(), "step"));
           },
       .should_stop =
           [&] { return StopSignals::received || (company != nullptr && company->is_asked_to_stop()); }});
}

}  // namespace

Status run_training(const PipelineFlags& flags, const TrainingFlags& training, pipeline::Company* company) {
  pipeline::DevicesFile devices_file{flags.devices.file, flags.devices.threads};
  pipeline::Recipe recipe = recipe_of(flags, training);
  check_files(flags, training, recipe.result);
  const std::shared_ptr<const graph::Model> model = load_model(flags, &training);
  const Data data{*model, flags.data, flags, recipe.labels};
  pipeline::Course::Data sets{data.tensors()};
  if (!training.evaluation_data.empty())
    sets.evaluation = Data{*model, training.evaluation_data, flags, recipe.labels}.tensors();
  ReportFile report_file{flags.report};
  pipeline::ObservationFiles observation_files{flags.observation, flags.model};
  PlanningFiles planning{flags, *model};
  planning.guide(recipe.choices);

  const std::shared_ptr<pipeline::Peers> peers = peers_for(*model, flags, company);
  std::optional<pipeline::Course> course;
  data.explaining([&] { course.emplace(model, sets, recipe, peers); });
  planning.write(course->objective(), course->plan());
  pipeline::Report report = report_of(course->objective(), course->plan());
  report.training->first_step = course->steps_done();
  if (!flags.quiet)
    fmt::print(stderr, "{}\n{}\n", describe_weights(course->objective(), course->plan()), plan_table(report));
  if (!flags.quiet && course->steps_done() > 0)
    fmt::print(stderr, "Resuming after {}.\n", counted(course->steps_done(), "step"));

  pipeline::Trainer& trainer = course->start();
  const auto start = std::chrono::steady_clock::now();
  bool complete = false;
  try {
    complete = follow(*course, trainer, devices_file, *report.training, flags.quiet, company);
  } catch (const Error&) {
    observation_files.salvage(*model, course->observer().recording());
    throw;
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  const std::vector<pipeline::StageReport> stages = trainer.drain();
  pipeline::Report last = report_of(course->objective(), course->plan());
  last.training = std::move(report.training);
  report = std::move(last);
  report.measure(seconds.count(), stages, trainer.statistics().rebalances);
  report_file.write(report);

  const std::vector<double>& losses = report.training->losses;
  if (!losses.empty()) {
    fmt::print("Trained {} in {:.3g} s; the loss went from {:.6f} to {:.6f}.\n",
               counted(losses.size(), "step"), report.measured->seconds, losses.front(), losses.back());
  } else if (course->steps_done() > 0) {
    fmt::print("Trained no further: {} are done already; --steps or --epochs gives the total.\n",
               counted(course->steps_done(), "step"));
  }
  observation_files.write(report, course->observer().recording());
  if (!complete)
    fmt::print(stderr, "Stopped after {} of {} steps.\n", course->steps_done(), course->step_count());
  return complete ? Status::done : Status::stopped;
}

}  // namespace troupe::cli
