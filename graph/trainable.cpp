#include "graph/trainable.h"

#include <algorithm>
#include <set>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "graph/fuse.h"
#include "graph/inspect.h"
#include "graph/pattern.h"
#include "graph/samples.h"

namespace troupe::graph {
namespace {

bool can_learn(const ModelParameter& parameter) {
  return parameter.learnable && is_floating(parameter.type.element);
}

bool is_stated(const ModelParameter& parameter) {
  return parameter.declared || parameter.provenance.kind == Provenance::Kind::parameter;
}

/// What has been done to an input, while it is only shifted and scaled element by element.
struct RawInput {
  bool shifted = false;
  bool scaled = false;
};

/// Which parameters a value is computed from.
struct Dependencies {
  std::optional<ParameterIndex> some;
  bool several = false;
  bool projected = false;  ///< Through a matrix product or a convolution.
  bool from_input = false;
};

/// How a value leads to an output.
struct Uses {
  bool at_all = false;
  bool beyond_scores = false;  ///< Other than by shifting or scaling the input of a softmax.
  bool as_weight = false;      ///< It is a layer's weight or bias.
  bool before_layer = false;   ///< It leads to a matrix product or a convolution.
};

/// Not every export says which tensors were parameters and which were buffers, but buffers have few roles.
class RoleFinder {
 public:
  RoleFinder(const Model& model, const Graph& graph)
      : model_(model), builder_(fuse(graph)), uses_(builder_.node_count()), fixed_side_(uses_.size()) {
    for (NodeIndex index = 0; index < builder_.node_count(); ++index) {
      dependencies_.push_back(dependencies_of(index));
      follow_input({builder_, index});
    }
  }

  std::vector<bool> trainable() {
    for (const Output& output : builder_.graph().outputs) uses_[output.node] = {true, true};
    std::vector<bool> trained(model_.parameters.size());
    for (NodeIndex index = builder_.node_count(); index-- > 0;) {
      const Value y{builder_, index};
      if (!uses_[index].at_all || (!is_floating(y.element()) && !y.node().as<Opaque>())) continue;
      if (const auto* parameter = y.node().as<Parameter>()) {
        const ModelParameter& known = model_.parameters[parameter->index];
        trained[parameter->index] = can_learn(known) && (known.declared || is_learned(y, known));
      }
      note_fixed_operands(y);
      for (std::size_t position = 0; position < y.node().inputs.size(); ++position) {
        const bool is_filler =
            y.input(position).node().as<Parameter>() && weightless_.contains(y.node().origin);
        if (is_declared(y.input(position)) || (fixed_side_[index] != position && !is_filler))
          pass_uses(y, position);
      }
    }
    return trained;
  }

 private:
  bool is_declared(Value x) const {
    const std::optional<ParameterIndex> source = dependencies_[x.index()].some;
    return source && is_stated(model_.parameters[*source]);
  }

  Dependencies dependencies_of(NodeIndex index) const {
    const Node& node = builder_.node(index);
    Dependencies dependencies{.from_input = node.as<Input>() != nullptr};
    const auto* parameter = node.as<Parameter>();
    if (parameter && can_learn(model_.parameters[parameter->index])) dependencies.some = parameter->index;
    for (const NodeIndex input : node.inputs) {
      const Dependencies& other = dependencies_[input];
      dependencies.from_input |= other.from_input;
      if (!other.some) continue;
      dependencies.several |= other.several || (dependencies.some && dependencies.some != other.some);
      dependencies.projected |= other.projected || is_product(node) || node.as<kernels::Attention>();
      dependencies.some = other.some;
    }
    return dependencies;
  }

  /// The number of axes along which the one parameter behind `x` varies, or 0 if there is not just one.
  std::int64_t source_rank(Value x) const {
    const Dependencies& dependencies = dependencies_[x.index()];
    if (!dependencies.some || dependencies.several) return 0;
    return std::ranges::count_if(model_.parameters[*dependencies.some].type.shape,
                                 [](std::int64_t size) { return size > 1; });
  }

  /// Which factor of `product` is looked up in a table, if the other is a projection.
  std::optional<std::size_t> table_side(Value product) const {
    if (!is(product, BinaryFunction::multiply)) return std::nullopt;
    const auto projected = [&](std::size_t side) {
      return dependencies_[product.input(side).index()].projected;
    };
    for (const std::size_t side : {0, 1}) {
      if (source_rank(product.input(side)) > 1 && !projected(side) && projected(1 - side)) return side;
    }
    return std::nullopt;
  }

  /// The parameter that `x` is a view or a cast of, or null.
  const ModelParameter* viewed_parameter(Value x) const {
    const auto* parameter = rearranged_by(x).node().as<Parameter>();
    return parameter != nullptr ? &model_.parameters[parameter->index] : nullptr;
  }

