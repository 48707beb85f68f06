// Lays a source's graph, local functions, branches and bodies out as one list of steps.

#include <unordered_map>

#include "graph/onnx/limits.h"
#include "graph/onnx/onnx_model.h"
#include "graph/onnx/operators.h"
#include "graph/onnx/torch_metadata.h"
#include "graph/onnx/unique_names.h"

namespace troupe::graph::importer {
namespace {

/// The main graph, one call of a function, one branch or one body.
struct Scope {
  const Scope* outer = nullptr;  ///< A branch or a body sees the names around it.
  const Attributes* arguments = nullptr;
  std::int64_t opset = 0;
  std::string prefix;
  std::string module_path;
  std::optional<std::size_t> branch;
  int depth = 0;
  const onnx::NodeProto* call = nullptr;  ///< The outermost that it lies in.
  std::optional<std::size_t> body;
  std::unordered_map<std::string, Slot> slots;

  std::optional<Slot> find(const std::string& name) const {
    if (const auto found = slots.find(name); found != slots.end()) return found->second;
    return outer ? outer->find(name) : std::nullopt;
  }
};

Attributes resolve_references(const Attributes& attributes, const Scope& scope) {
  Attributes resolved;
  for (const auto& [name, attribute] : attributes) {
    const auto* reference = std::get_if<Reference>(&attribute);
    if (!reference) {
      resolved.emplace(name, attribute);
    } else if (scope.arguments && scope.arguments->contains(reference->name)) {
      resolved.emplace(name, scope.arguments->at(reference->name));
    }
  }
  return resolved;
}

void require_shallow(int depth) {
  if (depth > nesting_max)
    refuse("its functions and branches are recursive, or nested more than {} deep", nesting_max);
}

const Operator* operator_of(const SourceNode& node) { return find_operator(node.operator_type, node.domain); }

const SourceGraph* graph_in(const Attribute& attribute) {
  const auto* graph = std::get_if<std::shared_ptr<SourceGraph>>(&attribute);
  return graph ? graph->get() : nullptr;
}

class Flattener {
 public:
  Flattener(const Source& source, OnnxModel& model, Unsupported& unsupported)
      : source_(source), model_(model), unsupported_(unsupported) {}

  void run() {
    count_nodes(source_.graph, 0);
    Scope scope{.opset = source_.opset};
    for (std::size_t input = 0; input < source_.inputs.size(); ++input) {
      scope.slots[source_.inputs[input].name] = add_slot(source_.inputs[input].name, input);
    }
    const std::vector<Slot> outputs = add_graph(source_.graph, scope);
    for (std::size_t input = 0; input < source_.optional_inputs.size(); ++input)
      model_.default_slots[scope.slots.at(source_.optional_inputs[input].name)] = input;
    for (const auto& [name, slot] : scope.slots) {
      if (slot != absent && std::holds_alternative<std::monostate>(model_.slots[slot]))
        model_.computed_slots[name] = slot;
    }
    UniqueNames output_names;
    for (std::size_t output = 0; output < outputs.size(); ++output) {
      const std::string& name = source_.graph.outputs[output];
      if (outputs[output] == absent) refuse("nothing gives the output {}", quote(name));
      if (output_names.take(name) != name) continue;
      model_.outputs.push_back(name);
      model_.output_slots.push_back(outputs[output]);
    }
    if (outputs.empty()) refuse("its graph has no outputs");
    // A stage is a run of nodes, so there must be one.
    if (model_.nodes.empty()) {
      add_step({"Identity", "Identity"}, {find_operator("Identity"), scope.opset, {outputs.front()}});
    }
  }

 private:
  const SourceFunction* function_of(const SourceNode& node) const {
    const auto found = source_.functions.find({node.domain, node.operator_type, node.overload});
    return found == source_.functions.end() || operator_of(node) ? nullptr : &found->second;
  }

