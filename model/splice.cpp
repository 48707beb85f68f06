// Lowers a composed model's stages one by one, and joins their graphs.

#include <ranges>
#include <set>

#include "base/elements.h"
#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "graph/builder.h"
#include "graph/rows.h"
#include "model/composed_model.h"

namespace troupe::modeling {
namespace {

using graph::Value;

class Splicer {
 public:
  Splicer(const ComposedModel& composed, const graph::Binding& binding)
      : composed_(composed),
        binding_(binding),
        builder_([this](const graph::Node& source) { return contents_of(source); }) {
    for (const auto* list : {&composed.inputs, &composed.optional_inputs}) {
      for (const graph::ModelInput& input : *list) {
        const auto shape = binding.shapes.find(input.name);
        if (shape != binding.shapes.end())
          values_.emplace(input.name, builder_.input(input.name, {input.element, shape->second}));
      }
    }
  }

  graph::Graph run() && {
    const std::vector<std::string>& wanted = binding_.outputs.empty() ? composed_.outputs : binding_.outputs;
    needed_.insert(wanted.begin(), wanted.end());
    std::vector<const ComposedModel::Part*> parts;
    for (const ComposedModel::Part& part : std::views::reverse(composed_.parts)) {
      const Wiring& wiring = part.stage->wiring;
      if (needed_outputs(wiring).empty()) continue;
      needed_.insert(wiring.inputs.begin(), wiring.inputs.end());
      parts.push_back(&part);
    }
    std::ranges::reverse(parts);
    for (const ComposedModel::Part* part : parts)
      with_stage_context(part->stage->wiring, [&] { add_part(*part); });
    for (const std::string& name : wanted) add_output(name);
    graph::Graph graph = std::move(builder_).finish();
    return binding_.signatures != nullptr ? std::move(graph) : prune(std::move(graph));
  }

 private:
  std::vector<std::string> needed_outputs(const Wiring& wiring) const {
    std::vector<std::string> names = wiring.outputs;
    std::erase_if(names, [&](const std::string& name) { return !needed_.contains(name); });
    return names;
  }

  void add_part(const ComposedModel::Part& part) {
    const StageDefinition& stage = *part.stage;
    LoweringRequest request{binding_, {}, composed_.training};
    request.binding.shapes.clear();
    request.binding.computed_sizes = graph::ComputedSizes::on_host;
    request.binding.evaluating |= composed_.is_trained && !composed_.training;
    if (!binding_.trained.empty()) {
      request.binding.trained = transformed(
          part.parameters, [&](graph::ParameterIndex index) -> bool { return binding_.trained[index]; });
    }
    request.binding.replaced = transformed(
        part.parameters, [&](graph::ParameterIndex index) -> bool { return composed_.replaced[index]; });
    request.binding.outputs = needed_outputs(stage.wiring);
    request.binding.value_of = [this](const std::string& name) {
      return builder_.evaluate(values_.at(name));
    };
    for (const std::string& name : stage.wiring.inputs) {
      if (values_.contains(name)) request.types[name] = values_.at(name).type();
    }
    for (const graph::ModelInput& input : stage.optional_inputs) {
      if (composed_.find_input(input.name) != nullptr && values_.contains(input.name))
        request.types[input.name] = values_.at(input.name).type();
    }
    std::vector<graph::Signature> signatures;
    if (binding_.signatures != nullptr) request.binding.signatures = &signatures;
    const graph::Graph graph = stage.lower(request);
    follow_row_counts(stage, graph);

    std::vector<Value> spliced;
    spliced.reserve(graph.nodes.size());
    for (const graph::Node& node : graph.nodes) spliced.push_back(splice(node, part, spliced));
    for (graph::Signature& signature : signatures) {
      signature.origin += part.first_node;
      for (graph::Signature::Port& port : signature.inputs) port.node = spliced[port.node].index();
      for (graph::Signature::Port& port : signature.outputs) port.node = spliced[port.node].index();
      binding_.signatures->push_back(std::move(signature));
    }
    for (const auto& [parameter, node, origin] : graph.statistics) {
      builder_.graph().statistics.push_back(
          {part.parameters[parameter], spliced[node].index(), part.first_node + origin});
    }
    builder_.set_origin(part.first_node + static_cast<graph::Origin>(stage.nodes.size()) - 1);
    for (const graph::Output& output : graph.outputs)
      values_.emplace(output.name, fenced(spliced[output.node], stage));
  }