  /// Finds (x - mean) / deviation on an input, and its forms with one half, or with * and + for / and -.
  void follow_input(Value y) {
    const Node& node = y.node();
    if (node.as<Input>()) raw_inputs_[y.index()];
    const bool is_arithmetic = node.as<kernels::Binary>() != nullptr;
    if (!is_arithmetic && !only_rearranges(node)) return;
    const std::size_t side = is_arithmetic && !raw_inputs_.contains(node.inputs[0]) ? 1 : 0;
    if (!raw_inputs_.contains(node.inputs[side])) return;
    // An input that is stretched meets several vectors, which are prototypes and no statistics.
    if (y.count() > y.input(side).count()) return;
    RawInput raw = raw_inputs_.at(node.inputs[side]);
    if (is_arithmetic && !builder_.is_constant(y.input(1 - side))) {
      if (!standardises(y, 1 - side, raw)) return;
      statistic_sides_[y.index()] = 1 - side;
    }
    raw_inputs_[y.index()] = raw;
  }

  /// Modules learn by * and +, so those count only beside the other half, or with values like a statistic's.
  bool standardises(Value y, std::size_t side, RawInput& raw) const {
    const ModelParameter* operand = viewed_parameter(y.input(side));
    const bool is_vector = source_rank(y.input(side)) <= 1;
    const Dependencies& dependencies = dependencies_[y.input(side).index()];
    if (dependencies.projected || dependencies.from_input) return false;
    if (is(y, BinaryFunction::subtract)) return side == 1 && !std::exchange(raw.shifted, true);
    if (is(y, BinaryFunction::divide)) return side == 1 && !std::exchange(raw.scaled, true);
    if (operand == nullptr || !is_vector) return false;
    if (is(y, BinaryFunction::multiply))
      return (raw.shifted || looks_like_scales(*operand)) && !std::exchange(raw.scaled, true);
    return is(y, BinaryFunction::add) && raw.scaled && !std::exchange(raw.shifted, true);
  }

  void note_fixed_operands(Value y) {
    if (statistic_sides_.contains(y.index()) && uses_[y.index()].before_layer)
      fixed_side_[y.index()] = statistic_sides_.at(y.index());
    // Angles that follow from one vector: the frequencies of a rotary or sinusoidal encoding.
    if ((is(y, UnaryFunction::sin) || is(y, UnaryFunction::cos)) && source_rank(y.input(0)) == 1) {
      fixed_side_[y.index()] = 0;
    }
    // a * table + b * table: a rotation by stored cosines and sines.
    const bool sums = is(y, BinaryFunction::add) || is(y, BinaryFunction::subtract);
    if (sums && table_side(y.input(0)) && table_side(y.input(1))) {
      for (const Value product : {y.input(0), y.input(1)}) fixed_side_[product.index()] = table_side(product);
    }
    // (x - vector) / vector: standardising by stored statistics.
    if (is(y, BinaryFunction::divide) && is(y.input(0), BinaryFunction::subtract) &&
        source_rank(y.input(1)) == 1 && source_rank(y.input(0).input(1)) == 1) {
      fixed_side_[y.index()] = fixed_side_[y.input(0).index()] = 1;
    }
    // PyTorch writes group normalisation as an instance normalisation of [rows, groups, rest] with ones and
    // zeros, which it reshapes back before it applies the real weights.
    if (y.node().as<Reshape>() && y.input(0).rank() == 3) {
      const Origin source = y.input(0).node().origin;
      if (source != y.node().origin && model_.nodes.at(source).operator_type == "InstanceNormalization") {
        weightless_.insert(source);
      }
    }
  }

  void pass_uses(Value y, std::size_t position) {
    const Node& node = y.node();
    const Uses& above = uses_[y.index()];
    Uses& uses = uses_[node.inputs[position]];
    const bool restates = only_rearranges(node);
    const bool is_addend = node.as<kernels::MatMul>() && position == 2;
    const bool by_element = restates || is_addend || node.as<kernels::Binary>() || node.as<kernels::Select>();
    const bool is_score = node.as<kernels::Softmax>() || node.as<kernels::LogLikelihood>() ||
                          (node.as<kernels::Attention>() && position == 3);
    uses.at_all = true;
    uses.before_layer |= above.before_layer || is_product(node);
    uses.beyond_scores |= by_element ? above.beyond_scores : !is_score;
    uses.as_weight |= restates ? above.as_weight : is_addend ? y.size(-1) == 1 : is_layer(node);
  }

  bool is_layer(const Node& node) const {
    const std::string& type = model_.nodes.at(node.origin).operator_type;
    return is_product(node) || type == "PRelu" || type.ends_with("Normalization");
  }

  bool is_learned(Value parameter, const ModelParameter& known) const {
    // No export records `requires_grad`, and modules often hold such a table as a frozen parameter.
    if (known.provenance.kind == Provenance::Kind::buffer || is_table_of_sines(known)) return false;
    if (known.provenance.kind != Provenance::Kind::unknown) return true;
    const Uses& uses = uses_[parameter.index()];
    // A lone number is a constant, unless it is the bias of a single feature or the like.
    if (parameter.count() == 1) return parameter.rank() > 0 && uses.as_weight;
    // A table that only touches scores is an attention mask; a vector there is a classifier's bias.
    return source_rank(parameter) < 2 || uses.beyond_scores;
  }

