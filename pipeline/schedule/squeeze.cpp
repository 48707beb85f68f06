#include "pipeline/schedule/squeeze.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <span>
#include <utility>

#include "base/errors.h"
#include "pipeline/schedule/dependencies.h"

namespace troupe::pipeline {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

/// One pass of one stage. Its micro-batches run in order, so only the first that is left is a candidate.
struct PassQueue {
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
      PassQueue& queue = queue_of(action, costs.stages[action.stage]);
      held += queue.growth;
      work_ += queue.time;
      queue.entries.push_back({position++, held});
    }
  }

  std::span<PassQueue> queues() { return queues_; }
  double work() const { return work_; }

  bool has_room_for(const PassQueue& queue) {
    if (queue.growth <= 0) return true;
    bool room = fits(held_ + queue.growth, limit_);
    visit_growth_before(queue, [&](const PassQueue::Entry& passed) {
      return room = room && fits(passed.held + queue.growth, limit_);
    });
    return room;
  }

  Action take(PassQueue& queue) {
    visit_growth_before(queue, [&](PassQueue::Entry& passed) {
      passed.held += queue.growth;
      return true;
    });
    held_ += queue.growth;
    return {queue.next.stage, queue.next.pass, queue.next.micro_batch++};
  }

 private:
  PassQueue& queue_of(const Action& action, const StageCosts& costs) {
    const auto found = std::ranges::find_if(queues_, [&](const PassQueue& queue) {
      return queue.next.stage == action.stage && queue.next.pass == action.pass;
    });
    if (found != queues_.end()) return *found;
    return queues_.emplace_back(PassQueue{action, costs.time_of(action.pass), costs.growth_of(action.pass)});
  }

  /// Visits the actions that take memory and that the queue's next would pass, while `visit` returns true.
  template <class Visit>
  void visit_growth_before(const PassQueue& queue, const Visit& visit) {
    const int position = queue.position();
    for (PassQueue& other : queues_) {
      if (other.growth <= 0) continue;
      for (PassQueue::Entry& entry : std::span(other.entries).subspan(other.next.micro_batch)) {
        if (entry.position >= position) break;
        if (!visit(entry)) return;
      }
    }
  }

  std::vector<PassQueue> queues_;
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
      if (PassQueue* queue = choose(ranks_[rank], now)) start(rank, *queue, now);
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

  /// The queue that can start and is first in the pattern, unless it is better to wait for an earlier one.
  PassQueue* choose(Rank& rank, double now) const {
    PassQueue* first = nullptr;
    const auto precedes_first = [&](const PassQueue& queue) {
      return !queue.finished() && (first == nullptr || queue.position() < first->position());
    };
    for (PassQueue& queue : rank.backlog.queues()) {
      if (precedes_first(queue) && arrival_of(queue.next) <= now && rank.backlog.has_room_for(queue))
        first = &queue;
    }
    if (first == nullptr) return nullptr;
    const bool waits = std::ranges::any_of(rank.backlog.queues(), [&](const PassQueue& queue) {
      return precedes_first(queue) && is_worth_waiting_for(queue.next, rank, now, first->time) &&
             rank.backlog.has_room_for(queue);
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

  void start(int rank_index, PassQueue& queue, double now) {
    Rank& rank = ranks_[rank_index];
    if (!rank.row.empty()) rank.idle += now - rank.free_at;
    const Action action = rank.row.emplace_back(rank.backlog.take(queue));
    rank.free_at = ends_[action] = now + queue.time;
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