  Value splice(const graph::Node& node, const ComposedModel::Part& part, const std::vector<Value>& earlier) {
    builder_.set_origin(part.first_node + node.origin);
    if (const auto* input = node.as<graph::Input>()) {
      if (input->name == graph::random_key_input) return builder_.input(input->name, node.type);
      return fenced(values_.at(input->name), *part.stage);
    }
    if (const auto* literal = node.as<graph::Literal>()) return builder_.literal(literal->tensor);
    if (const auto* parameter = node.as<graph::Parameter>()) {
      const graph::ParameterIndex index = part.parameters[parameter->index];
      if (!parameters_.contains(index)) parameters_.emplace(index, builder_.parameter(index, node.type));
      return parameters_.at(index);
    }
    const auto inputs = transformed(node.inputs, [&](graph::NodeIndex input) { return earlier[input]; });
    if (const auto* random = node.as<kernels::Random>()) {
      const std::int64_t sequence = random->sequence + (std::int64_t{part.first_node} << 32);
      return builder_.add(kernels::Random{sequence, random->elements_per_row}, inputs, node.type);
    }
    return builder_.add(node.operation, inputs, node.type);
  }

  /// A copy that no pattern sees through, so that fusion cannot carry work into or out of a pinned stage.
  Value fenced(Value x, const StageDefinition& stage) {
    const bool could_fuse = is_floating(x.element()) && x.rank() > 0 && !x.node().as<graph::Input>();
    const bool is_custom = stage.nodes.front().operator_type == "custom";
    return stage.wiring.device && could_fuse && !is_custom ? builder_.add(kernels::Concat{}, {x}, x.type())
                                                           : x;
  }

  /// A stage passes a count of rows on, unless it reads the count and so answers for the unfilled rows
  /// itself.
  void follow_row_counts(const StageDefinition& stage, const graph::Graph& graph) {
    const Wiring& wiring = stage.wiring;
    std::vector<std::string> bounded = wiring.inputs;
    std::erase_if(bounded, [&](const std::string& name) {
      return !row_counts_.contains(name) || std::ranges::count(wiring.inputs, row_counts_.at(name)) > 0;
    });
    if (!bounded.empty()) pass_row_count(bounded, graph);
    for (std::size_t output = 0; stage.counts_rows && output + 1 < wiring.outputs.size(); ++output) {
      row_counts_[wiring.outputs[output]] = wiring.outputs.back();
    }
  }

  void pass_row_count(const std::vector<std::string>& bounded, const graph::Graph& graph) {
    const std::string count = row_counts_.at(bounded.front());
    const std::int64_t rows = values_.at(bounded.front()).size(0);
    const graph::RowAnalysis analysis = graph::analyse_rows(graph, bounded, rows);
    bool keeps_rows =
        std::ranges::all_of(bounded, [&](const std::string& name) { return row_counts_.at(name) == count; });
    keeps_rows &= !analysis.obstacle;
    for (std::size_t index = 0; index < graph.outputs.size(); ++index) {
      using Kind = graph::OutputRows::Kind;
      if (rows > 1 && analysis.outputs[index].kind == Kind::absent) continue;
      const Shape& shape = graph.nodes[graph.outputs[index].node].type.shape;
      keeps_rows &= !shape.empty() && shape[0] == rows &&
                    (rows < 2 || analysis.outputs[index] == graph::OutputRows{Kind::along_axis, 0});
      row_counts_[graph.outputs[index].name] = count;
    }
    if (!keeps_rows) {
      refuse(
          "{} may have fewer rows than its bound, so the stage must keep its rows apart on axis 0, or else "
          "read {} too",
          quote(bounded.front()), quote(count));
    }
  }

  void add_output(const std::string& name) {
    if (!values_.contains(name))
      refuse("the model has no output {}; it has {}", quote(name), quote_all(composed_.outputs));
    builder_.graph().outputs.push_back({name, values_.at(name).index()});
    if (!row_counts_.contains(name)) return;
    if (composed_.training) refuse("the loss would count the unfilled rows of {}", quote(name));
    builder_.graph().outputs.push_back(
        {std::string{row_count_prefix} + name, values_.at(row_counts_.at(name)).index()});
  }

  Tensor contents_of(const graph::Node& source) const {
    if (const auto* parameter = source.as<graph::Parameter>())
      return io::load({source.type, composed_.parameters[parameter->index].read});
    const std::string& name = source.as<graph::Input>()->name;
    if (!binding_.shapes.contains(name) || !binding_.value_of)
      refuse("{} cannot decide a shape", quote(name));
    return binding_.value_of(name);
  }

  const ComposedModel& composed_;
  const graph::Binding& binding_;
  graph::Builder builder_;
  std::set<std::string> needed_;
  std::map<std::string, Value> values_;
  std::map<graph::ParameterIndex, Value> parameters_;
  std::map<std::string, std::string> row_counts_;  ///< The tensor that counts another's rows.
};

}  // namespace

graph::Graph ComposedModel::lower(const graph::Binding& binding) const {
  return Splicer{*this, binding}.run();
}

}  // namespace troupe::modeling
