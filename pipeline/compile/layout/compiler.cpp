#include "pipeline/compile/layout/compiler.h"

#include <numeric>
#include <ranges>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "base/errors.h"
#include "kernels/contracts.h"
#include "memory/placement.h"
#include "pipeline/compile/layout/stage_block.h"
#include "pipeline/compile/layout/task_operations.h"

namespace troupe::pipeline {
namespace {

using BufferIndex = Dataflow::BufferIndex;
using Operation = Dataflow::Operation;

/// A buffer's contents on one stage. A value that is sent or recomputed has several.
struct Instance {
  BufferIndex buffer = 0;
  int stage = 0;
  int source = 0;        ///< The stage that computes it, or the caller.
  int writer = 0;        ///< The task that computes it or, if the caller sends it, the stage's first.
  int last_reader = -1;  ///< A task of its own stage.
  bool sent = false;
  std::int64_t first = 0;  ///< The step that computes it.
  std::int64_t last = 0;   ///< The last step that touches it, in the last task that does.
  Location location;

  bool is_placed() const { return location.space != Location::Space::none; }
};

/// An operation in a task, with the instances that it touches. Literals and state have none.
struct Step {
  const Operation* operation = nullptr;
  std::vector<std::optional<int>> inputs;
  std::optional<int> output;
  int tick = 0;
  bool overwrites = false;  ///< Its output is the instance of one of its inputs.
};

/// By device, about how many ticks its tasks are divided into. A tick wastes up to its share of one
/// micro-batch, so a large step, whose blocks take long to place, gives them to the devices that hold the
/// fewest.
std::vector<int> tick_counts(const Schedule& schedule) {
  constexpr int ticks_max = 64;
  const int micro_batches = std::max(schedule.micro_batch_count, 1);
  const int affordable = std::min(ticks_max, 2048 / micro_batches);
  const int for_all = std::clamp(4096 / micro_batches / schedule.stage_count(), 1, ticks_max);
  std::vector<int> counts;
  for (const std::vector<Action>& actions : schedule.actions) {
    int held = 0;
    int held_max = 1;
    for (const Action& action : actions) {
      held += action.pass == Pass::forward ? 1 : action.pass == Pass::input_gradient ? 0 : -1;
      held_max = std::max(held_max, held);
    }
    counts.push_back(std::max(for_all, affordable / held_max));
  }
  return counts;
}

class Compiler {
 public:
  Compiler(const Dataflow& flow, const Plan& plan, TaskOperations task_operations,
           std::int64_t micro_batch_count = endless)
      : flow_(flow),
        plan_(plan),
        micro_batch_count_(micro_batch_count),
        builder_(plan.stage_count()),
        task_operations_(std::move(task_operations)),
        steps_(task_operations_.tasks.size()),
        present_(plan.stage_count()) {}

  SharedProgram compile(Granularity granularity) && {
    for (const auto& [stage, pass, operations, bucket] : task_operations_.tasks)
      bind(builder_.add_task(stage, pass, bucket), operations);
    for (const Instance& instance : instances_) {
      if (instance.source != instance.stage && instance.source != caller)
        original(instance.buffer).sent = true;
    }
    for (const Dataflow::Output& output : flow_.outputs) {
      if (flow_.producer(output.buffer) != nullptr) original(output.buffer).sent = true;
    }
    if (flow_.trains) overwrite_spent_inputs();
    if (flow_.trains && granularity == Granularity::fine) divide_into_ticks();
    gather_into_blocks();
    for (int task = 0; task < std::ssize(steps_); ++task) emit(task);
    add_transfers();
    return std::move(builder_).finish(flow_.notes);
  }

 private:
  /// Finds the instance behind each operand: the stage's latest, or else one to be received.
  void bind(int task, const std::vector<int>& operations) {
    const int stage = builder_.task(task).stage;
    for (const int index : operations) {
      const auto now = std::ssize(steps_[task]);
      Step step{&flow_.operations[index]};
      for (const Dataflow::Access& input : step.operation->inputs) {
        const std::optional<int> found = step.inputs.emplace_back(find_instance(input.buffer, stage));
        if (!found) continue;
        instances_[*found].last_reader = task;
        instances_[*found].last = now;
      }
      if (flow_.state(step.operation->output) == nullptr) {
        step.output = add_instance({step.operation->output, stage, stage, task, -1, false, now, now});
        originals_.try_emplace(step.operation->output, *step.output);
      }
      steps_[task].push_back(std::move(step));
    }
  }

