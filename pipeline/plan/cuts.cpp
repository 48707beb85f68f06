#include "pipeline/plan/cuts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "kernels/contracts.h"

namespace troupe::pipeline {
namespace {

using graph::Origin;

constexpr double unbounded = std::numeric_limits<double>::infinity();

double amount(Bytes bytes) { return static_cast<double>(bytes.count()); }

void pin(std::optional<int>& rank, const graph::ModelNode& node) {
  if (!node.pinned_rank) return;
  if (rank.value_or(*node.pinned_rank) != node.pinned_rank) {
    refuse("{} cannot be pinned apart from the node before it, since one fused operation spans both",
           quote(node.name));
  }
  rank = node.pinned_rank;
}

void keep_distinct(std::vector<int>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

Recomputation next(Recomputation recomputation) {
  return recomputation == Recomputation::none ? Recomputation::cheap : Recomputation::all;
}

Cost repeated_cost(Recomputation recomputation, const Cost& forward, const Cost& cheap) {
  return recomputation == Recomputation::all     ? forward
         : recomputation == Recomputation::cheap ? cheap
                                                 : Cost{};
}

bool may_work_in_place(const kernels::Call& call) {
  for (std::size_t input = 0; input < call.inputs.size(); ++input) {
    if (kernels::may_overwrite(call, input)) return true;
  }
  return false;
}

}  // namespace

/// A run of groups that grows, with what it would cost as a stage. One that grows towards the model's start
/// knows only its `least_bytes` and `compute_seconds`, which never shrink at either end.
class CutSearch::Range {
 public:
  using Measure = double (Range::*)(const Room&, Recomputation) const;

  explicit Range(const CutSearch& search) : search_(search), marks_(search.values_.size()) {}

  void restart(int first) {
    first_ = first;
    ++generation_;
    sums_ = {};
  }

  void extend(const Group& group) {
    for (std::size_t phase = 0; phase < group.costs.size(); ++phase) sums_.costs[phase] += group.costs[phase];
    for (const int index : group.reads) {
      const Value& value = search_.values_[index];
      if (value.home < first_)
        (value.is_state ? sums_.state : sums_.received) += unseen_bytes(index, &Marks::read);
    }
    sums_.cheap_cost += group.cheap_cost;
    for (const int index : group.saves) {
      const double bytes = unseen_bytes(index, &Marks::saved);
      sums_.saved += bytes;
      const Value& value = search_.values_[index];
      if (!value.is_cheap || value.home < first_) sums_.expensive += bytes;
    }
    for (const int index : group.keeps) sums_.kept += unseen_bytes(index, &Marks::kept);
    sums_.sent += group.passed_on_bytes;
    for (const int index : group.last_uses) {
      if (search_.values_[index].home >= first_) sums_.sent -= search_.values_[index].bytes;
    }
    sums_.workspace = std::max(sums_.workspace, group.workspace_bytes);
    sums_.operands = std::max(sums_.operands, group.operand_bytes);
  }

  double compute_seconds(const Room& room, Recomputation recomputation) const {
    const auto& [forward, input_gradient, weight_gradient] = sums_.costs;
    Cost all = repeated_cost(recomputation, forward, sums_.cheap_cost);
    return room.speed.seconds(((all += forward) += input_gradient) += weight_gradient);
  }

  /// The first that the room allows with which `measure` is within its budget, or else the leanest.
  Recomputation needed(const Room& room, Measure measure) const {
    return first_within(room.budget_bytes, room, measure);
  }
  Recomputation leanest(const Room& room, Measure measure) const { return first_within(0, room, measure); }

  double transfer_seconds(const Room& room) const {
    return (sums_.received + sums_.sent) * (search_.trains_ ? 2 : 1) / room.speed.link.bytes_per_second;
  }

  double least_bytes(const Room& room, Recomputation recomputation) const {
    return held_bytes(room, recomputation, 0);
  }

  /// A higher floor, for a range that grows only towards the model's end.
  double least_bytes_from_here(const Room& room, Recomputation recomputation) const {
    return held_bytes(room, recomputation, sums_.received);
  }

  double bytes(const Room& room, Recomputation recomputation) const {
    const double scratch =
        std::max(sums_.workspace, sums_.operands - sums_.received - sums_.sent - saved(recomputation));
    return held_bytes(room, recomputation, sums_.received) + sums_.sent * (search_.trains_ ? 1 : 2) + scratch;
  }

  Stage stage(const Room& room, Origin first_node, Recomputation recomputation) const {
    const auto seconds = [&](Phase phase) {
      return room.speed.seconds(sums_.costs[static_cast<int>(phase)]);
    };
    StageCosts costs{seconds(Phase::forward), seconds(Phase::input_gradient), seconds(Phase::weight_gradient),
                     0, 0};
    if (recomputation == Recomputation::cheap) costs.weight_gradient += room.speed.seconds(sums_.cheap_cost);
    // Nothing waits for the first stage's gradients.
    if (first_ == 0) costs.weight_gradient += std::exchange(costs.input_gradient, 0);
    if (recomputation == Recomputation::all) costs.input_gradient += costs.forward;
    return {first_node, recomputation, bytes(room, recomputation), costs, sums_.sent};
  }

