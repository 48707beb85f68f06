#include "cli/launch.h"

#include <cstdlib>

#include "base/text.h"
#include "cli/planning_files.h"
#include "cli/settings.h"
#include "cli/stop_signals.h"
#include "graph/onnx/checksum.h"
#include "graph/onnx/onnx.h"
#include "links/mpi/world.h"
#include "pipeline/train/job_settings.h"

namespace troupe::cli {
namespace {

/// How many processes Open MPI's launcher, MPICH's or srun has started. Slurm's variable comes last, since
/// the others' processes may inherit it.
long launched_count() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::strtol(value, nullptr, 10);
  }
  return 1;
}

void agree_on(const graph::Model& model, pipeline::Company& company) {
  company.agree(pipeline::terms_of(model, graph::checksum_of_graph(model)));
}

/// Only rank 0 has the checkpoints, but every rank compiles with their settings.
void recall_settings(TrainingFlags* training, pipeline::Company* company) {
  if (training == nullptr || !training->resume) return;
  if (company == nullptr || company->leads())
    training->kept = pipeline::kept_settings(training->checkpoint, training->given);
  if (company != nullptr) training->kept = company->share(training->kept);
}

void follow_rank_zero(pipeline::Company& company, PipelineFlags flags, const TrainingFlags* training) {
  const std::shared_ptr<const graph::Model> model = load_model(flags, training);
  agree_on(*model, company);

  // The devices and the plan come from rank 0, which also writes every file.
  flags.devices = {};
  flags.planning = {.profile = flags.planning.profile, .node_statistics = flags.planning.node_statistics};
  flags.quiet = true;
  const PlanningFiles planning{flags, *model};
  if (training == nullptr) {
    PipelineOptions options = options_of(flags);
    const pipeline::Guidance guidance = planning.guide(options);
    company.follow(pipeline::serving_role(model, options, guidance));
    return;
  }
  pipeline::Recipe recipe = recipe_of(flags, *training);
  planning.guide(recipe.choices);
  const StopSignals signals;
  company.follow(pipeline::training_role(model, std::move(recipe)),
                 [] { return StopSignals::received.load(); });
}

}  // namespace

Status launch(pipeline::Terms typed, PipelineFlags flags, TrainingFlags* training,
              const std::function<Status(const PipelineFlags&, pipeline::Company*)>& command) {
  const long count = launched_count();
  if (count <= 1) {
    recall_settings(training, nullptr);
    return command(flags, nullptr);
  }

  const auto courier = std::make_shared<links::Courier>(links::mpi::open_world);
  if (courier->roster().count() != count) {
    refuse(
        "the launcher has started {} processes, but MPI sees {}; use the mpirun of the MPI that troupe was "
        "built "
        "with, or srun --mpi=pmix",
        count, courier->roster().count());
  }
  pipeline::Company company{courier};
  if (!company.leads()) {
    try {
      company.agree(std::move(typed));
      recall_settings(training, &company);
      follow_rank_zero(company, std::move(flags), training);
    } catch (...) {
      company.give_up(std::current_exception());
    }
    return Status::done;  // So the launcher ends with the status of rank 0, once that has said why.
  }
  company.agree(std::move(typed));
  recall_settings(training, &company);
  if (flags.devices.list.empty() && flags.devices.file.empty() && flags.planning.plan.empty()) {
    for (const Device& device : company.default_devices()) flags.devices.list += to_string(device) + ',';
  }
  return command(flags, &company);
}

std::shared_ptr<pipeline::Peers> peers_for(const graph::Model& model, const PipelineFlags& flags,
                                           pipeline::Company* company) {
  if (company == nullptr) return nullptr;
  agree_on(model, *company);
  return company->peers(std::chrono::duration<double>{flags.timeout});
}

}  // namespace troupe::cli