  std::optional<int> find_instance(BufferIndex buffer, int stage) {
    if (const auto found = present_[stage].find(buffer); found != present_[stage].end()) return found->second;
    if (const Operation* producer = flow_.producer(buffer)) {
      const int source = plan_.stage_of(producer->origin);
      ensure(source != stage, "a value is computed before its stage reads it");
      return add_instance({buffer, stage, source, task_operations_.homes[flow_.index_of(*producer)]});
    }
    if (!std::holds_alternative<graph::Input>(flow_.buffers[buffer].source)) return std::nullopt;
    return add_instance({buffer, stage, caller, task_operations_.forward_tasks[stage]});
  }

  int add_instance(const Instance& instance) {
    instances_.push_back(instance);
    return present_[instance.stage][instance.buffer] = static_cast<int>(instances_.size()) - 1;
  }

  Instance& original(BufferIndex buffer) { return instances_[originals_.at(buffer)]; }

  /// Gives an output the memory of an input that nothing reads later: the input's instance lives on as both.
  void overwrite_spent_inputs() {
    std::vector<int> owners(instances_.size());
    std::iota(owners.begin(), owners.end(), 0);
    for (int task = 0; task < std::ssize(steps_); ++task) {
      for (Step& step : steps_[task]) {
        for (std::optional<int>& input : step.inputs) {
          if (input) input = owners[*input];
        }
        const std::optional<int> spent = spent_input(task, step);
        if (!spent || !step.output) continue;
        const Instance& output = instances_[*step.output];
        instances_[*spent].last_reader = std::max(output.last_reader, task);
        instances_[*spent].last = output.last;
        owners[*step.output] = *spent;
        step.overwrites = true;
      }
    }
    keep_only(owners);
  }

  /// What is sent or received keeps a place of its own, so that no transfer holds up more than it must.
  std::optional<int> spent_input(int task, const Step& step) const {
    if (!step.output || instances_[*step.output].sent) return std::nullopt;
    for (std::size_t place = 0; place < step.inputs.size(); ++place) {
      const std::optional<int> found = step.inputs[place];
      if (!found || std::ranges::count(step.inputs, found) > 1) continue;
      const Instance& input = instances_[*found];
      if (input.source == input.stage && !input.sent && input.last_reader == task &&
          input.last == &step - steps_[task].data() &&
          flow_.buffers[input.buffer].size == flow_.buffers[step.operation->output].size &&
          kernels::may_overwrite(step.operation->call, place)) {
        return found;
      }
    }
    return std::nullopt;
  }

  /// Drops each instance that has another as its owner, which comes before it.
  void keep_only(const std::vector<int>& owners) {
    std::vector<int> numbers;
    for (const Instance& instance : std::exchange(instances_, {})) {
      const bool is_owner = owners[numbers.size()] == std::ssize(numbers);
      numbers.push_back(is_owner ? static_cast<int>(instances_.size())
                                 : int{numbers[owners[numbers.size()]]});
      if (is_owner) instances_.push_back(instance);
    }
    for (Step& step : steps_ | std::views::join) {
      for (std::optional<int>& input : step.inputs) {
        if (input) input = numbers[*input];
      }
      if (step.output) step.output = numbers[*step.output];
    }
    for (auto& [buffer, number] : originals_) number = numbers[number];
  }

  /// Evenly, by the bytes that are born and that die.
  void divide_into_ticks() {
    std::vector<std::vector<std::size_t>> turnover;
    turnover.reserve(steps_.size());
    for (const std::vector<Step>& steps : steps_) turnover.emplace_back(steps.size());
    for (const Instance& instance : instances_) {
      const std::size_t size = flow_.buffers[instance.buffer].size.count();
      if (instance.source == instance.stage) turnover[instance.writer][instance.first] += size;
      if (instance.last_reader >= 0) turnover[instance.last_reader][instance.last] += size;
    }
    const std::vector<int> counts = tick_counts(plan_.schedule);
    for (int task = 0; task < std::ssize(steps_); ++task) {
      const std::size_t share = std::reduce(turnover[task].begin(), turnover[task].end()) /
                                counts[plan_.rank_of(builder_.task(task).stage)];
      std::size_t filled = 0;
      for (std::size_t step = 0, tick = 0; step < steps_[task].size(); ++step) {
        if (step > 0 && filled + turnover[task][step] > share) ++tick, filled = 0;
        filled += turnover[task][step];
        steps_[task][step].tick = static_cast<int>(tick);
      }
    }
  }