 private:
  struct Sums {
    std::array<Cost, 3> costs;
    Cost cheap_cost;
    double state = 0;
    double received = 0;
    double sent = 0;
    double saved = 0;
    double expensive = 0;  ///< What is saved, and is not cheap for this stage to compute.
    double kept = 0;
    double workspace = 0;
    double operands = 0;
  };

  /// The latest generations that counted a value.
  struct Marks {
    int read = 0;
    int saved = 0;
    int kept = 0;
  };

  double unseen_bytes(int value, int Marks::* mark) {
    return std::exchange(marks_[value].*mark, generation_) == generation_ ? 0 : search_.values_[value].bytes;
  }

  Recomputation first_within(double budget, const Room& room, Measure measure) const {
    Recomputation best = room.least;
    double least = (this->*measure)(room, best);
    for (Recomputation tried = best; tried != room.most && least > budget;) {
      tried = next(tried);
      if (const double bytes = (this->*measure)(room, tried); bytes < least) least = bytes, best = tried;
    }
    return best;
  }

  /// What the backward pass of one micro-batch starts from.
  double saved(Recomputation recomputation) const {
    return recomputation == Recomputation::cheap ? sums_.expensive : sums_.saved;
  }

  double held_bytes(const Room& room, Recomputation recomputation, double received) const {
    if (!search_.trains_) return sums_.state + 2 * received;
    // The first stage's W is its whole backward pass.
    const double kept = std::min(sums_.kept, first_ == 0 ? saved(recomputation) : sums_.saved);
    double most = 0;
    for (const auto [input_gradients, weight_gradients] : room.backlogs) {
      const double waiting = recomputation == Recomputation::all ? input_gradients * received + sums_.saved
                                                                 : input_gradients * saved(recomputation);
      most = std::max(most, waiting + weight_gradients * kept);
    }
    return sums_.state + most;
  }

  const CutSearch& search_;
  int first_ = 0;
  int generation_ = 0;
  Sums sums_;
  std::vector<Marks> marks_;  ///< By value.
};

// A goal gives what a range costs as a stage, and a floor under that for every range that contains it.

struct CutSearch::LeastTime {
  static Recomputation choose(const Range& range, const Room& room) {
    return range.needed(room, &Range::bytes);
  }

  static double cost(const Range& range, const Room& room) {
    const Recomputation chosen = choose(range, room);
    if (range.bytes(room, chosen) > room.budget_bytes) return unbounded;
    return range.compute_seconds(room, chosen) + range.transfer_seconds(room);
  }

  static double floor(const Range& range, const Room& room, Range::Measure bytes) {
    const Recomputation least = range.needed(room, bytes);
    return (range.*bytes)(room, least) > room.budget_bytes ? unbounded : range.compute_seconds(room, least);
  }
};

struct CutSearch::LeastMemory {
  static Recomputation choose(const Range& range, const Room& room) {
    return range.leanest(room, &Range::bytes);
  }

  static double cost(const Range& range, const Room& room) {
    return range.bytes(room, choose(range, room)) / std::max(room.budget_bytes, 1.0);
  }

