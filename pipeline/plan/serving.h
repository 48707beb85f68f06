#pragma once

#include <memory>

#include "pipeline/compile/compile_request.h"
#include "pipeline/compile/flow/batch_split.h"
#include "pipeline/compile/layout/slot_rings.h"
#include "pipeline/plan/fit.h"
#include "pipeline/plan/planner_hints.h"
#include "troupe/pipeline_options.h"

namespace troupe::pipeline {

/// How requests with certain shapes go through the pipeline.
struct Executable {
  BatchSplit batch_split;
  std::vector<SharedProgram> programs;  ///< By replica, and then by series.
  bool is_alone = false;                ///< No other request is under way with it.
  double seconds = 0;                   ///< Predicted, for one such request alone.
  std::int64_t joined_rows_max = 0;     ///< Of a micro-batch that such a request may share with others.

  int replica_count() const { return static_cast<int>(programs.size() / batch_split.series.size()); }

  const SharedProgram& program_of(std::int64_t micro_batch, int replica) const {
    return programs[replica * batch_split.series.size() + batch_split.series_of(micro_batch)];
  }

  /// Where a micro-batch is expected to go. In fact it goes to the replica with the least work.
  int replica_of(std::int64_t micro_batch) const {
    return static_cast<int>(micro_batch * replica_count() / batch_split.count());
  }

  /// Those that take an input from the caller, or give it an output.
  std::set<int> stages_with(std::string_view name, bool is_input) const;
};

/// `flows` are by series.
Executable compile_executable(const BatchSplit& batch_split, std::span<const Dataflow> flows,
                              const Plan& plan, const PlannerHints& hints);

/// How long a micro-batch keeps its replica from the next.
double slowest_stage_seconds(const Program& program, const Plan& plan);

/// The executable alone, beside the state that the devices hold already.
Fit fit_of(const Executable& executable, const Plan& plan, std::set<StateTensor> state);

/// For each replica, the cuts with the least time for the slowest stage, or else those that come closest to
/// fitting. `measure` lays one's plan out, and `flow` has the costs. If it is `hasty`, it gives up unless the
/// estimates find cuts.
std::optional<Fit> choose_serving_cuts(const graph::Model& model, const PipelineOptions& options,
                                       const PlannerHints& hints, const Dataflow& flow,
                                       const Fitter::Measure& measure, std::size_t size,
                                       bool is_hasty = false);

/// What the devices hold in order to serve some executables.
struct Deployment {
  std::vector<SharedProgram> programs;
  std::set<StateTensor> state;  ///< It only grows.
  SlotRings rings;

  void add(const Executable& executable);
  std::vector<memory::Footprint> memory(const Plan& plan) const;
};

/// For executables under one plan, those that divide the same shapes in the same way under another.
using Redirects = std::map<std::shared_ptr<const Executable>, std::shared_ptr<const Executable>>;

/// Plans inference, and then compiles each new shape of request under that plan. It touches no device.
class ServingPlanner {
 public:
  /// Chooses the cuts for `example`, enlarged to the options' maximum shapes. The options' devices have been
  /// resolved. Throws Refusal if it does not fit.
  ServingPlanner(std::shared_ptr<const graph::Model> model, PipelineOptions options,
                 const io::StoredTensors& example, PlannerHints hints = {});

  using Entry = ProgramCache<Executable>::Entry;

  /// Gives null for shapes that it has not compiled.
  std::shared_ptr<const Executable> find(const io::StoredTensors& inputs, Requests requests = Requests::one) {
    return cache_.find(inputs, requests);
  }

  /// A function that compiles for new shapes under the present plan. It needs nothing of this object, so
  /// another thread may run it meanwhile.
  std::function<Entry(const io::StoredTensors&)> compiler(Requests requests = Requests::one) const;

  /// Takes in what that has compiled. Returns false, and changes nothing, if it no longer fits.
  bool deploy(Entry entry);

  /// Does all three. `inputs` are suited to the model. Throws Refusal, and changes nothing, if they cannot be
  /// served.
  std::shared_ptr<const Executable> executable_for(const io::StoredTensors& inputs);

  /// A new object whenever the devices must change for the latest executable.
  const std::shared_ptr<const Deployment>& deployment() const { return deployment_; }

  const Plan& plan() const { return *plan_; }
  const Executable& latest_executable() const { return *cache_.entries().front().compiled; }

  /// The plan, with the present deployment's memory and the latest executable's time.
  Fit fit() const;

  /// The time and memory of a request alone under a given plan, with its own devices and slowdowns, whether
  /// it fits or not.
  Fit predict(const Plan& plan, const io::StoredTensors& inputs, std::int64_t micro_batches) const;

  /// A planner with new cuts, chosen for `newcomer` or, if that is null, for the largest of the recent
  /// shapes. Those keep their micro-batches, wherever that fits. Throws Refusal if no cuts fit.
  ServingPlanner successor(const Allotment& allotment, const io::StoredTensors* newcomer) const;

  Redirects redirects_to(const ServingPlanner& next) const;

  /// The seconds of a request of that largest shape.
  double predict_largest(const Plan& plan) const;

  /// For each executable of the present deployment.
  std::vector<CompileRequest> compile_requests() const;

  /// The programs of another rank's compile request.
  static std::vector<SharedProgram> recompile(std::shared_ptr<const graph::Model> model,
                                              PipelineOptions options, PlannerHints hints,
                                              const CompileRequest& compile_request, const Plan& plan);

 private:
  ServingPlanner() = default;

  struct Candidate {
    Entry entry;
    Fit fit;
  };

  Candidate choose(const io::StoredTensors& inputs) const;
  BatchSplitter splitter_for(const io::StoredTensors& inputs) const {
    return {*model_, inputs, options_, hints_.computed_sizes};
  }
  Entry join(const io::StoredTensors& inputs) const;
  Candidate try_count(const BatchSplitter& splitter, std::int64_t count) const;
  std::pair<BatchSplit, std::vector<Dataflow>> divide(const BatchSplitter& splitter,
                                                      std::int64_t count) const;
  Plan choose_cuts(const BatchSplit& batch_split, std::span<const Dataflow> flows) const;

  const Entry& largest_entry() const;
  void inherit(const Entry& entry);
  Candidate divide_as(const io::StoredTensors& inputs, std::int64_t count) const;
  std::shared_ptr<const Executable> counterpart(const Entry& entry) const;

  std::shared_ptr<const graph::Model> model_;
  PipelineOptions options_;
  PlannerHints hints_;
  std::optional<Plan> plan_;
  ProgramCache<Executable> cache_;
  std::shared_ptr<const Deployment> deployment_;
};

}  // namespace troupe::pipeline
