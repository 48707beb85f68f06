#include "pipeline/compile/layout/task_operations.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>

#include "kernels/routine.h"

namespace troupe::pipeline {
namespace {

class OperationAssigner {
 public:
  OperationAssigner(const Dataflow& flow, const Plan& plan) : flow_(flow), plan_(plan) {}

  TaskOperations assign() && {
    add_tasks();
    find_homes();
    for (int stage = 0; flow_.trains && stage < plan_.stage_count(); ++stage) add_recomputation(stage);
    for (std::size_t task = 0; task < chosen_.size(); ++task) {
      add_ancestors(chosen_[task], std::mem_fn(&Operation::floating), chosen_[task]);
      result_.tasks[task].operations.assign(chosen_[task].begin(), chosen_[task].end());
      if (result_.tasks[task].pass != Pass::forward) put_off_repeats(result_.tasks[task].operations);
    }
    return std::move(result_);
  }

 private:
  using Operation = Dataflow::Operation;

  void add_tasks() {
    splits_.resize(plan_.stage_count());
    for (const Action& action : plan_.schedule.actions | std::views::join) {
      if (action.pass == Pass::weight_gradient) splits_[action.stage] = true;
    }
    for (int stage = 0; stage < plan_.stage_count(); ++stage) {
      result_.forward_tasks.push_back(static_cast<int>(result_.tasks.size()));
      result_.tasks.push_back({stage, Pass::forward});
      if (!flow_.trains) continue;
      result_.tasks.push_back({stage, splits_[stage] ? Pass::input_gradient : Pass::backward});
      if (splits_[stage]) result_.tasks.push_back({stage, Pass::weight_gradient});
    }
    chosen_.resize(result_.tasks.size());
  }

  /// I has what another stage waits for, and a chunked loss. W has the rest of the backward pass.
  void find_homes() {
    std::vector<bool> awaited(flow_.operations.size());
    result_.homes.resize(flow_.operations.size());
    for (auto index = static_cast<int>(flow_.operations.size()); index-- > 0;) {
      const Operation& operation = flow_.operations[index];
      if (operation.floating) continue;
      const int stage = plan_.stage_of(operation.origin);
      if (operation.origin == flow_.chunked_loss) awaited[index] = true;
      const int phase = !operation.backward ? 0 : awaited[index] || !splits_[stage] ? 1 : 2;
      chosen_[result_.homes[index] = result_.forward_tasks[stage] + phase].insert(index);
      for_each_producer(index, [&](int producer) {
        if (awaited[index] || plan_.stage_of(flow_.operations[producer].origin) != stage)
          awaited[producer] = true;
      });
    }
  }

  /// Nothing is repeated twice: W reads what I has repeated. If all is, I does it for both, since W's part
  /// would need most of I's.
  void add_recomputation(int stage) {
    const Recomputation recomputation = plan_.stages[stage].recomputation;
    if (recomputation == Recomputation::none) return;
    const int forward = result_.forward_tasks[stage];
    std::set<int>& first = chosen_[forward + 1];
    const auto repeats = [&](const Operation& operation) {
      const int index = flow_.index_of(operation);
      const bool repeatable = !operation.call.routine || operation.call.routine->repeatable;
      return (recomputation == Recomputation::all ? repeatable : operation.cheap) && !operation.floating &&
             result_.homes[index] == forward && !first.contains(index);
    };
    add_ancestors(first, repeats, first);
    if (splits_[stage]) {
      std::set<int>& second = chosen_[forward + 2];
      add_ancestors(second, repeats, recomputation == Recomputation::all ? first : second);
    }
  }

  template <class Predicate>
  void add_ancestors(const std::set<int>& roots, Predicate repeats, std::set<int>& into) const {
    for (std::vector<int> open{roots.begin(), roots.end()}; !open.empty();) {
      const int index = open.back();
      open.pop_back();
      for_each_producer(index, [&](int producer) {
        if (repeats(flow_.operations[producer]) && into.insert(producer).second) open.push_back(producer);
      });
    }
  }

