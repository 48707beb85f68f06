#include "graph/onnx/weight_products.h"

#include <algorithm>

#include "base/elements.h"
#include "graph/onnx/module_paths.h"

namespace troupe::graph::importer {
namespace {

template <class Kind>
Kind attribute_in(const Step& step, std::string_view name, const Kind& fallback) {
  const auto found = step.attributes.find(name);
  const Kind* value = found != step.attributes.end() ? std::get_if<Kind>(&found->second) : nullptr;
  return value != nullptr ? *value : fallback;
}

class MatrixFinder {
 public:
  explicit MatrixFinder(const OnnxModel& model)
      : model_(model), matrices_(model.slots.size()), reader_counts_(model.parameters.size()) {
    for (Slot slot = 0; slot < std::ssize(matrices_); ++slot) {
      if (const TensorIndex* tensor = model.tensor_in(slot)) matrices_[slot] = matrix_of(*tensor);
    }
    for (std::size_t index = 0; index < model.steps.size(); ++index)
      follow(model.steps[index], type_of(index));
    for (const Slot slot : model.output_slots) count_reader(slot);
  }

  std::vector<ParameterIndex> tables() const { return tables_; }

  std::vector<WeightProduct> products() const {
    std::vector<WeightProduct> products;
    for (std::size_t index = 0; index < model_.steps.size(); ++index) {
      std::optional<WeightProduct> product = product_at(index);
      if (!product) continue;
      product->owns_weight = product->weight && reader_counts_[*product->weight] == 1;
      product->is_output_projection = std::ranges::count(tables_, product->weight) > 0;
      product->module = module_of(*product);
      products.push_back(*std::move(product));
    }
    if (products.empty() || joins_residual(products.back().step)) return products;
    // A merged decoder has it once in each branch.
    for (WeightProduct& product : products)
      product.is_output_projection |= product.has_weight_of(products.back());
    return products;
  }

 private:
  /// A stored matrix, as some value shows it.
  struct Matrix {
    Shape shape;
    std::optional<ParameterIndex> parameter;  ///< If it is of floating point.
    bool is_transposed = false;               ///< Beside that.
    std::optional<ParameterIndex> storage;
  };

  const std::string& type_of(std::size_t step) const { return model_.nodes[step].operator_type; }

  std::optional<Matrix> matrix_in(const Step& step, std::size_t position) const {
    return position < step.inputs.size() && step.inputs[position] != absent ? matrices_[step.inputs[position]]
                                                                            : std::nullopt;
  }

  std::optional<Matrix> matrix_of(TensorIndex index) const {
    const SourceTensor& tensor = model_.tensors[index];
    const Shape& shape = tensor.packed ? tensor.packed->shape : tensor.contents.type.shape;
    if (shape.size() != 2 || element_count(shape) == 0) return std::nullopt;
    const TensorUse& use = model_.uses[index];
    return Matrix{shape, is_floating(tensor.contents.type.element) ? use.parameter : std::nullopt,
                  use.transposed, use.parameter};
  }

  void count_reader(Slot slot) {
    if (slot != absent && matrices_[slot] && matrices_[slot]->parameter)
      ++reader_counts_[*matrices_[slot]->parameter];
  }

  void follow(const Step& step, const std::string& type) {
    std::optional<Matrix> matrix = matrix_in(step, 0);
    const bool passes_on =
        type == "Identity" || type == "Cast" || type == "Transpose" || type == "DequantizeLinear";
    if (matrix && passes_on && step.outputs.front() != absent) {
      if (type == "Transpose" && attribute_in(step, "perm", Shape{1, 0}) == Shape{1, 0}) {
        std::ranges::reverse(matrix->shape);
        matrix->is_transposed = !matrix->is_transposed;
      }
      matrices_[step.outputs.front()] = matrix;
      return;
    }
    if (type == "Shape" || type == "Size") return;
    for (const Slot slot : step.inputs) count_reader(slot);
    if (type == "Gather" && matrix && matrix->parameter && !matrix->is_transposed &&
        attribute_in<std::int64_t>(step, "axis", 0) == 0)
      tables_.push_back(*matrix->parameter);
  }

