#include "pipeline/plan/migration_plan.h"

#include <algorithm>
#include <list>
#include <map>

#include "base/errors.h"

namespace troupe::pipeline {
namespace {

class MigrationPlanner {
 public:
  MigrationPlanner(const StatePlacement& before, const StatePlacement& after) {
    const std::vector<int> place_of_rank = list_places(before.devices, after.devices);
    std::map<StateKey, Pending> by_key;
    for (const auto& [key, rank, size, contents] : before.tensors) {
      by_key[key].leaving.push_back(add_copy({rank, size}));
      held_[rank] += size;
    }
    for (const auto& [key, rank, size, contents] : after.tensors) {
      const auto known = by_key.find(key);
      result_.heirs.push_back(
          known != by_key.end()
              ? std::optional{find_copy(known->second, {place_of_rank[rank], size, contents})}
              : std::nullopt);
    }
    for (auto& [key, pending] : by_key) open(std::move(pending));
  }

  MigrationPlan plan() && {
    while (!pending_.empty()) {
      if (pending_.remove_if([this](const Pending& pending) { return run(pending); }) == 0) make_way();
    }
    return std::move(result_);
  }

 private:
  /// What is to be done with the copies of one tensor.
  struct Pending {
    std::optional<int> staying;
    std::vector<int> leaving;
    std::vector<int> wanted;

    int source() const { return staying ? *staying : leaving.back(); }
  };

  std::vector<int> list_places(const std::vector<Device>& before, const std::vector<Device>& after) {
    std::vector<Device>& places = result_.places = before;
    std::vector<int> place_of_rank;
    for (auto device = after.begin(); const std::optional<int> match : match_devices(before, after)) {
      if (!match) places.push_back(*device);
      place_of_rank.push_back(match.value_or(static_cast<int>(places.size()) - 1));
      std::optional<Bytes>& capacity = places[place_of_rank.back()].capacity;
      capacity = std::max(capacity, device++->capacity);
    }
    places.push_back({.threads = 1});
    held_.resize(places.size());
    return place_of_rank;
  }

  int add_copy(const MigrationPlan::Copy& copy) {
    result_.copies.push_back(copy);
    return static_cast<int>(result_.copies.size()) - 1;
  }

  int place_of(int copy) const { return result_.copies[copy].place; }

  int find_copy(Pending& pending, const MigrationPlan::Copy& wanted) {
    const auto there = std::ranges::find_if(pending.leaving, [&](int copy) {
      return place_of(copy) == wanted.place && result_.copies[copy].size == wanted.size;
    });
    if (there == pending.leaving.end()) {
      result_.moved += wanted.contents;
      return pending.wanted.emplace_back(add_copy(wanted));
    }
    pending.staying = *there;
    pending.leaving.erase(there);
    return *pending.staying;
  }

  /// Frees at once all that is neither kept nor needed as the source.
  void open(Pending pending) {
    const std::size_t needed_count = !pending.wanted.empty() && !pending.staying ? 1 : 0;
    for (; pending.leaving.size() > needed_count; pending.leaving.erase(pending.leaving.begin()))
      add_step({std::nullopt, pending.leaving.front(), true});
    if (!pending.wanted.empty()) pending_.push_back(std::move(pending));
  }

  std::optional<int> place_without_room(const Pending& pending) const {
    std::map<int, Bytes> arriving;
    for (const int copy : pending.wanted) {
      const auto [place, size, contents] = result_.copies[copy];
      arriving[place] += size;
      if (held_[place] + arriving[place] > *result_.places[place].capacity) return place;
    }
    return std::nullopt;
  }

  bool run(const Pending& pending) {
    if (place_without_room(pending)) return false;
    for (const int copy : pending.wanted)
      add_step({copy, pending.source(), !pending.staying && copy == pending.wanted.back()});
    return true;
  }

  /// The new placement fit, so a device with no room still has something that is leaving.
  void make_way() {
    const std::optional<int> full = place_without_room(pending_.front());
    const auto in_the_way = std::ranges::find_if(pending_, [&](const Pending& pending) {
      return !pending.staying && place_of(pending.source()) == full;
    });
    ensure(in_the_way != pending_.end(), "the new plan's state fits its devices");
    int& source = in_the_way->leaving.back();
    MigrationPlan::Copy parked = result_.copies[in_the_way->wanted.front()];
    parked.place = static_cast<int>(result_.places.size()) - 1;
    const int spilled = add_copy(parked);
    add_step({spilled, std::exchange(source, spilled), true});
  }

  void add_step(const MigrationPlan::Step& step) {
    if (step.destination) held_[place_of(*step.destination)] += result_.copies[*step.destination].size;
    if (step.frees_source) held_[place_of(step.source)] -= result_.copies[step.source].size;
    result_.steps.push_back(step);
  }

  MigrationPlan result_;
  std::vector<Bytes> held_;  ///< By place.
  std::list<Pending> pending_;
};

}  // namespace

std::vector<std::optional<int>> match_devices(std::span<const Device> before, std::span<const Device> after) {
  std::multimap<std::string, int> unmatched;
  for (int rank = 0; const Device& device : before) unmatched.emplace(to_string(device), rank++);
  std::vector<std::optional<int>> matches;
  for (const Device& device : after) {
    const auto [first, end] = unmatched.equal_range(to_string(device));
    matches.push_back(first != end ? std::optional{unmatched.extract(first).mapped()} : std::nullopt);
  }
  return matches;
}

MigrationPlan plan_migration(const StatePlacement& before, const StatePlacement& after) {
  return MigrationPlanner{before, after}.plan();
}

}  // namespace troupe::pipeline