  /// Refuses too many nodes before any is made: a few functions can stand for billions.
  std::size_t count_nodes(const SourceGraph& graph, int depth) {
    if (const auto known = node_counts_.find(&graph); known != node_counts_.end()) return known->second;
    require_shallow(depth);
    std::size_t count = 0;
    for (const SourceNode& node : graph.nodes) {
      if (const SourceFunction* function = function_of(node)) count += count_nodes(function->body, depth + 1);
      for (const auto& [name, attribute] : node.attributes) {
        if (const SourceGraph* branch = graph_in(attribute)) count += count_nodes(*branch, depth + 1);
      }
      if (++count > nodes_max) refuse("it has more than {} nodes", nodes_max);
    }
    return node_counts_[&graph] = count;
  }

  Slot add_slot(const std::string& name, SlotSource source = {}) {
    model_.slot_names.push_back(name);
    model_.slots.push_back(source);
    return static_cast<Slot>(model_.slots.size() - 1);
  }

  Slot slot_of(const std::string& name, const Scope& scope, std::string_view reader) {
    const std::optional<Slot> slot = name.empty() ? absent : scope.find(name);
    if (slot) return *slot;
    unsupported_.refuse_if_any();  // A sparse initializer may be the cause.
    refuse("{} reads {}, which no node, input or initializer gives", reader, quote(name));
  }

  std::vector<Slot> add_graph(const SourceGraph& graph, Scope& scope) {
    require_shallow(scope.depth);
    if (scope.opset < 1 || scope.opset > opset_max) {
      refuse("it uses opset {}, and troupe knows those up to {}; export it for one of them", scope.opset,
             opset_max);
    }
    for (const TensorIndex tensor : graph.initializers)
      scope.slots[source_.tensors[tensor].name] = add_slot(source_.tensors[tensor].name, tensor);
    for (const SourceNode& node : graph.nodes) add_node(node, scope);
    return transformed(graph.outputs,
                       [&](const std::string& name) { return slot_of(name, scope, "an output"); });
  }

  void add_node(const SourceNode& node, Scope& scope) {
    ModelNode named{names_.take(scope.prefix + (node.name.empty() ? node.operator_type : node.name)),
                    node.operator_type, node.module_path.empty() ? scope.module_path : node.module_path};
    Step step{.known = operator_of(node),
              .opset = scope.opset,
              .attributes = resolve_references(node.attributes, scope),
              .branch = scope.branch,
              .message = scope.call != nullptr ? scope.call : node.message,
              .is_inlined = scope.call != nullptr,
              .within = scope.body};
    const std::string reader = quote(named.name);
    for (const std::string& name : node.inputs) step.inputs.push_back(slot_of(name, scope, reader));

    if (const SourceFunction* function = function_of(node)) {
      step.outputs = add_call(*function, named, step, scope);
      if (step.outputs.size() < node.outputs.size()) refuse("{} has more outputs than its function", reader);
      name_outputs(node, step, scope);
      return;
    }
    step.unsupported = unsupported_in(node, step);
    if (node.operator_type == "Identity" || node.operator_type == "Dropout")
      step.torch_function = fx_call_of(*node.message).value_or(FxCall{}).function;
    if (step.known && node.operator_type == "If") add_branches(node, named, step, scope);
    if (step.known && step.attributes.contains("body")) add_body(named, step, scope);
    for (const std::string& name : node.outputs)
      step.outputs.push_back(name.empty() ? absent : add_slot(name));
    name_outputs(node, step, scope);
    add_step(std::move(named), std::move(step));
  }

  static void name_outputs(const SourceNode& node, const Step& step, Scope& scope) {
    for (std::size_t output = 0; output < node.outputs.size(); ++output) {
      scope.slots[node.outputs[output]] = step.outputs[output];
    }
  }

  void add_step(ModelNode named, Step step) {
    model_.nodes.push_back(std::move(named));
    model_.steps.push_back(std::move(step));
  }

  std::vector<std::string> unsupported_in(const SourceNode& node, const Step& step) const {
    if (!step.known)
      return {"the operator " + (node.domain.empty() ? "" : node.domain + '.') + node.operator_type};
    std::vector<std::string> features = unsupported_attributes(*step.known, step.attributes);
    if (node.operator_type == "DequantizeLinear" || node.operator_type == "GatherBlockQuantized")
      return features;
    const auto reject_packed = [&](const TensorIndex* tensor) {
      if (tensor != nullptr && source_.tensors[*tensor].packed)
        features.push_back(node.operator_type + " with the element type " +
                           source_.tensors[*tensor].packed->name);
    };
    for (const Slot input : step.inputs) reject_packed(model_.tensor_in(input));
    for (const auto& [name, attribute] : step.attributes) reject_packed(std::get_if<TensorIndex>(&attribute));
    return features;
  }

