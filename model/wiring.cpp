#include "model/wiring.h"

#include <limits>
#include <set>

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"

namespace troupe::modeling {
namespace {

using SharedStage = std::shared_ptr<const StageDefinition>;

class StageSorter {
 public:
  explicit StageSorter(const std::vector<SharedStage>& stages) {
    for (const SharedStage& stage : stages) {
      for (const std::string& output : stage->wiring.outputs) producers_[output] = stage;
    }
  }

  void place(const SharedStage& stage) {
    if (std::ranges::count(sorted, stage) > 0) return;
    if (const auto seen = std::ranges::find(path_, stage->wiring.name); seen != path_.end()) {
      refuse("the stages form a cycle, through {}", quote_all({seen, path_.end()}));
    }
    path_.push_back(stage->wiring.name);
    for (const std::string& input : stage->wiring.inputs) {
      if (producers_.contains(input)) place(producers_.at(input));
    }
    path_.pop_back();
    sorted.push_back(stage);
  }

  std::vector<SharedStage> sorted;

 private:
  std::map<std::string, SharedStage> producers_;
  std::vector<std::string> path_;
};

const graph::ModelInput& input_at(const graph::Model& file, std::size_t place) {
  return place < file.inputs.size() ? file.inputs[place] : file.optional_inputs[place - file.inputs.size()];
}

void check_pins_ascend(const std::vector<SharedStage>& sorted) {
  const Wiring* latest = nullptr;
  for (const SharedStage& stage : sorted) {
    const Wiring& wiring = stage->wiring;
    if (!wiring.device) continue;
    if (latest != nullptr && wiring.device < latest->device) {
      refuse(
          "stage {} is pinned to device {}, but it depends on stage {} on device {}; data flows along the "
          "device list, in which a GPU may appear twice",
          quote(wiring.name), *wiring.device, quote(latest->name), *latest->device);
    }
    latest = &wiring;
  }
}

}  // namespace

std::vector<graph::ModelInput> find_inputs(const ModelDefinition& definition) {
  std::vector<graph::ModelInput> inputs = definition.inputs;
  std::map<std::string, std::string> givers;
  const auto give = [&](const std::string& tensor, const std::string& giver) {
    const auto [entry, added] = givers.emplace(tensor, giver);
    if (!added) refuse("both {} and {} give {}", entry->second, giver, quote(tensor));
  };
  for (const graph::ModelInput& input : inputs) give(input.name, "an input");
  for (const SharedStage& stage : definition.stages) {
    for (const std::string& output : stage->wiring.outputs)
      give(output, "stage " + quote(stage->wiring.name));
  }
  for (const SharedStage& stage : definition.stages) {
    for (std::size_t place = 0; stage->onnx() != nullptr && place < stage->wiring.inputs.size(); ++place) {
      const std::string& name = stage->wiring.inputs[place];
      if (givers.emplace(name, "").second) inputs.emplace_back(input_at(*stage->onnx(), place)).name = name;
    }
  }
  const auto known = transformed(givers, [](const auto& entry) { return entry.first; });
  for (const SharedStage& stage : definition.stages) {
    for (const std::string& name : stage->wiring.inputs) {
      if (givers.contains(name)) continue;
      refuse("stage {} reads {}, which is no input and which no stage gives; the model has {}",
             quote(stage->wiring.name), quote(name), quote_all(known));
    }
  }
  return inputs;
}

std::vector<graph::ModelInput> find_optional_inputs(const ModelDefinition& definition) {
  std::set<std::string> taken;
  for (const graph::ModelInput& input : find_inputs(definition)) taken.insert(input.name);
  for (const SharedStage& stage : definition.stages)
    taken.insert(stage->wiring.outputs.begin(), stage->wiring.outputs.end());
  std::vector<graph::ModelInput> inputs;
  for (const SharedStage& stage : definition.stages) {
    std::ranges::copy_if(stage->optional_inputs, std::back_inserter(inputs),
                         [&](const graph::ModelInput& input) { return taken.insert(input.name).second; });
  }
  return inputs;
}

std::vector<SharedStage> sort_stages(const std::vector<SharedStage>& stages) {
  std::vector<SharedStage> roots = stages;
  std::ranges::stable_sort(roots, {}, [](const SharedStage& stage) {
    return stage->wiring.device.value_or(std::numeric_limits<int>::max());
  });
  StageSorter sorter{stages};
  for (const SharedStage& stage : roots) sorter.place(stage);
  check_pins_ascend(sorter.sorted);
  return std::move(sorter.sorted);
}

}  // namespace troupe::modeling
