#include "pipeline/plan/serving.h"

#include <bit>
#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/compile/layout/compiler.h"
#include "pipeline/compile/layout/replicas.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

/// Smaller micro-batches need less memory, so they win unless they are slower by more than this factor.
constexpr double slowdown_for_memory = 1.01;

/// By stage, for one micro-batch.
std::vector<double> stage_seconds(const Program& program, const Plan& plan, bool with_transfers) {
  std::vector<double> seconds(plan.stage_count());
  for (const Task& task : program.tasks) {
    const Speed speed = plan.speed_of(task.stage);
    seconds[task.stage] += speed.seconds(task.cost) + speed.launch_seconds;
    for (const int send : task.sends) {
      if (with_transfers) seconds[task.stage] += speed.transfer_seconds(program.transfers[send].size());
    }
  }
  return seconds;
}

/// The first micro-batch takes every stage's time, and each further one the slowest stage's.
double predict_seconds(const Executable& executable, const Plan& plan) {
  const std::vector<BatchSplit::Series>& all_series = executable.batch_split.series;
  std::vector<double> totals(plan.replica_count());
  for (std::size_t place = 0; place < executable.programs.size(); ++place) {
    const std::size_t series = place % all_series.size();
    const std::vector<double> seconds = stage_seconds(*executable.programs[place], plan, true);
    const double slowest = std::ranges::max(seconds);
    double& total = totals[place / all_series.size()];
    total += slowest *
             static_cast<double>(divide_up<std::int64_t>(all_series[series].count, plan.replica_count()));
    if (series == 0) total += std::reduce(seconds.begin(), seconds.end()) - slowest;
  }
  return std::ranges::max(totals);
}

std::vector<double> predict_busy_seconds(const Executable& executable, const Plan& plan) {
  const std::vector<BatchSplit::Series>& all_series = executable.batch_split.series;
  std::vector<double> busy(plan.devices.size());
  for (std::size_t place = 0; place < executable.programs.size(); ++place) {
    const std::vector<double> seconds = stage_seconds(*executable.programs[place], plan, false);
    const double count =
        static_cast<double>(all_series[place % all_series.size()].count) / plan.replica_count();
    for (int stage = 0; stage < plan.stage_count(); ++stage)
      busy[plan.rank_of(stage)] += seconds[stage] * count;
  }
  return busy;
}

/// Joined requests share the time that goes to launches and to reading weights. That gains little once their
/// own work takes several times as long, and the first of them waits for the last.
std::int64_t rows_worth_joining(const Executable& executable, const Plan& plan) {
  constexpr double rows_max = 64;
  double shared = 0;
  for (const Task& task : executable.programs.front()->tasks) {
    Cost cost{.launches = task.cost.launches + 1};
    for (const Instruction& instruction : task.instructions) {
      const auto is_weight = [](const Location& input) { return input.space == Location::Space::state; };
      if (instruction.cost.matrix_operations > 0 && std::ranges::any_of(instruction.inputs, is_weight))
        cost.bytes_moved +=
            instruction.cost.bytes_moved - 2 * static_cast<double>(instruction.call.output.bytes().count());
    }
    shared += plan.speed_of(task.stage).seconds(cost) + plan.speed_of(task.stage).link.latency_seconds;
  }
  const double own = std::max(executable.seconds - shared, shared / rows_max);
  const double requests = shared >= own ? 4 * shared / own : 0;
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(
      std::min(requests * static_cast<double>(executable.batch_split.batch.rows), rows_max))));
}

io::StoredTensors enlarged(const graph::Model& model, io::StoredTensors inputs, const Shapes& max_shapes) {
  // What an earlier round has given holds for its own shapes alone.
  if (graph::is_later_round(inputs)) return inputs;
  for (const auto& [name, shape] : max_shapes) {
    const auto input = std::ranges::find(model.inputs, name, &graph::ModelInput::name);
    if (input == model.inputs.end())
      refuse("a maximum shape is given for {}, which is not an input", quote(name));
    if (inputs.contains(name) && inputs.at(name).type.shape == shape) continue;
    inputs.insert_or_assign(name, shape_only(name, {input->element, shape}));
  }
  return suit_to_model(model, inputs);
}

