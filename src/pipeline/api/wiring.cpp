#include "pipeline/api/wiring.h"

#include <limits>
#include <set>

#include "base/errors.h"
#include "base/text.h"

namespace troupe::api {
namespace {

using SharedBody = std::shared_ptr<const Body>;

class StageSorter {
 public:
  explicit StageSorter(const std::vector<SharedBody>& bodies) {
    for (const SharedBody& body : bodies) {
      for (const std::string& output : body->wiring.outputs) producers_[output] = body;
    }
  }

  void place(const SharedBody& body) {
    if (std::ranges::count(sorted, body) > 0) return;
    if (const auto seen = std::ranges::find(path_, body->wiring.name); seen != path_.end()) {
      refuse("the stages form a cycle, through {}", quote_all({seen, path_.end()}));
    }
    path_.push_back(body->wiring.name);
    for (const std::string& input : body->wiring.inputs) {
      if (producers_.contains(input)) place(producers_.at(input));
    }
    path_.pop_back();
    sorted.push_back(body);
  }

  std::vector<SharedBody> sorted;

 private:
  std::map<std::string, SharedBody> producers_;
  std::vector<std::string> path_;
};

const graph::ModelInput& input_at(const graph::Model& file, std::size_t place) {
  return place < file.inputs.size() ? file.inputs[place] : file.optional_inputs[place - file.inputs.size()];
}

void check_pins_ascend(const std::vector<SharedBody>& sorted) {
  const Wiring* latest = nullptr;
  for (const SharedBody& body : sorted) {
    const Wiring& wiring = body->wiring;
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

std::vector<graph::ModelInput> find_inputs(const Definition& definition) {
  std::vector<graph::ModelInput> inputs = definition.inputs;
  std::map<std::string, std::string> givers;
  const auto give = [&](const std::string& tensor, const std::string& giver) {
    const auto [entry, added] = givers.emplace(tensor, giver);
    if (!added) refuse("both {} and {} give {}", entry->second, giver, quote(tensor));
  };
  for (const graph::ModelInput& input : inputs) give(input.name, "an input");
  for (const SharedBody& body : definition.bodies) {
    for (const std::string& output : body->wiring.outputs) give(output, "stage " + quote(body->wiring.name));
  }
  for (const SharedBody& body : definition.bodies) {
    for (std::size_t place = 0; body->onnx() != nullptr && place < body->wiring.inputs.size(); ++place) {
      const std::string& name = body->wiring.inputs[place];
      if (givers.emplace(name, "").second) inputs.emplace_back(input_at(*body->onnx(), place)).name = name;
    }
  }
  std::vector<std::string> known;
  known.reserve(givers.size());
  for (const auto& [tensor, giver] : givers) known.push_back(tensor);
  for (const SharedBody& body : definition.bodies) {
    for (const std::string& name : body->wiring.inputs) {
      if (givers.contains(name)) continue;
      refuse("stage {} reads {}, which is no input and which no stage gives; the model has {}",
             quote(body->wiring.name), quote(name), quote_all(known));
    }
  }
  return inputs;
}

std::vector<graph::ModelInput> find_optional_inputs(const Definition& definition) {
  std::set<std::string> taken;
  for (const graph::ModelInput& input : find_inputs(definition)) taken.insert(input.name);
  for (const SharedBody& body : definition.bodies)
    taken.insert(body->wiring.outputs.begin(), body->wiring.outputs.end());
  std::vector<graph::ModelInput> inputs;
  for (const SharedBody& body : definition.bodies) {
    std::ranges::copy_if(body->optional_inputs, std::back_inserter(inputs),
                         [&](const graph::ModelInput& input) { return taken.insert(input.name).second; });
  }
  return inputs;
}

std::vector<SharedBody> sort_stages(const std::vector<SharedBody>& bodies) {
  std::vector<SharedBody> roots = bodies;
  std::ranges::stable_sort(roots, {}, [](const SharedBody& body) {
    return body->wiring.device.value_or(std::numeric_limits<int>::max());
  });
  StageSorter sorter{bodies};
  for (const SharedBody& body : roots) sorter.place(body);
  check_pins_ascend(sorter.sorted);
  return std::move(sorter.sorted);
}

}  // namespace troupe::api
