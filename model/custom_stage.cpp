// The user's own code as a stage.

#include "base/errors.h"
#include "base/text.h"
#include "graph/opaque.h"
#include "graph/operations.h"
#include "io/sources.h"
#include "model/expression_node.h"
#include "model/stage_definition.h"
#include "model/stage_routine.h"

namespace troupe {
namespace modeling {
namespace {

/// Later stages compute on all rows, so those that were not filled must hold something harmless.
graph::Value with_zeros_beyond(graph::Value count, graph::Value x) {
  return only_where(less(along(iota(x.builder(), x.size(0)), 0, x.rank()), count), x);
}

class CustomStage final : public StageDefinition {
 public:
  CustomStage(Wiring given, std::shared_ptr<Stage> code)
      : StageDefinition(std::move(given)), code_(std::move(code)), traits_(code_->traits()) {
    counts_rows = traits_.counts_rows;
    nodes.push_back({.name = wiring.name, .operator_type = "custom", .movable = traits_.movable});
    for (const auto& [name, start] : traits_.parameters)
      parameters.push_back(declare_parameter(qualified(name), start));
    const TensorType state{ElementType::uint8, {static_cast<std::int64_t>(traits_.state.count())}};
    parameters.push_back({qualified("(state)"), state, io::read_zeros, /*learnable=*/false});
  }

  graph::Graph lower(const LoweringRequest& request) const override {
    graph::Builder builder;
    std::vector<TensorType> types;
    std::vector<graph::Value> operands;
    operands.reserve(wiring.inputs.size() + parameters.size());
    for (const std::string& name : wiring.inputs)
      operands.push_back(builder.input(name, types.emplace_back(request.type_of(name))));
    for (graph::ParameterIndex index = 0; index < std::ssize(parameters); ++index) {
      operands.push_back(builder.parameter(index, parameters[index].type));
    }
    const std::vector<graph::Value> results = graph::invoke(
        builder, make_routine({code_, wiring.name, traits_, types, signature_for(types)}), operands);
    for (std::size_t output = 0; output < results.size(); ++output) {
      const bool is_bounded = counts_rows && output + 1 < results.size();
      const graph::Value result =
          is_bounded ? with_zeros_beyond(results.back(), results[output]) : results[output];
      builder.graph().outputs.push_back({wiring.outputs[output], result.index()});
    }
    if (request.binding.signatures != nullptr)
      request.binding.signatures->push_back(ports_of(builder, operands));
    return std::move(builder).finish();
  }

 private:
  graph::Signature ports_of(graph::Builder& builder, const std::vector<graph::Value>& operands) const {
    graph::Signature ports;
    for (const graph::Value operand : operands) {
      const auto* weight = operand.node().as<graph::Parameter>();
      ports.inputs.push_back({weight ? parameters[weight->index].name : wiring.inputs[ports.inputs.size()],
                              operand.type(), operand.index(), weight != nullptr});
    }
    for (const auto& [name, node] : builder.graph().outputs)
      ports.outputs.push_back({name, builder.node(node).type, node});
    return ports;
  }

  Signature signature_for(const std::vector<TensorType>& inputs) const {
    Signature signature;
    try {
      signature = code_->signature(inputs);
    } catch (const std::exception& error) {
      refuse("{}", error.what());
    }
    const std::vector<TensorType>& outputs = signature.outputs;
    if (outputs.size() != wiring.outputs.size()) {
      refuse("it is wired to {}, but its signature has {}", counted(wiring.outputs.size(), "output"),
             outputs.size());
    }
    const auto has_rows = [&](const TensorType& type) {
      return !type.shape.empty() && type.shape[0] == outputs[0].shape[0];
    };
    if (counts_rows && (outputs.back() != TensorType{ElementType::int64, {}} ||
                        !std::all_of(outputs.begin(), outputs.end() - 1, has_rows))) {
      refuse(
          "it counts its rows, so its last output must be an int64 scalar, and the others must agree on axis "
          "0");
    }
    return signature;
  }

  std::shared_ptr<Stage> code_;
  StageTraits traits_;
};

class CallableStage final : public Stage {
 public:
  using Shaper = std::function<Signature(const std::vector<TensorType>&)>;

  CallableStage(std::function<void(StageCall&)> callable, StageTraits traits, Shaper shaper)
      : callable_(std::move(callable)), traits_(std::move(traits)), shaper_(std::move(shaper)) {}

  StageTraits traits() const override { return traits_; }
  Signature signature(const std::vector<TensorType>& inputs) const override {
    return shaper_ ? shaper_(inputs) : Stage::signature(inputs);
  }
  void run(StageCall& call) override { callable_(call); }

 private:
  std::function<void(StageCall&)> callable_;
  StageTraits traits_;
  Shaper shaper_;
};

}  // namespace

std::shared_ptr<const StageDefinition> make_custom_stage(Wiring wiring, std::shared_ptr<Stage> code) {
  if (!code) refuse("it is null");
  return std::make_shared<CustomStage>(std::move(wiring), std::move(code));
}

}  // namespace modeling

std::shared_ptr<Stage> make_stage(std::function<void(StageCall&)> run, StageTraits traits,
                                  std::function<Signature(const std::vector<TensorType>&)> signature) {
  return std::make_shared<modeling::CallableStage>(std::move(run), std::move(traits), std::move(signature));
}

}  // namespace troupe