void check_within(const io::StoredTensors& inputs, const Shapes& max_shapes) {
  for (const auto& [name, tensor] : inputs) {
    const auto limit = max_shapes.find(name);
    if (limit == max_shapes.end() || std::ranges::equal(tensor.type.shape, limit->second, std::less_equal{}))
      continue;
    refuse("the input {} has the shape {}, beyond its declared maximum of {}", quote(name),
           to_string(tensor.type.shape), to_string(limit->second));
  }
}

std::optional<Fit> choose_own_cuts(const graph::Model& model, const std::vector<Device>& devices,
                                   std::span<const std::string> cuts, const PlannerHints& hints,
                                   const Dataflow& flow, const Fitter::Measure& measure, std::size_t size,
                                   bool is_hasty) {
  std::vector<int> ranks(devices.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const Plan draft = hints.draft(devices, inference_schedule(ranks, 1));
  if (!hints.stages.empty()) return measure(hints.with_saved_stages(draft, model, flow));

  const CutSearch search{flow,
                         {.node_count = static_cast<graph::Origin>(model.nodes.size()),
                          .required = find_cuts(model, flow, cuts, draft.stage_count()),
                          .device = draft.devices.front(),
                          .nodes = model.nodes}};
  Fitter fitter{search, draft, Recomputation::none, measure, size};
  std::optional<Fit> fit = fitter.propose();
  if (is_hasty || (fit && fit->fits())) return fit;
  if (Fit tightest = fitter.tightest(); !fit || tightest.is_better_than(*fit)) fit = std::move(tightest);
  return fitter.polish(*std::move(fit));
}

}  // namespace

Executable compile_executable(const BatchSplit& batch_split, std::span<const Dataflow> flows,
                              const Plan& plan, const PlannerHints& hints) {
  Executable executable{.batch_split = batch_split, .is_alone = hints.serves_once};
  for (const Replica& replica : replicas_of(plan)) {
    for (const Dataflow& flow : flows) {
      executable.programs.push_back(
          replica.in_whole(executable.is_alone ? compile_alone(flow, replica.plan, batch_split.count())
                                               : compile(flow, replica.plan)));
    }
  }
  executable.seconds = predict_seconds(executable, plan);
  return executable;
}

double slowest_stage_seconds(const Program& program, const Plan& plan) {
  double slowest = 0;
  for (const Task& task : program.tasks)
    slowest = std::max(slowest, plan.speed_of(task.stage).seconds(task.cost));
  return slowest;
}

Fit fit_of(const Executable& executable, const Plan& plan, std::set<StateTensor> state) {
  Deployment alone{.state = std::move(state), .rings = SlotRings{plan}};
  alone.add(executable);
  return {plan, alone.memory(plan), executable.seconds, predict_busy_seconds(executable, plan)};
}

std::optional<Fit> choose_serving_cuts(const graph::Model& model, const PipelineOptions& options,
                                       const PlannerHints& hints, const Dataflow& flow,
                                       const Fitter::Measure& measure, std::size_t size, bool is_hasty) {
  const int replicas = std::max(options.replicas, 1);
  check_replicas(options.devices.size(), replicas);
  std::vector<Fit> fits;
  for (int replica = 0; replica < replicas; ++replica) {
    std::optional<Fit> fit =
        choose_own_cuts(model, share_of(options.devices, replica, replicas), options.cuts,
                        hints.of_replica(replica, replicas), flow, measure, size, is_hasty);
    if (!fit) return std::nullopt;
    fits.push_back(*std::move(fit));
  }
  return side_by_side(fits);
}

std::set<int> Executable::stages_with(std::string_view name, bool is_input) const {
  std::set<int> stages;
  for (const SharedProgram& program : programs) {
    for (const Transfer& transfer : program->transfers) {
      if ((is_input ? transfer.from : transfer.to) == caller &&
          std::ranges::count(transfer.pieces, name, &Transfer::Piece::name) > 0)
        stages.insert(is_input ? transfer.to : transfer.from);
    }
  }
  return stages;
}

