#include "pipeline/plan/fit.h"

#include <map>
#include <numeric>
#include <set>

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "pipeline/compile/layout/replicas.h"

namespace troupe::pipeline {
namespace {

using Room = CutSearch::Room;

// Planning is bounded by work and not by the clock, so that it always gives the same plan. A million
// operations and actions take about two seconds to lay out.
constexpr std::size_t proposing_work_max = 400'000;
constexpr std::size_t polishing_work_max = 60'000;

/// Moving cuts wins back only a little memory.
constexpr double polishable_load_max = 1.25;

double capacity_of(const Device& device) { return static_cast<double>(device.capacity->count()); }

/// Gives a device's stages their backlogs at its own fullest moments, which they do not all have at once.
void note_backlogs(const std::vector<Action>& actions, std::vector<Room>& rooms) {
  std::map<int, CutSearch::Backlog> by_stage;
  int early = 0;
  int late = 0;
  std::array<std::pair<int, int>, 3> records{};
  for (const auto [stage, pass, micro_batch] : actions) {
    const int early_change = pass == Pass::forward ? 1 : pass == Pass::weight_gradient ? 0 : -1;
    const int late_change = pass == Pass::input_gradient ? 1 : pass == Pass::weight_gradient ? -1 : 0;
    by_stage[stage].input_gradients += early_change;
    by_stage[stage].weight_gradients += late_change;
    early += early_change;
    late += late_change;
    const std::array now{std::pair{early, late}, std::pair{late, early}, std::pair{early + late, late}};
    for (std::size_t moment = 0; moment < records.size(); ++moment) {
      if (now[moment] <= records[moment]) continue;
      records[moment] = now[moment];
      for (const auto& [own, backlog] : by_stage) rooms[own].backlogs[moment] = backlog;
    }
  }
  // Whatever those moments are, a stage holds one micro-batch at some time.
  for (const auto& [own, backlog] : by_stage) {
    int& held = rooms[own].backlogs.front().input_gradients;
    held = std::max(held, 1);
  }
}

std::vector<Room> rooms_of(const Plan& plan, std::optional<Recomputation> recomputation) {
  std::vector<Room> rooms(plan.stage_count());
  for (int stage = 0; stage < plan.stage_count(); ++stage) {
    rooms[stage] = {.speed = plan.speed_of(stage),
                    .budget_bytes = capacity_of(plan.device_of(stage)),
                    .least = recomputation.value_or(Recomputation::none),
                    .most = recomputation.value_or(Recomputation::all),
                    .rank = plan.rank_of(stage)};
  }
  for (const std::vector<Action>& actions : plan.schedule.actions) note_backlogs(actions, rooms);
  return rooms;
}

}  // namespace

double Fit::load() const {
  double load = 0;
  for (std::size_t rank = 0; rank < memory.size(); ++rank) {
    load =
        std::max(load, static_cast<double>(memory[rank].total().count()) / capacity_of(plan.devices[rank]));
  }
  return load;
}

bool Fit::fits() const { return load() <= 1; }

bool Fit::could_hold_its_state(int copies) const {
  using enum memory::Use;
  Bytes needed;
  Bytes offered;
  for (auto device = plan.devices.begin(); const memory::Footprint& own : memory) {
    needed += (own[weights] + own[gradients]) * copies + own[optimizer_state];
    offered += *device++->capacity;
  }
  return needed <= offered;
}

std::vector<DeviceMemory> Fit::needs() const {
  std::vector<DeviceMemory> result(memory.size());
  for (std::size_t rank = 0; rank < memory.size(); ++rank)
    result[rank] = {.needed = memory[rank].total(), .offered = *plan.devices[rank].capacity};
  return result;
}

Bytes Fit::missing() const {
  Bytes missing;
  for (std::size_t rank = 0; rank < memory.size(); ++rank)
    missing += memory[rank].total() - std::min(memory[rank].total(), *plan.devices[rank].capacity);
  return missing;
}

double Fit::bubble(int rank) const {
  return seconds > 0 ? std::max(0.0, 1 - busy_seconds[rank] / seconds) : 0;
}

bool Fit::is_better_than(const Fit& other) const {
  return fits() && other.fits() ? seconds < other.seconds : load() < other.load();
}

Fit side_by_side(std::span<const Fit> fits) {
  Fit whole{side_by_side(transformed(fits, &Fit::plan))};
  for (const Fit& own : fits) {
    whole.memory.insert(whole.memory.end(), own.memory.begin(), own.memory.end());
    whole.busy_seconds.insert(whole.busy_seconds.end(), own.busy_seconds.begin(), own.busy_seconds.end());
    whole.seconds = std::max(whole.seconds, own.seconds);
  }
  return whole;
}

void refuse_as_too_large(const Fit& fit, std::string_view subject, std::string_view suggestions) {
  constexpr std::size_t listed_max = 8;
  memory::Footprint all;
  Bytes offered;
  std::vector<std::size_t> ranks;
  for (const memory::Footprint& footprint : fit.memory) {
    all += footprint;
    offered += *fit.plan.devices[ranks.emplace_back(ranks.size())].capacity;
  }
  const Bytes needed = all.total();
  std::string by_device;
  if (ranks.size() > listed_max) {
    by_device = fmt::format("\n  the {} need {}, and these are the fullest:", counted(ranks.size(), "device"),
                            to_string(all));
    std::ranges::stable_sort(ranks, std::greater{}, [&](std::size_t rank) {
      return static_cast<double>(fit.memory[rank].total().count()) / capacity_of(fit.plan.devices[rank]);
    });
    ranks.resize(listed_max / 2);
  }
  for (const std::size_t rank : ranks) {
    const Device& device = fit.plan.devices[rank];
    const Bytes total = fit.memory[rank].total();
    by_device += fmt::format("\n  device {} ({}) offers {} and needs {}", rank, to_string(device),
                             to_string(*device.capacity), to_string(fit.memory[rank]));
    if (total > *device.capacity)
      by_device += fmt::format(": {} too much", to_string(total - *device.capacity));
  }
  throw PlanDoesNotFit{
      fmt::format("{} does not fit: it needs {} bytes ({}) and the devices offer {} bytes ({}). At best:{}\n"
                  "That leaves {} missing. Add a device, raise a cap, {}.",
                  subject, needed.count(), to_string(needed), offered.count(), to_string(offered), by_device,
                  to_string(fit.missing()), suggestions),
      fit};
}

Fitter::Fitter(const CutSearch& search, Plan draft, std::optional<Recomputation> recomputation,
               Measure measure, std::size_t size)
    : search_(search),
      draft_(std::move(draft)),
      recomputation_(recomputation),
      measure_(std::move(measure)),
      size_(std::max<std::size_t>(size, 1)) {
  // The search gives each stage all of its device, so those that share one may have to make room.
  constexpr int rounds_max = 4;
  bool found = adopt(rooms_of(draft_, recomputation_));
  for (int round = 0; found && round < rounds_max; ++round) {
    const std::vector<double> needs = estimated_bytes();
    if (std::ranges::equal(needs, draft_.devices, std::less_equal{}, {}, capacity_of)) return;
    found = share_out(needs);
  }
  if (!found) proposal_.reset();
}

std::optional<Costs> Fitter::estimate() const {
  if (!proposal_) return std::nullopt;
  Costs costs;
  for (int stage = 0; stage < draft_.stage_count(); ++stage) {
    const CutSearch::Stage& proposed = (*proposal_)[stage];
    costs.stages.push_back(proposed.costs);
    const Bytes sent{static_cast<std::size_t>(proposed.sent_bytes)};
    costs.hop = std::max(costs.hop, rooms_[stage].speed.transfer_seconds(sent));
  }
  return costs;
}

std::optional<Fit> Fitter::propose() {
  const std::size_t attempts = std::clamp<std::size_t>(proposing_work_max / size_, 4, 24);
  std::optional<Fit> closest;
  for (std::size_t attempt = 0; proposal_ && attempt < attempts; ++attempt) {
    Fit fit = measure(*proposal_);
    work_ += size_;
    if (fit.fits()) return fit;
    std::vector<double> needs;
    needs.reserve(fit.memory.size());
    for (const memory::Footprint& footprint : fit.memory)
      needs.push_back(static_cast<double>(footprint.total().count()));
    if (!share_out(needs) && !squeeze(needs)) proposal_.reset();
    if (!closest || fit.is_better_than(*closest)) closest = std::move(fit);
  }
  return closest;
}

Fit Fitter::tightest() const { return measure(search_.tightest(rooms_of(draft_, recomputation_))); }

Fit Fitter::measure(const Stages& stages) const {
  Plan plan = draft_;
  std::ranges::transform(stages, plan.stages.begin(), [](const CutSearch::Stage& stage) {
    return Plan::Stage{stage.first_node, stage.recomputation};
  });
  return measure_(std::move(plan));
}

/// Of the proposal, by device.
std::vector<double> Fitter::estimated_bytes() const {
  std::vector<double> sums(draft_.devices.size());
  for (int stage = 0; stage < draft_.stage_count(); ++stage)
    sums[draft_.rank_of(stage)] += (*proposal_)[stage].estimated_bytes;
  return sums;
}

/// Takes what the estimates missed off each device's capacity, and shares the rest among its stages.
bool Fitter::share_out(const std::vector<double>& needs) {
  const std::vector<double> estimates = estimated_bytes();
  std::vector<Room> rooms = rooms_;
  for (int stage = 0; stage < draft_.stage_count(); ++stage) {
    const int rank = draft_.rank_of(stage);
    const double own = (*proposal_)[stage].estimated_bytes;
    const double spare = capacity_of(draft_.devices[rank]) - needs[rank];
    const double share = estimates[rank] > 0 ? own / estimates[rank] : 1;
    Room& room = rooms[stage];
    // Cheap values go first. They would distort the shares, and drive a stage to recompute all.
    if (spare < 0 && share < 1 && room.least == Recomputation::none && room.most != room.least) {
      room.least = Recomputation::cheap;
    } else {
      room.budget_bytes = std::min(room.budget_bytes, own + spare * share);
    }
  }
  return adopt(std::move(rooms));
}

/// What the estimates miss depends on the cuts, so this takes less off, and from one stage of a device.
bool Fitter::squeeze(const std::vector<double>& needs) {
  std::vector<int> fullest_first(draft_.stage_count());
  std::iota(fullest_first.begin(), fullest_first.end(), 0);
  std::ranges::stable_sort(fullest_first, std::greater{},
                           [&](int stage) { return (*proposal_)[stage].estimated_bytes; });

  // The fullest may be one that cannot shrink.
  const int stages_per_device = divide_up<int>(draft_.stage_count(), needs.size());
  for (int choice = 0; choice < stages_per_device; ++choice) {
    std::vector<Room> rooms = rooms_;
    std::vector<int> seen(needs.size());
    for (const int stage : fullest_first) {
      const int rank = draft_.rank_of(stage);
      const double excess = needs[rank] - capacity_of(draft_.devices[rank]);
      if (seen[rank]++ != choice || excess <= 0) continue;
      const double estimate = (*proposal_)[stage].estimated_bytes;
      rooms[stage].budget_bytes = estimate - std::min(excess, estimate / 16 + 1);
    }
    if (adopt(std::move(rooms))) return true;
  }
  return false;
}

/// Changes nothing unless there are cuts for these rooms.
bool Fitter::adopt(std::vector<Room> rooms) {
  std::optional<Stages> found = search_.fastest(rooms);
  if (!found) return false;
  proposal_ = std::move(found);
  rooms_ = std::move(rooms);
  return true;
}

Fit Fitter::polish(Fit fit) const {
  if (fit.load() > polishable_load_max) return fit;
  // Where stages share a device, its room is better spent on ending a whole recomputation than a cheap one.
  if (!recomputation_ && draft_.stage_count() > std::ssize(draft_.devices) &&
      std::ranges::count(fit.plan.stages, Recomputation::all, &Plan::Stage::recomputation) > 0) {
    fit = improve(std::move(fit), std::array{Recomputation::cheap, Recomputation::all});
  }
  return improve(std::move(fit), recomputation_ ? std::span<const Recomputation>{} : all_recomputations);
}

/// Takes the nearest neighbour that is better, until there is none.
Fit Fitter::improve(Fit fit, std::span<const Recomputation> recomputations) const {
  const auto key_of = [](const std::vector<Plan::Stage>& stages) {
    std::vector<int> key;
    for (const auto [first_node, recomputation] : stages)
      key.insert(key.end(), {first_node, static_cast<int>(recomputation)});
    return key;
  };
  std::set<std::vector<int>> tried{key_of(fit.plan.stages)};
  const std::size_t layouts_max = polishing_work_max / size_;
  std::size_t layouts = 0;
  const auto may_go_on = [&] { return layouts < layouts_max && tried.size() < 8 * layouts_max; };
  // A step takes at least as long as its busiest device computes.
  const auto is_too_slow = [&](const Plan& plan) {
    constexpr double error_max = 1.1;
    return fit.fits() && search_.busiest_seconds(plan) * std::ranges::max(fit.busy_seconds) >
                             search_.busiest_seconds(fit.plan) * fit.seconds * error_max;
  };
  const auto place_count = static_cast<int>(search_.places().size());
  for (int distance = 0; distance < place_count && may_go_on(); ++distance) {
    Plan plan = fit.plan;
    for (std::vector<Plan::Stage>& stages : neighbours(fit.plan, distance, recomputations)) {
      if (!may_go_on() || !tried.insert(key_of(stages)).second) continue;
      plan.stages = std::move(stages);
      if (!search_.keeps_pins(plan) || is_too_slow(plan)) continue;
      ++layouts;
      if (Fit trial = measure_(plan); trial.is_better_than(fit)) {
        fit = std::move(trial);
        distance = -1;
        break;
      }
    }
  }
  return fit;
}

/// The plans in which a cut lies `distance` places away and the one beside it no further, also with each of
/// `recomputations` in the stages on either side. None makes a stage empty.
std::vector<std::vector<Plan::Stage>> Fitter::neighbours(
    const Plan& plan, int distance, std::span<const Recomputation> recomputations) const {
  const std::vector<graph::Origin> places = search_.places();
  std::vector<std::vector<Plan::Stage>> found;
  const auto move = [&](std::vector<Plan::Stage>& stages, int stage, int by) {
    graph::Origin& node = stages[stage].first_node;
    const auto place = std::ranges::lower_bound(places, node) - places.begin() + by;
    if (by == 0) return true;
    if (place < 0 || place >= std::ssize(places) || std::ranges::binary_search(search_.required(), node))
      return false;
    node = places[place];
    return true;
  };
  const auto add = [&](int stage, int by, int next_by) {
    std::vector<Plan::Stage> stages = plan.stages;
    const int last = stage + (next_by != 0 ? 1 : 0);
    if (last >= plan.stage_count() || !move(stages, stage, by) || !move(stages, last, next_by)) return;
    for (int moved = stage; by != 0 && moved <= last; ++moved) {
      const graph::Origin end = moved + 1 < plan.stage_count() ? stages[moved + 1].first_node : places.back();
      if (stages[moved].first_node <= stages[moved - 1].first_node || stages[moved].first_node >= end) return;
    }
    found.push_back(stages);
    for (const Recomputation before : recomputations) {
      for (const Recomputation after : recomputations) {
        stages[stage - 1].recomputation = before;
        stages[stage].recomputation = after;
        found.push_back(stages);
      }
    }
  };
  for (int other = 0; other <= distance; ++other) {
    for (int stage = 1; stage < plan.stage_count(); ++stage) {
      for (const int by : {distance, -distance}) {
        for (const int other_by : {other, -other}) {
          add(stage, by, other_by);
          if (other != 0) add(stage, other_by, by);
        }
      }
    }
  }
  return found;
}

}  // namespace troupe::pipeline
