// An ONNX file as a stage.

#include "base/errors.h"
#include "base/text.h"
#include "model/stage_definition.h"

namespace troupe::modeling {
namespace {

void rename_in_order(std::vector<std::string>& wired, const std::vector<std::string>& own,
                     std::string_view kind) {
  if (wired.empty()) wired = own;
  if (wired.size() != own.size()) {
    refuse("it is wired to {}, but its file has {}", counted(wired.size(), kind), quote_all(own));
  }
}

const std::string& counterpart(const std::string& name, const std::vector<std::string>& among,
                               const std::vector<std::string>& others) {
  return others[std::ranges::find(among, name) - among.begin()];
}

class OnnxStage final : public StageDefinition {
 public:
  OnnxStage(Wiring given, std::shared_ptr<const graph::Model> file)
      : StageDefinition(std::move(given)), file_(std::move(file)) {
    for (const graph::ModelInput& input : file_->inputs) own_inputs_.push_back(input.name);
    for (const graph::ModelInput& input : file_->optional_inputs) {
      if (own_inputs_.size() < wiring.inputs.size()) {
        own_inputs_.push_back(input.name);
      } else {
        optional_inputs.push_back(input);
      }
    }
    rename_in_order(wiring.inputs, own_inputs_, "input");
    rename_in_order(wiring.outputs, file_->outputs, "output");
    nodes = file_->nodes;
    for (graph::ModelNode& node : nodes) node.name = qualified(node.name);
    parameters = file_->parameters;
    for (graph::ModelParameter& parameter : parameters) parameter.name = qualified(parameter.name);
    // A tensor that is wired to one input must not also replace a default that happens to have its name.
    std::erase_if(optional_inputs, [&](const graph::ModelInput& input) {
      return std::ranges::count(wiring.inputs, input.name) > 0;
    });
  }

  std::shared_ptr<const graph::Model> onnx() const override { return file_; }

  graph::Graph lower(const LoweringRequest& request) const override {
    graph::Graph graph = file_->lower(own_binding(request));
    for (graph::Node& node : graph.nodes) {
      auto* input = std::get_if<graph::Input>(&node.operation);
      if (input != nullptr && input->name != graph::random_key_input) input->name = wired_input(input->name);
    }
    for (graph::Output& output : graph.outputs) {
      if (std::ranges::count(file_->outputs, output.name) == 0)
        refuse("{} is part of a sequence, and only tensors can be wired", quote(output.name));
      output.name = counterpart(output.name, file_->outputs, wiring.outputs);
    }
    return graph;
  }

 private:
  std::string wired_input(const std::string& own) const {
    if (std::ranges::count(own_inputs_, own) == 0) return own;
    return counterpart(own, own_inputs_, wiring.inputs);
  }

  graph::Binding own_binding(const LoweringRequest& request) const {
    graph::Binding binding = request.binding;
    const auto bind = [&](const graph::ModelInput& input) {
      const auto given = request.types.find(wired_input(input.name));
      if (given == request.types.end()) return;
      if (given->second.element != input.element) {
        refuse("its input {} must be {}, but {} is {}", quote(input.name), to_string(input.element),
               quote(given->first), to_string(given->second));
      }
      binding.shapes[input.name] = given->second.shape;
    };
    for (const std::string& own : own_inputs_) bind(*file_->find_input(own));
    std::ranges::for_each(optional_inputs, bind);
    binding.value_of = [&](const std::string& own) { return request.binding.value_of(wired_input(own)); };
    for (std::string& output : binding.outputs) output = counterpart(output, wiring.outputs, file_->outputs);
    return binding;
  }

  std::shared_ptr<const graph::Model> file_;
  std::vector<std::string> own_inputs_;
};

}  // namespace

std::shared_ptr<const StageDefinition> make_onnx_stage(Wiring wiring,
                                                       std::shared_ptr<const graph::Model> file) {
  return std::make_shared<OnnxStage>(std::move(wiring), std::move(file));
}

}  // namespace troupe::modeling
