#include "pipeline/plan/serving.h"

#include <numeric>

#include "base/errors.h"
#include "base/text.h"
#include "pipeline/plan/flow/splitting.h"
#include "pipeline/plan/layout/compiler.h"
#include "pipeline/schedule/generators.h"

namespace troupe::pipeline {
namespace {

constexpr std::size_t routes_kept_max = 32;

/// Smaller micro-batches need less memory, so they win unless they are slower by more than this factor.
constexpr double slowdown_for_memory = 1.01;

/// By stage, for one micro-batch.
std::vector<double> stage_seconds(const Program& program, const Plan& plan, bool with_transfers) {
  std::vector<double> seconds(plan.stage_count());
  for (const Task& task : program.tasks) {
    const Speed speed = plan.speed_of(task.stage);
    seconds[task.stage] += speed.seconds(task.effort) + speed.launch_seconds;
    for (const int send : task.sends) {
      if (with_transfers) seconds[task.stage] += speed.transfer_seconds(program.transfers[send].size());
    }
  }
  return seconds;
}

/// The first micro-batch takes every stage's time, and each further one the slowest stage's.
double predict_seconds(const Route& route, const Plan& plan) {
  double total = 0;
  for (std::size_t series = 0; series < route.programs.size(); ++series) {
    const std::vector<double> seconds = stage_seconds(*route.programs[series], plan, true);
    const double slowest = std::ranges::max(seconds);
    total += slowest * static_cast<double>(route.division.series[series].count);
    if (series == 0) total += std::reduce(seconds.begin(), seconds.end()) - slowest;
  }
  return total;
}

std::vector<double> predict_busy_seconds(const Route& route, const Plan& plan) {
  std::vector<double> busy(plan.devices.size());
  for (std::size_t series = 0; series < route.programs.size(); ++series) {
    const std::vector<double> seconds = stage_seconds(*route.programs[series], plan, false);
    for (int stage = 0; stage < plan.stage_count(); ++stage)
      busy[plan.rank_of(stage)] += seconds[stage] * static_cast<double>(route.division.series[series].count);
  }
  return busy;
}

Route compile_route(const Division& division, std::span<const Dataflow> flows, const Plan& plan,
                    const Guidance& guidance) {
  Route route{.division = division, .is_alone = guidance.serves_once};
  for (const Dataflow& flow : flows)
    route.programs.push_back(route.is_alone ? compile_alone(flow, plan, division.count())
                                            : compile(flow, plan));
  route.seconds = predict_seconds(route, plan);
  return route;
}

/// The route alone, beside the state that the devices hold already.
Fit fit_of(const Route& route, const Plan& plan, std::set<StateTensor> state) {
  Deployment alone{.state = std::move(state), .rings = Rings{plan}};
  alone.add(route);
  return {plan, alone.memory(plan), route.seconds, predict_busy_seconds(route, plan)};
}

io::StoredTensors enlarged(const graph::Model& model, io::StoredTensors inputs, const Shapes& max_shapes) {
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

}  // namespace

std::set<int> Route::stages_with(std::string_view name, bool is_input) const {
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

void Deployment::add(const Route& route) {
  for (const SharedProgram& program : route.programs) {
    programs.push_back(program);
    state.insert(program->state.begin(), program->state.end());
    rings.make_room(*program, route.is_alone ? route.division.count() : endless);
  }
}

std::vector<memory::Footprint> Deployment::memory(const Plan& plan) const {
  return footprints_of(state, rings.arenas(), plan);
}

bool ServingPlanner::Entry::serves(const io::StoredTensors& inputs) const {
  const auto same_type = [](const auto& known, const auto& given) {
    return known.first == given.first && known.second == given.second.type;
  };
  const auto same_value = [&](const auto& bound) {
    const Tensor given = io::load(inputs.at(bound.first));
    return std::ranges::equal(bound.second.bytes(), given.bytes());
  };
  return std::ranges::equal(types, inputs, same_type) && std::ranges::all_of(bound_inputs, same_value);
}

ServingPlanner::ServingPlanner(std::shared_ptr<const graph::Model> model, PipelineOptions options,
                               const io::StoredTensors& example, Guidance guidance)
    : model_(std::move(model)), options_(std::move(options)), guidance_(std::move(guidance)) {
  if (options_.micro_batches < 0) refuse("the number of micro-batches cannot be {}", options_.micro_batches);
  check_within(example, options_.max_shapes);
  Candidate chosen = choose(enlarged(*model_, example, options_.max_shapes));
  plan_ = std::move(chosen.fit.plan);
  deploy(std::move(chosen.entry));
}

std::shared_ptr<const Route> ServingPlanner::route(const io::StoredTensors& inputs) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.serves(inputs); });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    check_within(inputs, options_.max_shapes);
    deploy(choose(inputs).entry);
  }
  return entries_.front().route;
}

Fit ServingPlanner::fit() const {
  return {*plan_, deployment_->memory(*plan_), latest_route().seconds,
          predict_busy_seconds(latest_route(), *plan_)};
}