  /// A value that skips stages waits beside more micro-batches than a stage block has ends.
  bool needs_ring(const Instance& instance) const {
    return micro_batch_count_ > 2 && instance.source != caller && instance.stage - instance.source > 1;
  }

  /// Values with the same first and last tick share a block. Those that live within one tick are left, and in
  /// serving all that belong in a stage block.
  void gather_into_blocks() {
    using Moment = std::pair<int, int>;  // A task and a tick.
    std::map<std::tuple<int, int, Moment, Moment, bool>, int> blocks;
    for (Instance& instance : instances_) {
      const bool own = instance.source == instance.stage;
      const int last_task = instance.last_reader >= 0 ? instance.last_reader : instance.writer;
      const Moment birth{instance.writer, own ? steps_[instance.writer][instance.first].tick : 0};
      const Moment death{last_task, steps_[last_task][instance.last].tick};
      const bool stays = own && !instance.sent;
      if (flow_.trains ? stays && birth == death : !needs_ring(instance)) continue;
      const auto [entry, added] =
          blocks.try_emplace({instance.stage, instance.source, birth, death, instance.sent});
      if (added) {
        const bool kept = builder_.task(last_task).pass != builder_.task(instance.writer).pass;
        const memory::Use use = kept    ? memory::Use::activations
                                : stays ? memory::Use::workspace
                                        : memory::Use::links;
        entry->second = builder_.add_block({instance.stage, instance.source, use}).index;
      }
      instance.location = builder_.extend(entry->second, flow_.buffers[instance.buffer].size);
    }
  }

  /// Each new shape pays for the search of its layout, which is not worth it beside large weights on a roomy
  /// device.
  Bytes negligible_waste(int stage, std::span<const Step> steps) const {
    std::set<BufferIndex> weights;
    Bytes total;
    for (const Step& step : steps) {
      for (const Dataflow::Access& input : step.operation->inputs) {
        if (flow_.state(input.buffer) != nullptr && weights.insert(input.buffer).second)
          total += flow_.buffers[input.buffer].size;
      }
    }
    const Bytes capacity = plan_.device_of(stage).capacity.value_or(Bytes{});
    return Bytes{std::min(total.count() / 32, capacity.count() / 1024)};
  }

  /// Gives a place to all that a serving stage holds and that lacks one, and returns those of the workspaces.
  std::vector<Location> place_in_stage_block(int task) {
    using enum StageBlockLayout::Role;
    const int stage = builder_.task(task).stage;
    const std::vector<Step>& steps = steps_[task];
    StageBlockLayout stage_block{negligible_waste(stage, steps)};
    for (Instance& instance : instances_) {
      if (instance.stage != stage || instance.is_placed()) continue;
      stage_block.add(instance.source != stage ? incoming
                      : instance.sent          ? outgoing
                                               : temporary,
                      {flow_.buffers[instance.buffer].size, instance.first,
                       instance.sent ? std::ssize(steps) : instance.last},
                      instance.location);
    }
    std::vector<Location> workspaces(steps.size());
    for (std::int64_t now = 0; now < std::ssize(steps); ++now)
      stage_block.add(temporary, {steps[now].operation->workspace_bytes(plan_.device_of(stage)), now, now},
                      workspaces[now]);
    std::move(stage_block).finish(stage, micro_batch_count_, builder_);
    return workspaces;
  }

  /// Gives a place to each step's output that lacks one, and returns those of their workspaces.
  std::vector<Location> place_temporaries(int task, std::span<const Step> tick) {
    const int stage = builder_.task(task).stage;
    std::vector<Location> workspaces(tick.size());
    std::vector<memory::Lifetime> lifetimes;
    std::vector<Location*> places;
    for (const Step& step : tick) {
      const std::int64_t now = &step - steps_[task].data();
      const Bytes workspace = step.operation->workspace_bytes(plan_.device_of(stage));
      lifetimes.push_back({workspace, now, now});
      places.push_back(&workspaces[&step - tick.data()]);
      if (!step.output || step.overwrites || instances_[*step.output].is_placed()) continue;
      Instance& output = instances_[*step.output];
      lifetimes.push_back({flow_.buffers[output.buffer].size, now, output.last});
      places.push_back(&output.location);
    }
    const memory::Placement placement = memory::place(lifetimes);
    const bool joins_scratch = tick.size() == steps_[task].size() || placement.total == Bytes{};
    const int block = joins_scratch ? builder_.task(task).scratch : builder_.add_block({stage, stage}).index;
    const Location start = builder_.extend(block, placement.total);
    for (std::size_t index = 0; index < places.size(); ++index)
      *places[index] = start + placement.offsets[index].count();
    return workspaces;
  }