  const Model& model_;
  Builder builder_;
  std::vector<Dependencies> dependencies_;
  std::vector<Uses> uses_;
  std::vector<std::optional<std::size_t>> fixed_side_;  ///< By node, an input whose role is a buffer's.
  std::map<NodeIndex, RawInput> raw_inputs_;
  std::map<NodeIndex, std::size_t> statistic_sides_;
  std::set<Origin> weightless_;  ///< Model nodes whose parameters only fill required inputs.
};

/// For each parameter, all that a pattern may match.
std::vector<std::vector<std::string>> parameter_labels(const Model& model, const Graph& graph) {
  std::vector<std::vector<std::string>> labels;
  for (const ModelParameter& parameter : model.parameters) {
    std::vector<std::string>& own = labels.emplace_back(parameter.tied_copies);
    own.push_back(parameter.name);
    if (!parameter.provenance.name.empty()) own.push_back(parameter.provenance.name);
    own.insert(own.end(), parameter.module_paths.begin(), parameter.module_paths.end());
  }
  std::vector<const Parameter*> viewed;
  for (const Node& node : graph.nodes) {
    viewed.push_back(node.is_view() ? viewed[node.inputs[0]] : node.as<Parameter>());
    if (node.is_view()) continue;
    for (const NodeIndex input : node.inputs) {
      if (!viewed[input]) continue;
      const ModelNode& reader = model.nodes.at(node.origin);
      labels[viewed[input]->index].push_back(reader.name);
      labels[viewed[input]->index].push_back(reader.operator_type);
    }
  }
  return labels;
}

std::vector<ParameterIndex> matching(const std::string& pattern, const Model& model,
                                     const std::vector<std::vector<std::string>>& labels) {
  const auto matches = [&](const std::string& label) { return pattern_matches(pattern, label); };
  std::vector<ParameterIndex> matched;
  std::vector<std::string> names;
  for (ParameterIndex index = 0; index < std::ssize(labels); ++index) {
    if (std::ranges::any_of(labels[index], matches)) matched.push_back(index);
    if (can_learn(model.parameters[index])) names.push_back(model.parameters[index].name);
  }
  if (matched.empty()) {
    refuse("the pattern {} matches no parameter; a * stands for any text, and the model has {}",
           quote(pattern), quote_all(names));
  }
  return matched;
}

}  // namespace

std::vector<bool> default_trainable(const Model& model, const Graph& graph) {
  return RoleFinder{model, graph}.trainable();
}

std::vector<bool> choose_trainable(const Model& model, const Graph& graph,
                                   const TrainablePatterns& patterns) {
  const std::vector<bool> usual = default_trainable(model, graph);
  const auto labels = parameter_labels(model, graph);
  std::vector<bool> chosen = patterns.train.empty() ? usual : std::vector<bool>(usual.size());
  if (std::ranges::any_of(model.parameters, &ModelParameter::in_adapter))
    chosen = transformed(model.parameters,
                         [](const ModelParameter& one) { return one.in_adapter && one.learnable; });
  for (const std::string& pattern : patterns.train) {
    std::vector<ParameterIndex> matched = matching(pattern, model, labels);
    const bool any_usual = std::ranges::any_of(matched, [&](ParameterIndex index) { return usual[index]; });
    std::erase_if(matched, [&](ParameterIndex index) {
      return any_usual ? !usual[index] : !can_learn(model.parameters[index]);
    });
    if (matched.empty()) {
      refuse("the pattern {} matches only constants, integers or statistics, which cannot be trained",
             quote(pattern));
    }
    for (const ParameterIndex index : matched) chosen[index] = true;
  }
  for (const std::string& pattern : patterns.freeze) {
    for (const ParameterIndex index : matching(pattern, model, labels)) chosen[index] = false;
  }
  if (std::ranges::count(chosen, true) == 0) {
    refuse("{}", patterns.freeze.empty() ? "the model has no weights to train"
                                         : "every weight is frozen, so nothing is left to train");
  }
  for (std::size_t index = 0; index < chosen.size(); ++index) {
    const std::string& obstacle = model.parameters[index].provenance.obstacle;
    if (chosen[index] && !obstacle.empty()) refuse("{}", obstacle);
  }
  return chosen;
}

std::vector<int> find_groups(const Model& model, const Graph& graph, const TrainablePatterns& patterns) {
  const auto labels = parameter_labels(model, graph);
  std::vector<int> places(model.parameters.size());
  for (auto group = static_cast<int>(patterns.groups.size()); group > 0; --group) {
    for (const std::string& pattern : patterns.groups[group - 1]) {
      for (const ParameterIndex index : matching(pattern, model, labels)) places[index] = 2 * group;
    }
  }
  for (const std::string& pattern : patterns.no_decay) {
    for (const ParameterIndex index : matching(pattern, model, labels)) places[index] |= 1;
  }
  return places;
}

}  // namespace troupe::graph
