#include "pipeline/schedule/squeeze.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <span>
#include <utility>

#include "base/errors.h"
#include "pipeline/schedule/dependencies.h"

namespace troupe::pipeline {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

/// One pass of one stage. Its micro-batches run in order, so only the first that is left is a candidate.
struct Lane {
  struct Entry {
    int position;  ///< In the rank's pattern.
    double held;   ///< After this action, if the rank follows its pattern from now on.
  };

  Action next;
  double time = 0;
  double growth = 0;
  std::vector<Entry> entries;

  bool finished() const { return next.micro_batch == std::ssize(entries); }
  int position() const { return entries[next.micro_batch].position; }
};

/// What is left of one rank's pattern.
class Backlog {
 public:
  Backlog(const std::vector<Action>& pattern, const Costs& costs, double limit) : limit_(limit) {
    double held = 0;
    for (int position = 0; const Action& action : pattern) {
      Lane& lane = lane_of(action, costs.stages[action.stage]);
      held += lane.growth;
      work_ += lane.time;
      lane.entries.push_back({position++, held});
    }
  }

  std::span<Lane> lanes() { return lanes_; }
  double work() const { return work_; }

  bool has_room_for(const Lane& lane) {
    if (lane.growth <= 0) return true;
    bool room = fits(held_ + lane.growth, limit_);
    visit_growth_before(lane, [&](const Lane::Entry& passed) {
      return room = room && fits(passed.held + lane.growth, limit_);
    });
    return room;
  }

  Action take(Lane& lane) {
    visit_growth_before(lane, [&](Lane::Entry& passed) {
      passed.held += lane.growth;
      return true;
    });
    held_ += lane.growth;
    return {lane.next.stage, lane.next.pass, lane.next.micro_batch++};
  }

 private:
  Lane& lane_of(const Action& action, const StageCosts& costs) {
    const auto found = std::ranges::find_if(lanes_, [&](const Lane& lane) {
      return lane.next.stage == action.stage && lane.next.pass == action.pass;
    });
    if (found != lanes_.end()) return *found;
    return lanes_.emplace_back(Lane{action, costs.time_of(action.pass), costs.growth_of(action.pass)});
  }

  /// Visits the actions that take memory and that the lane's next would pass, while `visit` returns true.
  template <class Visit>
  void visit_growth_before(const Lane& lane, const Visit& visit) {
    const int position = lane.position();
    for (Lane& other : lanes_) {
      if (other.growth <= 0) continue;
      for (Lane::Entry& entry : std::span(other.entries).subspan(other.next.micro_batch)) {
        if (entry.position >= position) break;
        if (!visit(entry)) return;
      }
    }
  }

  std::vector<Lane> lanes_;
  double limit_;
  double held_ = 0;
  double work_ = 0;
};

class Squeezer {
 public:
  Squeezer(const Schedule& pattern, const Costs& costs, const std::vector<double>& limits,
           const Patience& patience)
      : pattern_(pattern),
        hop_(costs.hop),
        patience_(patience),
        ends_(pattern.stage_count(), pattern.micro_batch_count, never) {
    for (int rank = 0; rank < pattern.rank_count(); ++rank) {
      ranks_.push_back({Backlog(pattern.actions[rank], costs, limits[rank])});
    }
  }

  Schedule run() {
    wake_ups_.emplace(0, pattern_.rank_of_stage[0]);
    while (!wake_ups_.empty()) {
      const auto [now, rank] = wake_ups_.top();
      wake_ups_.pop();
      if (ranks_[rank].free_at > now) continue;
      if (Lane* lane = choose(ranks_[rank], now)) start(rank, *lane, now);
    }
    Schedule result{pattern_.name, pattern_.micro_batch_count, pattern_.rank_of_stage};
    for (int rank = 0; rank < pattern_.rank_count(); ++rank) {
      ensure(ranks_[rank].row.size() == pattern_.actions[rank].size(), "a valid pattern runs to its end");
      result.actions.push_back(std::move(ranks_[rank].row));
    }
    return result;
  }

 private:
  struct Rank {
    Backlog backlog;
    std::vector<Action> row;
    double free_at = 0;
    double idle = 0;  ///< Between its first start and `free_at`.
  };

  /// Known once the input's action has started.
  double arrival_of(const Action& action) const {
    const auto input = input_of(action, pattern_.stage_count());
    if (!input) return 0;
    return ends_[*input] +
           (pattern_.rank_of_stage[input->stage] == pattern_.rank_of_stage[action.stage] ? 0 : hop_);
  }

  /// The lane that can start and is first in the pattern, unless it is better to wait for an earlier one.
  Lane* choose(Rank& rank, double now) const {
    Lane* first = nullptr;
    const auto precedes_first = [&](const Lane& lane) {
      return !lane.finished() && (first == nullptr || lane.position() < first->position());
    };
    for (Lane& lane : rank.backlog.lanes()) {
      if (precedes_first(lane) && arrival_of(lane.next) <= now && rank.backlog.has_room_for(lane))
        first = &lane;
    }
    if (first == nullptr) return nullptr;
    const bool waits = std::ranges::any_of(rank.backlog.lanes(), [&](const Lane& lane) {
      return precedes_first(lane) && is_worth_waiting_for(lane.next, rank, now, first->time) &&
             rank.backlog.has_room_for(lane);
    });
    return waits ? nullptr : first;
  }

  bool is_worth_waiting_for(const Action& action, const Rank& rank, double now, double filler_time) const {
    const double arrival = arrival_of(action);
    const double gap = arrival - now;
    if (gap <= 0 || gap >= filler_time) return false;
    if (patience_.spares_last && action.micro_batch == pattern_.micro_batch_count - 1) return true;
    const double least_span = rank.backlog.work() + rank.idle + (arrival - rank.free_at);
    return gap < patience_.gap_share * filler_time && least_span <= patience_.span_max;
  }

  void start(int rank_index, Lane& lane, double now) {
    Rank& rank = ranks_[rank_index];
    if (!rank.row.empty()) rank.idle += now - rank.free_at;
    const Action action = rank.row.emplace_back(rank.backlog.take(lane));
    rank.free_at = ends_[action] = now + lane.time;
    wake_ups_.emplace(rank.free_at, rank_index);
    if (const auto reader = reading_stage(action, pattern_.stage_count())) {
      const int reading_rank = pattern_.rank_of_stage[*reader];
      if (reading_rank != rank_index) wake_ups_.emplace(rank.free_at + hop_, reading_rank);
    }
  }

  using WakeUp = std::pair<double, int>;

  const Schedule& pattern_;
  double hop_;
  Patience patience_;
  ActionTable<double> ends_;
  std::vector<Rank> ranks_;
  std::priority_queue<WakeUp, std::vector<WakeUp>, std::greater<>> wake_ups_;
};

}  // namespace

Schedule squeeze(const Schedule& pattern, const Costs& costs, const std::vector<double>& activation_limits,
                 const Patience& patience) {
  return Squeezer(pattern, costs, activation_limits, patience).run();
}

}  // namespace troupe::pipeline