  std::optional<WeightProduct> product_at(std::size_t index) const {
    const Step& step = model_.steps[index];
    const auto integer = [&](std::string_view name) { return attribute_in<std::int64_t>(step, name, 0); };
    if (step.known == nullptr || step.is_inlined || step.within) return std::nullopt;
    if (type_of(index) == "MatMulNBits" && integer("K") > 0 && integer("N") > 0) {
      const TensorIndex* codes = step.inputs.size() > 1 ? model_.tensor_in(step.inputs[1]) : nullptr;
      return WeightProduct{.step = index,
                           .inputs = integer("K"),
                           .outputs = integer("N"),
                           .storage = codes != nullptr ? model_.uses[*codes].parameter : std::nullopt};
    }
    const bool is_plain = type_of(index) == "MatMul" || (type_of(index) == "Gemm" && integer("transA") == 0 &&
                                                         attribute_in(step, "alpha", 1.0) == 1);
    const std::optional<Matrix> matrix = matrix_in(step, 1);
    if (!is_plain || !matrix) return std::nullopt;
    const bool turns = integer("transB") != 0;
    return WeightProduct{.step = index,
                         .inputs = matrix->shape[turns ? 1 : 0],
                         .outputs = matrix->shape[turns ? 0 : 1],
                         .weight = matrix->parameter,
                         .storage = matrix->storage,
                         .has_inputs_first = turns == matrix->is_transposed};
  }

  std::string module_of(const WeightProduct& product) const {
    const ModelNode& node = model_.nodes[product.step];
    if (product.weight && std::ranges::count(tables_, product.weight) == 0) {
      const ModelParameter& weight = model_.parameters[*product.weight];
      const std::string& name = weight.provenance.name.empty() ? weight.name : weight.provenance.name;
      if (name.ends_with(".weight")) return std::string{owner_of(name)};
    }
    if (node.module_path.empty()) return node.name;
    // Paths from nodes' names lack the containers that are never called, which a bias's name has.
    for (const ModelParameter& sibling : model_.parameters) {
      if (owner_of(sibling.name).ends_with('.' + node.module_path) &&
          std::ranges::count(sibling.module_paths, node.module_path) > 0)
        return std::string{owner_of(sibling.name)};
    }
    return node.module_path;
  }

  /// Whether what follows from a step is added to something that led to it.
  bool joins_residual(std::size_t index) const {
    const auto any_is = [](const std::vector<Slot>& slots, const std::vector<bool>& marked) {
      return std::ranges::any_of(slots, [&](Slot slot) { return slot != absent && marked[slot]; });
    };
    const auto mark = [](const std::vector<Slot>& slots, std::vector<bool>& marked) {
      for (const Slot slot : slots) {
        if (slot != absent) marked[slot] = true;
      }
    };
    std::vector<bool> needed(model_.slots.size());
    std::vector<bool> led(model_.slots.size());
    mark({model_.steps[index].inputs.front()}, needed);
    for (std::size_t before = index; before-- > 0;) {
      const Step& step = model_.steps[before];
      if (!any_is(step.outputs, needed)) continue;
      mark(step.inputs, needed);
      if (type_of(before) != "Constant") mark(step.outputs, led);
    }
    std::vector<bool> follows(model_.slots.size());
    mark(model_.steps[index].outputs, follows);
    for (std::size_t after = index + 1; after < model_.steps.size(); ++after) {
      const Step& step = model_.steps[after];
      if (!any_is(step.inputs, follows)) continue;
      if ((type_of(after) == "Add" || type_of(after).starts_with("Skip")) && any_is(step.inputs, led))
        return true;
      mark(step.outputs, follows);
    }
    return false;
  }

  const OnnxModel& model_;
  std::vector<std::optional<Matrix>> matrices_;  ///< By slot.
  std::vector<int> reader_counts_;               ///< By parameter.
  std::vector<ParameterIndex> tables_;
};

}  // namespace

std::vector<WeightProduct> find_weight_products(const OnnxModel& model) {
  return MatrixFinder{model}.products();
}
std::vector<ParameterIndex> find_tables(const OnnxModel& model) { return MatrixFinder{model}.tables(); }

}  // namespace troupe::graph::importer