  /// Moves each forward operation of a backward task to just before its first reader, so that few of their
  /// outputs are there at once.
  void put_off_repeats(std::vector<int>& operations) const {
    std::unordered_map<int, int> turns;
    for (const int index : operations | std::views::reverse) {
      int& turn = turns.try_emplace(index, index).first->second;
      if (flow_.operations[index].backward) turn = index;
      for_each_producer(index, [&](int producer) {
        int& earliest = turns.try_emplace(producer, turn).first->second;
        earliest = std::min(earliest, turn);
      });
    }
    std::ranges::stable_sort(operations, {}, [&](int index) { return turns.at(index); });
  }

  template <class Visit>
  void for_each_producer(int index, const Visit& visit) const {
    for (const Dataflow::Access& input : flow_.operations[index].inputs) {
      if (const Operation* producer = flow_.producer(input.buffer)) visit(flow_.index_of(*producer));
    }
  }

  const Dataflow& flow_;
  const Plan& plan_;
  TaskOperations result_;
  std::vector<bool> splits_;           ///< By stage: whether its schedule has W apart from I.
  std::vector<std::set<int>> chosen_;  ///< By task: its operations.
};

/// Whether it is the last task of its device, and no stage waits for it.
bool ends_step(const TaskOperations::Task& task, const Plan& plan) {
  const std::vector<Action>& actions = plan.schedule.actions[plan.rank_of(task.stage)];
  return (task.pass == Pass::weight_gradient || (task.pass == Pass::backward && task.stage == 0)) &&
         actions.back().stage == task.stage &&
         actions.back().micro_batch + 1 == plan.schedule.micro_batch_count;
}

/// The last bucket travels with nothing to hide it, so there are many, but none of a trifling size.
std::vector<std::vector<int>> buckets_of(const std::vector<int>& operations, const Dataflow& flow,
                                         const Device& device) {
  constexpr std::size_t buckets_max = 16;
  const Bytes bucket_min{std::clamp(device.capacity.value_or(1_GiB), 4_KiB, 1_GiB).count() / 4096};
  std::unordered_map<Dataflow::BufferIndex, int> last_writers;
  Bytes left;
  for (const int index : operations) {
    const Dataflow::BufferIndex output = flow.operations[index].output;
    if (flow.state(output) != nullptr && last_writers.insert_or_assign(output, index).second)
      left += flow.buffers[output].size;
  }
  const Bytes wanted = std::max(Bytes{left.count() / buckets_max}, bucket_min);
  std::vector<std::vector<int>> buckets(1);
  for (Bytes filled; const int index : operations) {
    buckets.back().push_back(index);
    const auto writer = last_writers.find(flow.operations[index].output);
    if (writer == last_writers.end() || writer->second != index) continue;
    filled += flow.buffers[writer->first].size;
    if (filled < wanted || left - filled < bucket_min) continue;
    left -= std::exchange(filled, {});
    buckets.emplace_back();
  }
  return buckets;
}

}  // namespace

TaskOperations assign_operations(const Dataflow& flow, const Plan& plan) {
  return OperationAssigner{flow, plan}.assign();
}

TaskOperations divide_into_buckets(const TaskOperations& whole, const Dataflow& flow, const Plan& plan) {
  TaskOperations divided{.homes = whole.homes};
  for (int number = 0; const TaskOperations::Task& task : whole.tasks) {
    if (task.pass == Pass::forward) divided.forward_tasks.push_back(static_cast<int>(divided.tasks.size()));
    std::vector<std::vector<int>> buckets =
        ends_step(task, plan) ? buckets_of(task.operations, flow, plan.device_of(task.stage))
                              : std::vector(1, task.operations);
    for (auto left = static_cast<int>(buckets.size()); std::vector<int> & operations : buckets) {
      for (const int index : operations) {
        if (whole.homes[index] == number) divided.homes[index] = static_cast<int>(divided.tasks.size());
      }
      divided.tasks.push_back({task.stage, task.pass, std::move(operations), --left});
    }
    ++number;
  }
  return divided;
}

}  // namespace troupe::pipeline