Fit ServingPlanner::predict(const Plan& plan, const io::StoredTensors& inputs,
                            std::int64_t micro_batches) const {
  const auto [division, flows] = divide(Divider{*model_, inputs, options_}, micro_batches);
  return fit_of(compile_route(division, flows, plan, guidance_), plan, {});
}

ServingPlanner::Candidate ServingPlanner::choose(const io::StoredTensors& inputs) const {
  const Divider divider{*model_, inputs, options_};
  const std::vector<std::int64_t> counts =
      options_.micro_batches > 0 ? std::vector<std::int64_t>{options_.micro_batches} : divider.choices();
  Candidate best = try_count(divider, counts.front());
  double seconds_min = best.fit.seconds;
  std::string obstacle = options_.micro_batches > 0 ? "" : divider.obstacle();
  for (const std::int64_t count : std::span{counts}.subspan(1)) {
    std::optional<Candidate> next;
    try {
      next = try_count(divider, count);
    } catch (const UnprovedSplit& unproved) {
      obstacle = unproved.cause();
      break;
    }
    if (best.fit.fits() && (!next->fit.fits() || next->fit.seconds > seconds_min * slowdown_for_memory))
      break;
    seconds_min = best.fit.fits() ? std::min(seconds_min, next->fit.seconds) : next->fit.seconds;
    best = *std::move(next);
  }
  const bool stays_whole = !obstacle.empty() && best.entry.route->division.count() == 1;
  if (stays_whole && best.fit.fits() && !plan_ && options_.devices.size() > 1) note_unsplit(obstacle);
  if (!best.fit.fits()) {
    refuse_misfit(best.fit, plan_ ? "a request of these shapes" : "the model",
                  stays_whole ? unsplit_remedy(obstacle)
                  : plan_     ? "or declare the largest shapes, so that the cuts allow for them"
                  : options_.micro_batches > 0 ? "or use more micro-batches"
                                               : "or ask for fewer outputs");
  }
  for (const auto& [name, tensor] : inputs) best.entry.types.emplace(name, tensor.type);
  return best;
}

std::pair<Division, std::vector<Dataflow>> ServingPlanner::divide(const Divider& divider,
                                                                  std::int64_t count) const {
  auto divided = divider.divide(count);
  auto& [division, flows] = divided;
  for (std::size_t series = 0; series < flows.size(); ++series)
    guidance_.inform(flows[series], division.series[series].rows, division.batch.rows,
                     options_.devices.front());
  return divided;
}

ServingPlanner::Candidate ServingPlanner::try_count(const Divider& divider, std::int64_t count) const {
  const auto [division, flows] = divide(divider, count);
  const Plan plan = plan_ ? *plan_ : choose_cuts(division, flows);
  auto route = std::make_shared<const Route>(compile_route(division, flows, plan, guidance_));
  Fit fit = fit_of(*route, plan, deployment_ ? deployment_->state : std::set<StateTensor>{});
  return {{{}, flows.front().bound_inputs, std::move(route)}, std::move(fit)};
}

Plan ServingPlanner::choose_cuts(const Division& division, std::span<const Dataflow> flows) const {
  std::vector<int> ranks(options_.devices.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const Plan draft = guidance_.draft(options_.devices, inference_schedule(ranks, 1));
  if (!guidance_.stages.empty()) return guidance_.with_saved_stages(draft, *model_, flows.front());

  const CutSearch search{flows.front(),
                         {.node_count = static_cast<graph::Origin>(model_->nodes.size()),
                          .required = find_cuts(*model_, flows.front(), options_.cuts, draft.stage_count()),
                          .device = draft.devices.front(),
                          .nodes = model_->nodes}};
  // Requests follow each other, so cuts are judged by their slowest stage.
  const auto measure = [&](const Plan& plan) {
    const Route route = compile_route(division, flows, plan, guidance_);
    Fit fit = fit_of(route, plan, {});
    fit.seconds = std::ranges::max(stage_seconds(*route.programs.front(), plan, true));
    return fit;
  };
  Fitter fitter{search, draft, Recomputation::none, measure, flows.size() * flows.front().operations.size()};
  std::optional<Fit> fit = fitter.propose();
  if (fit && fit->fits()) return std::move(fit->plan);
  if (Fit tightest = fitter.tightest(); !fit || tightest.is_better_than(*fit)) fit = std::move(tightest);
  return fitter.polish(*std::move(fit)).plan;
}

/// Keeps the routes that were used lately, as far as they fit beside the new one.
void ServingPlanner::deploy(Entry entry) {
  entries_.push_front(std::move(entry));
  if (entries_.size() > routes_kept_max) entries_.pop_back();
  for (;; entries_.pop_back()) {
    Deployment deployment{.state = deployment_ ? deployment_->state : std::set<StateTensor>{},
                          .rings = Rings{*plan_}};
    for (const Entry& kept : entries_) deployment.add(*kept.route);
    if (Fit{*plan_, deployment.memory(*plan_)}.fits()) {
      deployment_ = std::make_shared<const Deployment>(std::move(deployment));
      return;
    }
  }
}

}  // namespace troupe::pipeline