  /// Lays out a task's scratch, and writes its instructions.
  void emit(int task) {
    const int stage = builder_.task(task).stage;
    std::unordered_map<BufferIndex, Location> literals;
    for (const Step& step : steps_[task]) {
      for (const Dataflow::Access& input : step.operation->inputs) {
        const auto* literal = std::get_if<graph::Literal>(&flow_.buffers[input.buffer].source);
        if (literal == nullptr || literals.contains(input.buffer)) continue;
        literals[input.buffer] = builder_.add_literal(task, literal->tensor);
      }
    }
    const auto locate = [&](BufferIndex buffer, std::optional<int> instance) {
      if (instance) return instances_[*instance].location;
      const StateKey* key = flow_.state(buffer);
      return key != nullptr ? builder_.state({stage, *key, flow_.buffers[buffer].type}) : literals.at(buffer);
    };
    for (std::span<const Step> rest = steps_[task]; !rest.empty();) {
      const std::span<const Step> tick = std::ranges::equal_range(rest, rest.front().tick, {}, &Step::tick);
      rest = rest.subspan(tick.size());
      builder_.task(task).tick_count = tick.front().tick + 1;
      const std::vector<Location> workspaces =
          flow_.trains ? place_temporaries(task, tick) : place_in_stage_block(task);
      for (auto workspace = workspaces.begin(); const Step& step : tick) {
        const Operation& operation = *step.operation;
        Instruction instruction{.call = operation.call,
                                .output = locate(operation.output, step.output),
                                .workspace = *workspace++,
                                .origin = operation.origin,
                                .cost = operation.cost,
                                .probe = operation.probe};
        for (std::size_t place = 0; place < step.inputs.size(); ++place) {
          const Dataflow::Access& input = operation.inputs[place];
          instruction.inputs.push_back(locate(input.buffer, step.inputs[place]) + input.offset);
        }
        builder_.add_instruction(task, std::move(instruction));
      }
    }
  }

  void add_transfers() {
    for (const Instance& instance : instances_) {
      const Dataflow::Buffer& buffer = flow_.buffers[instance.buffer];
      if (instance.source == caller) {
        builder_.feed(instance.writer,
                      {{}, instance.location, buffer.size, std::get<graph::Input>(buffer.source).name});
      } else if (instance.source != instance.stage) {
        builder_.send(instance.writer, instance.stage,
                      {original(instance.buffer).location, instance.location, buffer.size});
      }
    }
    for (const Dataflow::Output& output : flow_.outputs) {
      if (flow_.producer(output.buffer) == nullptr) continue;  // It is empty.
      const Instance& instance = original(output.buffer);
      builder_.send(instance.writer, caller, {instance.location, {}, output.type.bytes(), output.name});
    }
  }

  const Dataflow& flow_;
  const Plan& plan_;
  std::int64_t micro_batch_count_;  ///< In serving, of all requests together.
  ProgramBuilder builder_;
  TaskOperations task_operations_;
  std::vector<std::vector<Step>> steps_;  ///< By task.
  std::vector<Instance> instances_;
  std::vector<std::unordered_map<BufferIndex, int>> present_;  ///< By stage: each buffer's latest instance.
  std::unordered_map<BufferIndex, int> originals_;
};

}  // namespace

SharedProgram compile(const Dataflow& flow, const Plan& plan, Granularity granularity) {
  return Compiler{flow, plan, assign_operations(flow, plan)}.compile(granularity);
}

SharedProgram compile_in_buckets(const Dataflow& flow, const Plan& plan, Granularity granularity) {
  TaskOperations divided = divide_into_buckets(assign_operations(flow, plan), flow, plan);
  if (std::ranges::none_of(divided.tasks, &TaskOperations::Task::bucket)) return nullptr;
  return Compiler{flow, plan, std::move(divided)}.compile(granularity);
}

SharedProgram compile_alone(const Dataflow& flow, const Plan& plan, std::int64_t micro_batch_count) {
  return Compiler{flow, plan, assign_operations(flow, plan), micro_batch_count}.compile(Granularity::coarse);
}

}  // namespace troupe::pipeline
