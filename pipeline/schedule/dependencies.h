#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "pipeline/schedule/schedule.h"

namespace troupe::pipeline {

/// The action whose result this one reads; none for the first stage's forward. An input gradient stands also
/// for the B that holds it.
inline std::optional<Action> input_of(const Action& action, int stage_count) {
  const auto [stage, pass, micro_batch] = action;
  if (pass == Pass::forward) {
    return stage == 0 ? std::nullopt : std::optional{Action{stage - 1, Pass::forward, micro_batch}};
  }
  if (pass == Pass::weight_gradient) return Action{stage, Pass::input_gradient, micro_batch};
  if (stage == stage_count - 1) return Action{stage, Pass::forward, micro_batch};
  return Action{stage + 1, Pass::input_gradient, micro_batch};
}

/// The other stage that reads this action's result, if there is one.
inline std::optional<int> reading_stage(const Action& action, int stage_count) {
  const int stage = action.stage + (action.pass == Pass::forward ? 1 : -1);
  if (action.pass == Pass::weight_gradient || stage < 0 || stage == stage_count) return std::nullopt;
  return stage;
}

/// A value for each action. B shares the place of I, since they have the same readers.
template <class Value>
class ActionTable {
 public:
  ActionTable(int stage_count, int micro_batch_count, const Value& initial = {})
      : micro_batch_count_(micro_batch_count), values_(places * stage_count * micro_batch_count, initial) {}

  Value& operator[](const Action& action) { return values_[index_of(action)]; }
  const Value& operator[](const Action& action) const { return values_[index_of(action)]; }

 private:
  static constexpr std::size_t places = 3;

  std::size_t index_of(const Action& action) const {
    const Pass place = action.pass == Pass::backward ? Pass::input_gradient : action.pass;
    return (action.stage * micro_batch_count_ + action.micro_batch) * places +
           static_cast<std::size_t>(place);
  }

  std::size_t micro_batch_count_;
  std::vector<Value> values_;
};

}  // namespace troupe::pipeline