  static double floor(const Range& range, const Room& room, Range::Measure bytes) {
    return (range.*bytes)(room, range.leanest(room, bytes)) / std::max(room.budget_bytes, 1.0);
  }
};

CutSearch::CutSearch(const Dataflow& flow, const Options& options)
    : required_(options.required), node_count_(options.node_count), trains_(flow.trains) {
  const bool has_pins = std::ranges::any_of(
      options.nodes, [](const graph::ModelNode& node) { return node.pinned_rank.has_value(); });
  const std::vector<Origin> worthwhile = places_worth_cutting(flow, node_count_, has_pins);
  std::set<Origin> starts{worthwhile.begin(), worthwhile.end()};
  starts.insert(required_.begin(), required_.end());
  starts.insert(0);
  for (const Origin start : starts) groups_.push_back({start, std::ranges::binary_search(required_, start)});
  add_operations(flow, options);
}

void CutSearch::add_operations(const Dataflow& flow, const Options& options) {
  values_.resize(flow.buffers.size());
  std::map<StateKey, int> state;
  std::set<graph::ParameterIndex> owned;
  // A weight that the passes read only in 16 bits is held in full too, beside the optimizer's state.
  std::set<StateKey> read;
  for (int buffer = 0; buffer < std::ssize(flow.buffers); ++buffer) {
    if (const StateKey* key = flow.state(buffer)) read.insert(*key);
  }
  const auto state_value = [&](const StateKey& key, int buffer) {
    const auto [entry, added] = state.try_emplace(key, buffer);
    if (added) {
      const bool owner = key.kind == StateKey::Kind::gradient && owned.insert(key.parameter).second;
      const double extras = options.moment_count + (read.contains({.parameter = key.parameter}) ? 0 : 1);
      values_[buffer] = {amount(flow.buffers[buffer].size) * (owner ? 1 + extras : 1), -1, true};
    }
    return entry->second;
  };

  std::vector<int> last_readers(values_.size(), -1);
  for (const Dataflow::Operation& operation : flow.operations) {
    if (operation.floating) continue;
    const auto here =
        static_cast<int>(std::ranges::upper_bound(groups_, operation.origin, {}, &Group::first_node) -
                         groups_.begin()) -
        1;
    Group& group = groups_[here];
    if (operation.origin < std::ssize(options.nodes)) pin(group.pinned_rank, options.nodes[operation.origin]);
    const Phase phase = flow.phase_of(operation);
    group.costs[static_cast<int>(phase)] += operation.cost;
    if (operation.cheap) group.cheap_cost += operation.cost;
    const double workspace = amount(operation.workspace_bytes(options.device));
    std::set<int> operands;
    if (flow.state(operation.output) == nullptr) {
      values_[operation.output] = {amount(flow.buffers[operation.output].size), here, false, operation.cheap};
      if (!flow.trains || !may_work_in_place(operation.call)) operands.insert(operation.output);
    }
    for (const auto [buffer, offset] : operation.inputs) {
      const Dataflow::Operation* producer = flow.producer(buffer);
      if (const StateKey* key = flow.state(buffer)) {
        group.reads.push_back(state_value(*key, buffer));
      } else if (producer != nullptr ? !producer->floating && !producer->backward
                                     : std::holds_alternative<graph::Input>(flow.buffers[buffer].source)) {
        values_[buffer].bytes = amount(flow.buffers[buffer].size);
        group.reads.push_back(buffer);
        if (operation.backward) group.saves.push_back(buffer);
        last_readers[buffer] = std::max(last_readers[buffer], here);
      }
      if (producer != nullptr) operands.insert(buffer);
      if (producer != nullptr && phase == Phase::weight_gradient && operation.origin != flow.chunked_loss)
        group.keeps.push_back(buffer);
    }
    double operand_bytes = workspace;
    for (const int buffer : operands) operand_bytes += amount(flow.buffers[buffer].size);
    group.workspace_bytes = std::max(group.workspace_bytes, workspace);
    group.operand_bytes = std::max(group.operand_bytes, operand_bytes);
  }

  for (const Dataflow::Output& output : flow.outputs)
    last_readers[output.buffer] = static_cast<int>(groups_.size());
  note_last_readers(last_readers);
  for (Group& group : groups_) {
    for (std::vector<int>* values : {&group.reads, &group.saves, &group.keeps}) keep_distinct(*values);
  }
}

void CutSearch::note_last_readers(const std::vector<int>& last_readers) {
  for (int index = 0; index < std::ssize(values_); ++index) {
    const Value& value = values_[index];
    if (value.home < 0 || last_readers[index] <= value.home) continue;
    groups_[value.home].passed_on_bytes += value.bytes;
    if (last_readers[index] < std::ssize(groups_)) groups_[last_readers[index]].last_uses.push_back(index);
  }
}

std::vector<Origin> CutSearch::places() const {
  std::vector<Origin> places(groups_.size() + 1, node_count_);
  std::ranges::transform(groups_, places.begin(), &Group::first_node);
  return places;
}

/// By stage, the group before which it cannot start if no stage is to cost more than `bound`. From the last
/// to the first, each takes all that its floor allows.
template <class Goal>
std::vector<int> CutSearch::earliest_starts(std::span<const Room> rooms, double bound) const {
  std::vector<int> starts(rooms.size());
  Range range{*this};
  auto first = static_cast<int>(groups_.size());
  for (std::size_t stage = rooms.size(); stage-- > 0;) {
    for (range.restart(0); first > 0;) {
      range.extend(groups_[first - 1]);
      if (Goal::floor(range, rooms[stage], &Range::least_bytes) > bound || groups_[--first].starts_stage)
        break;
    }
    starts[stage] = first;
  }
  return starts;
}

/// The best split in which no stage costs more than `bound`. Among those with the same worst stage, it
/// prefers an even one.
template <class Goal>
std::optional<std::vector<CutSearch::Stage>> CutSearch::solve(std::span<const Room> rooms,
                                                              double bound) const {
  struct Best {
    std::pair<double, double> worst_and_squares{unbounded, unbounded};
    int last_start = 0;
  };
  const std::vector<int> earliest = earliest_starts<Goal>(rooms, bound);
  const auto group_count = static_cast<int>(groups_.size());
  // best[g][s] puts the first g groups in s stages.
  std::vector best(group_count + 1, std::vector<Best>(rooms.size() + 1));
  best[0][0].worst_and_squares = {0, 0};
  Range range{*this};
  std::vector<std::size_t> open;
  for (int first = 0; first <= group_count; ++first) {
    open.clear();
    for (std::size_t stage = 0; stage < rooms.size() && earliest[stage] <= first; ++stage) {
      const auto before = best[first][stage].worst_and_squares;
      if (before.first == unbounded) continue;
      open.push_back(stage);
      if (before < best[first][stage + 1].worst_and_squares)
        best[first][stage + 1] = {before, first};  // An empty stage.
    }
    range.restart(first);
    for (int last = first;
         last < group_count && !open.empty() && (last == first || !groups_[last].starts_stage); ++last) {
      range.extend(groups_[last]);
      std::erase_if(open, [&](std::size_t stage) {
        if (groups_[last].pinned_rank.value_or(rooms[stage].rank) != rooms[stage].rank) return true;
        const double cost = Goal::cost(range, rooms[stage]);
        if (cost > bound) return Goal::floor(range, rooms[stage], &Range::least_bytes_from_here) > bound;
        const auto [worst, squares] = best[first][stage].worst_and_squares;
        const std::pair with_this{std::max(worst, cost), squares + cost * cost};
        Best& after = best[last + 1][stage + 1];
        if (with_this < after.worst_and_squares) after = {with_this, first};
        return false;
      });
    }
  }
  if (best.back().back().worst_and_squares.first == unbounded) return std::nullopt;

  std::vector<Stage> stages(rooms.size());
  for (int end = group_count, stage = static_cast<int>(rooms.size()); stage-- > 0;) {
    const int first = best[end][stage + 1].last_start;
    range.restart(first);
    for (int group = first; group < end; ++group) range.extend(groups_[group]);
    stages[stage] = range.stage(rooms[stage], first < group_count ? groups_[first].first_node : node_count_,
                                Goal::choose(range, rooms[stage]));
    end = first;
  }
  return stages;
}

/// A tight bound leaves each stage few places to start, so this finds the least that the floors allow, and
/// relaxes it from there. At first that is by a few groups' worth, so the time is in step with their number.
template <class Goal>
std::optional<std::vector<CutSearch::Stage>> CutSearch::optimize(std::span<const Room> rooms) const {
  constexpr double loosest = 1e30;
  double allowed = loosest;
  if (earliest_starts<Goal>(rooms, allowed).front() > 0) return std::nullopt;
  const double least_slack =
      std::min(0.05, 2 * static_cast<double>(rooms.size()) / static_cast<double>(groups_.size()));
  for (double too_tight = 1 / loosest; allowed > too_tight * (1 + least_slack / 2);) {
    const double middle = std::sqrt(too_tight * allowed);
    (earliest_starts<Goal>(rooms, middle).front() > 0 ? too_tight : allowed) = middle;
  }
  for (int attempt = 0; std::ldexp(least_slack, 2 * attempt) < 16; ++attempt) {
    if (auto stages = solve<Goal>(rooms, allowed * (1 + std::ldexp(least_slack, 2 * attempt)))) return stages;
  }
  return solve<Goal>(rooms, loosest);
}

std::optional<std::vector<CutSearch::Stage>> CutSearch::fastest(std::span<const Room> rooms) const {
  return optimize<LeastTime>(rooms);
}

std::vector<CutSearch::Stage> CutSearch::tightest(std::span<const Room> rooms) const {
  std::optional<std::vector<Stage>> stages = optimize<LeastMemory>(rooms);
  if (!stages) refuse("the schedule and the cuts leave no way to keep the pinned stages on their devices");
  return *std::move(stages);
}

double CutSearch::busiest_seconds(const Plan& plan) const {
  std::vector<Cost> costs(plan.stage_count());
  for (const Group& group : groups_) {
    const int stage = plan.stage_of(group.first_node);
    for (const Cost& cost : group.costs) costs[stage] += cost;
    costs[stage] += repeated_cost(plan.stages[stage].recomputation, group.costs.front(), group.cheap_cost);
  }
  std::vector<double> seconds(plan.devices.size());
  for (int stage = 0; stage < plan.stage_count(); ++stage)
    seconds[plan.rank_of(stage)] += plan.speed_of(stage).seconds(costs[stage]);
  return std::ranges::max(seconds);
}

bool CutSearch::keeps_pins(const Plan& plan) const {
  return std::ranges::all_of(groups_, [&](const Group& group) {
    return !group.pinned_rank || group.pinned_rank == plan.rank_of(plan.stage_of(group.first_node));
  });
}

}  // namespace troupe::pipeline
