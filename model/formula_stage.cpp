#include "model/formula_stage.h"

#include "base/overloaded.h"
#include "base/text.h"
#include "graph/onnx/operators.h"

namespace troupe::modeling {
namespace {

namespace importer = graph::importer;

/// A larger constant stays on its device, as a weight does, and is not copied there for every run.
constexpr std::int64_t copied_elements_max = 64;

graph::Value apply_operator(const Operator& used, const std::vector<graph::Value>& operands,
                            graph::Builder& builder, const LoweringRequest& request) {
  importer::Call call{
      builder,         expression_opset, request.binding.rows,      {operands.begin(), operands.end()}, 1,
      used.attributes, nullptr,          request.binding.evaluating};
  if (used.type == "Dropout" && operands.size() == 2) {
    call.inputs.emplace_back(graph::scalar(builder, ElementType::boolean, request.training ? 1 : 0));
  }
  const graph::Value result = importer::find_operator(used.type)->formula(call).values.front();
  importer::require_within_limits(result);
  return result;
}

}  // namespace

FormulaStage::FormulaStage(Wiring given, const std::vector<Expression>& expressions)
    : StageDefinition(std::move(given)) {
  if (expressions.size() != wiring.outputs.size()) {
    refuse("it is wired to {}, but its function gives {}", counted(wiring.outputs.size(), "output"),
           expressions.size());
  }
  std::map<const Expression::Node*, std::size_t> places;
  for (const Expression& expression : expressions) {
    add_terms(expression, places);
    std::size_t result = places.at(&expression.node());
    if (!std::holds_alternative<Operator>(terms[result].meaning) || std::ranges::count(results, result) > 0) {
      add_term({Operator{"Identity"}, {std::exchange(result, terms.size())}});
    }
    results.push_back(result);
  }
}

/// Depth first, with a stack of its own, since a chain may be as long as the model.
void FormulaStage::add_terms(const Expression& root, std::map<const Expression::Node*, std::size_t>& places) {
  const auto is_new = [&](const Expression& expression) { return !places.contains(&expression.node()); };
  for (std::vector path(is_new(root) ? 1 : 0, &root.node()); !path.empty();) {
    const Expression::Node& node = *path.back();
    if (const auto next = std::ranges::find_if(node.operands, is_new); next != node.operands.end()) {
      path.push_back(&next->node());
      continue;
    }
    Term term{node.meaning};
    for (const Expression& operand : node.operands) term.operands.push_back(places.at(&operand.node()));
    places[&node] = terms.size();
    add_term(std::move(term));
    path.pop_back();
  }
}

void FormulaStage::add_term(Term term) {
  const auto* value = std::get_if<Tensor>(&term.meaning);
  if (value != nullptr && element_count(value->shape()) > copied_elements_max) {
    term.meaning = graph::ModelParameter{qualified(fmt::format("constant#{}", ++name_counts_["constant"])),
                                         value->type(), io::stored(*value).read, /*learnable=*/false};
  }
  if (const auto* weight = std::get_if<graph::ModelParameter>(&term.meaning)) {
    term.place = parameters.size();
    parameters.push_back(*weight);
  } else if (const auto* used = std::get_if<Operator>(&term.meaning)) {
    term.place = nodes.size();
    add_node(*used);
  } else if (const auto* input = std::get_if<graph::Input>(&term.meaning)) {
    if (std::ranges::count(wiring.inputs, input->name) == 0) {
      refuse("it uses {}, which is not among its inputs", quote(input->name));
    }
  }
  terms.push_back(std::move(term));
}

void FormulaStage::add_node(const Operator& used) {
  const importer::Operator* known = importer::find_operator(used.type);
  if (known == nullptr || used.type == "If") refuse("the operator {} is not supported", quote(used.type));
  for (const std::string& feature : importer::unsupported_attributes(*known, used.attributes)) {
    refuse("{} is not supported", feature);
  }
  const int number = ++name_counts_[used.type];
  nodes.push_back({qualified(number == 1 ? used.type : fmt::format("{}#{}", used.type, number)), used.type});
}

graph::Graph FormulaStage::lower(const LoweringRequest& request) const {
  graph::Builder builder{[&](const graph::Node& source) {
    if (const auto* input = source.as<graph::Input>()) return request.binding.value_of(input->name);
    return io::load({source.type, parameters[source.as<graph::Parameter>()->index].read});
  }};
  std::vector<graph::Value> values;
  for (const Term& term : terms) {
    const auto compute = [&](const Operator& used) {
      const auto operands = transformed(term.operands, [&](std::size_t operand) { return values[operand]; });
      builder.set_origin(static_cast<graph::Origin>(term.place));
      try {
        return apply_operator(used, operands, builder, request);
      } catch (const Refusal& refusal) {
        refuse("node {}: {}", quote(nodes[term.place].name), refusal.what());
      }
    };
    values.push_back(std::visit(Overloaded{[&](const graph::Input& input) {
                                             return builder.input(input.name, request.type_of(input.name));
                                           },
                                           [&](const Tensor& value) { return builder.literal(value); },
                                           [&](const graph::ModelParameter& weight) {
                                             return builder.parameter(
                                                 static_cast<graph::ParameterIndex>(term.place), weight.type);
                                           },
                                           compute},
                                term.meaning));
  }
  for (std::size_t output = 0; output < results.size(); ++output) {
    builder.graph().outputs.push_back({wiring.outputs[output], values[results[output]].index()});
  }
  if (request.binding.signatures == nullptr) return prune(std::move(builder).finish());

  const auto port_of = [&](std::size_t term) -> graph::Signature::Port {
    const auto& meaning = terms[term].meaning;
    const auto* input = std::get_if<graph::Input>(&meaning);
    const auto* weight = std::get_if<graph::ModelParameter>(&meaning);
    const bool is_computed = std::holds_alternative<Operator>(meaning);
    const std::string name = input         ? input->name
                             : weight      ? weight->name
                             : is_computed ? nodes[terms[term].place].name
                                           : "constant";
    return {name, values[term].type(), values[term].index(), !input && !is_computed};
  };
  for (std::size_t term = 0; term < terms.size(); ++term) {
    if (!std::holds_alternative<Operator>(terms[term].meaning)) continue;
    request.binding.signatures->push_back({static_cast<graph::Origin>(terms[term].place),
                                           transformed(terms[term].operands, port_of),
                                           {port_of(term)}});
  }
  return std::move(builder).finish();
}

}  // namespace troupe::modeling