  std::vector<Slot> add_call(const SourceFunction& function, const ModelNode& named, const Step& call,
                             const Scope& caller) {
    Attributes arguments = call.attributes;
    arguments.insert(function.defaults.begin(), function.defaults.end());
    Scope scope{.arguments = &arguments,
                .opset = function.opset,
                .prefix = named.name + '/',
                .module_path = named.module_path,
                .branch = caller.branch,
                .depth = caller.depth + 1,
                .call = call.message,
                .body = caller.body};
    const std::vector<std::string>& inputs = function.body.inputs;
    if (call.inputs.size() > inputs.size()) refuse("{} has more inputs than its function", quote(named.name));
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      scope.slots[inputs[input]] = input < call.inputs.size() ? call.inputs[input] : absent;
    }
    return add_graph(function.body, scope);
  }

  void add_branches(const SourceNode& node, const ModelNode& named, Step& step, const Scope& outer) {
    if (step.inputs.size() != 1 || step.inputs.front() == absent) {
      refuse("If {} must have one input", quote(named.name));
    }
    std::vector<std::size_t> starts;
    for (const bool when : {true, false}) {
      starts.push_back(model_.steps.size());
      const std::string side = when ? "then_branch" : "else_branch";
      const SourceGraph* graph =
          node.attributes.contains(side) ? graph_in(node.attributes.at(side)) : nullptr;
      if (!graph || graph->outputs.size() != node.outputs.size()) {
        refuse("If {} needs a {} with {}", quote(named.name), side, counted(node.outputs.size(), "output"));
      }
      model_.branches.push_back({step.inputs.front(), when, outer.branch});
      Scope scope{&outer,          outer.arguments,   outer.opset,
                  outer.prefix,    named.module_path, model_.branches.size() - 1,
                  outer.depth + 1, outer.call,        outer.body};
      for (const Slot output : add_graph(*graph, scope)) step.inputs.push_back(output);
    }
    interleave_branches(model_, source_, starts[0], starts[1]);
    step.attributes.clear();
  }

  void add_body(const ModelNode& named, Step& step, const Scope& outer) {
    const SourceGraph* graph = graph_in(step.attributes.at("body"));
    if (!graph) refuse("the body of {} is no graph", quote(named.name));
    step.body = model_.bodies.size();
    model_.bodies.emplace_back();
    Scope scope{&outer,       outer.arguments, outer.opset, outer.prefix, named.module_path,
                std::nullopt, outer.depth + 1, outer.call,  step.body};
    Body body{.first_slot = static_cast<Slot>(model_.slots.size()), .output_types = graph->output_types};
    for (const std::string& name : graph->inputs) body.inputs.push_back(scope.slots[name] = add_slot(name));
    const std::size_t first_step = model_.steps.size();
    body.outputs = add_graph(*graph, scope);

    const auto capture = [&](const std::vector<Slot>& read) {
      std::ranges::copy_if(read, std::back_inserter(body.captured),
                           [&](Slot slot) { return slot < body.first_slot; });
    };
    capture(body.outputs);
    for (const Step& inner : std::span{model_.steps}.subspan(first_step)) {
      capture(inner.inputs);
      if (inner.body) capture(model_.bodies[*inner.body].captured);
    }
    model_.bodies[*step.body] = std::move(body);
    step.attributes.erase("body");
  }

  const Source& source_;
  OnnxModel& model_;
  Unsupported& unsupported_;
  UniqueNames names_;
  std::unordered_map<const SourceGraph*, std::size_t> node_counts_;
};

}  // namespace

void flatten_source(const Source& source, OnnxModel& model, Unsupported& unsupported) {
  Flattener{source, model, unsupported}.run();
}

}  // namespace troupe::graph::importer