void Deployment::add(const Executable& executable) {
  for (const SharedProgram& program : executable.programs) {
    programs.push_back(program);
    state.insert(program->state.begin(), program->state.end());
    rings.make_room(*program, executable.is_alone ? executable.batch_split.count() : endless);
  }
}

std::vector<memory::Footprint> Deployment::memory(const Plan& plan) const {
  return footprints_of(state, rings.arenas(), plan);
}

ServingPlanner::ServingPlanner(std::shared_ptr<const graph::Model> model, PipelineOptions options,
                               const io::StoredTensors& example, PlannerHints hints)
    : model_(std::move(model)), options_(std::move(options)), hints_(std::move(hints)) {
  if (options_.micro_batches < 0) refuse("the number of micro-batches cannot be {}", options_.micro_batches);
  check_within(example, options_.max_shapes);
  Candidate chosen = choose(enlarged(*model_, example, options_.max_shapes));
  plan_ = std::move(chosen.fit.plan);
  deploy(std::move(chosen.entry));
}

std::shared_ptr<const Executable> ServingPlanner::executable_for(const io::StoredTensors& inputs) {
  if (auto found = cache_.find(inputs)) return found;
  deploy(compiler()(inputs));
  return cache_.entries().front().compiled;
}

std::function<ServingPlanner::Entry(const io::StoredTensors&)> ServingPlanner::compiler(
    Requests requests) const {
  ServingPlanner copy;
  std::tie(copy.model_, copy.options_, copy.hints_, copy.plan_, copy.deployment_) =
      std::tie(model_, options_, hints_, plan_, deployment_);
  return [copy = std::move(copy), requests](const io::StoredTensors& inputs) {
    if (requests == Requests::joined) return copy.join(inputs);
    check_within(inputs, copy.options_.max_shapes);
    return copy.choose(inputs).entry;
  };
}

Fit ServingPlanner::fit() const {
  return {*plan_, deployment_->memory(*plan_), latest_executable().seconds,
          predict_busy_seconds(latest_executable(), *plan_)};
}

Fit ServingPlanner::predict(const Plan& plan, const io::StoredTensors& inputs,
                            std::int64_t micro_batches) const {
  const auto [batch_split, flows] = divide(splitter_for(inputs), micro_batches);
  return fit_of(compile_executable(batch_split, flows, plan, hints_), plan, {});
}

ServingPlanner::Candidate ServingPlanner::choose(const io::StoredTensors& inputs) const {
  const BatchSplitter splitter = splitter_for(inputs);
  const std::vector<std::int64_t> counts =
      options_.micro_batches > 0 ? std::vector<std::int64_t>{options_.micro_batches} : splitter.choices();
  Candidate best = try_count(splitter, counts.front());
  double seconds_min = best.fit.seconds;
  std::string obstacle = options_.micro_batches > 0 ? "" : splitter.obstacle();
  for (const std::int64_t count : std::span{counts}.subspan(1)) {
    std::optional<Candidate> next;
    try {
      next = try_count(splitter, count);
    } catch (const UnprovedSplit& unproved) {
      obstacle = unproved.cause();
      break;
    }
    if (best.fit.fits() && (!next->fit.fits() || next->fit.seconds > seconds_min * slowdown_for_memory))
      break;
    seconds_min = best.fit.fits() ? std::min(seconds_min, next->fit.seconds) : next->fit.seconds;
    best = *std::move(next);
  }
  const bool stays_whole = !obstacle.empty() && best.entry.compiled->batch_split.count() == 1;
  if (stays_whole && best.fit.fits() && !plan_ && options_.devices.size() > 1) note_unsplit(obstacle);
  if (!best.fit.fits()) {
    refuse_as_too_large(best.fit, plan_ ? "a request of these shapes" : "the model",
                        stays_whole ? unsplit_suggestion(obstacle)
                        : plan_     ? "or declare the largest shapes, so that the cuts allow for them"
                        : options_.micro_batches > 0 ? "or use more micro-batches"
                                                     : "or ask for fewer outputs");
  }
  for (const auto& [name, tensor] : inputs) best.entry.signature.types.emplace(name, tensor.type);
  return best;
}

ServingPlanner::Entry ServingPlanner::join(const io::StoredTensors& inputs) const {
  const BatchSplitter splitter = splitter_for(inputs);
  if (!splitter.has_independent_rows()) refuse("the rows of these requests are not independent");
  Entry entry = try_count(splitter, 1).entry;
  for (const auto& [name, tensor] : inputs) entry.signature.types.emplace(name, tensor.type);
  entry.requests = Requests::joined;
  return entry;
}

std::pair<BatchSplit, std::vector<Dataflow>> ServingPlanner::divide(const BatchSplitter& splitter,
                                                                    std::int64_t count) const {
  auto divided = splitter.divide(count);
  auto& [batch_split, flows] = divided;
  for (std::size_t series = 0; series < flows.size(); ++series)
    hints_.inform(flows[series], batch_split.series[series].rows, batch_split.batch.rows,
                  options_.devices.front());
  return divided;
}

ServingPlanner::Candidate ServingPlanner::try_count(const BatchSplitter& splitter, std::int64_t count) const {
  const auto [batch_split, flows] = divide(splitter, count);
  const auto new_plan = [&](const BatchSplit& own_split, std::span<const Dataflow> own_flows) {
    const std::optional<BatchSplitter> whole = splitter.with_all_rounds();
    if (!whole) return choose_cuts(own_split, own_flows);
    const auto [whole_split, whole_flows] = divide(*whole, 1);
    return choose_cuts(whole_split, whole_flows);
  };
  const Plan plan = plan_ ? *plan_ : new_plan(batch_split, flows);
  auto executable = std::make_shared<Executable>(compile_executable(batch_split, flows, plan, hints_));
  if (options_.join_requests && !hints_.serves_once && batch_split.count() == 1) {
    const std::int64_t rows = rows_worth_joining(*executable, plan);
    if (rows > batch_split.batch.rows && splitter.has_independent_rows()) executable->joined_rows_max = rows;
  }
  Fit fit = fit_of(*executable, plan, deployment_ ? deployment_->state : std::set<StateTensor>{});
  const Bytes size = host_bytes_of(executable->programs);
  return {{{{}, flows.front().bound_inputs}, std::move(executable), size}, std::move(fit)};
}

Plan ServingPlanner::choose_cuts(const BatchSplit& batch_split, std::span<const Dataflow> flows) const {
  // Requests follow each other, so cuts are judged by their slowest stage.
  const auto measure = [&](const Plan& plan) {
    const Executable executable = compile_executable(batch_split, flows, plan, hints_);
    Fit fit = fit_of(executable, plan, {});
    fit.seconds = std::ranges::max(stage_seconds(*executable.programs.front(), plan, true));
    return fit;
  };
  return choose_serving_cuts(*model_, options_, hints_, flows.front(), measure,
                             flows.size() * flows.front().operations.size())
      ->plan;
}

/// Keeps the executables that were used lately, as far as they fit beside the new one.
bool ServingPlanner::deploy(Entry entry) {
  const Deployment bare{.state = deployment_ ? deployment_->state : std::set<StateTensor>{},
                        .rings = SlotRings{*plan_}};
  const auto fits = [&](const Deployment& deployment) {
    return Fit{*plan_, deployment.memory(*plan_)}.fits();
  };
  Deployment next = bare;
  next.add(*entry.compiled);
  if (!fits(next)) return false;

  const auto rebuilt = [&] {
    Deployment deployment = bare;
    for (const Entry& kept : cache_.entries()) deployment.add(*kept.compiled);
    return deployment;
  };
  if (deployment_) (next = *deployment_).add(*entry.compiled);
  if (!cache_.insert(std::move(entry))) next = rebuilt();
  for (; !fits(next); next = rebuilt()) cache_.evict();
  deployment_ = std::make_shared<const Deployment>(std::move(next));
  return true;
}

}  // namespace troupe::pipeline
