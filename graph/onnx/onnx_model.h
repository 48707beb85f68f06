#pragma once

#include "graph/model.h"
#include "graph/onnx/source.h"

namespace troupe::graph::importer {

struct Operator;

/// Names a value of the flattened model, as a place in OnnxModel::slots.
using Slot = std::int32_t;
inline constexpr Slot absent = -1;

/// What a slot starts with: nothing if a step fills it, a place in Model::inputs, or a stored tensor.
using SlotSource = std::variant<std::monostate, std::size_t, TensorIndex>;

/// One side of an If.
struct Branch {
  Slot condition = absent;
  bool when = true;
  std::optional<std::size_t> within;
};

/// The graph that a Loop, a Scan or a SequenceMap repeats. Its steps come before that node's own, and run as
/// part of it.
struct Body {
  Slot first_slot = 0;  ///< Those before it are of the graphs around it.
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  std::vector<std::optional<TensorType>> output_types;  ///< See SourceGraph.
  std::vector<Slot> captured;                           ///< What it reads of the graphs around it.
};

/// How to lower the Model node of the same place. An If follows its branches' steps, and its inputs are the
/// condition and then the outputs of each branch.
struct Step {
  const Operator* known = nullptr;
  std::int64_t opset = 0;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  Attributes attributes;
  std::optional<std::size_t> branch;
  const onnx::NodeProto* message =
      nullptr;  ///< Its node in the file or, if it is inlined, the outermost call.
  bool is_inlined = false;
  bool follows_counterpart = false;      ///< The step before it reads the same weight in the other branch.
  std::optional<std::size_t> body;       ///< The one that it repeats.
  std::optional<std::size_t> within;     ///< The body that it belongs to.
  std::string torch_function;            ///< What PyTorch made an Identity or a Dropout of, if the file says.
  std::vector<std::string> unsupported;  ///< What troupe lacks for it.
};

/// Enough for shapes, axes and paddings.
inline constexpr std::int64_t literal_elements_max = 64;

/// What a stored tensor becomes in a graph. One that nothing reads is neither literal nor parameter.
struct TensorUse {
  std::optional<Tensor> literal;
  std::optional<ParameterIndex> parameter;
  bool transposed = false;  ///< It is a tied copy, and the parameter's transpose.
};

/// A low-rank branch beside a product. See graph/onnx/adapters.h.
struct Adapter {
  std::string module;
  ParameterIndex down = 0;
  ParameterIndex up = 0;
  double alpha = 1;
  std::optional<ParameterIndex> merges_into;  ///< The product's weight, unless it is quantised or shared,
  bool has_inputs_first = false;              ///< and whether that is [inputs, outputs].
};

/// A matrix as rows of codes, in blocks that share a scale. See graph/onnx/packing.h.
struct PackedForm {
  ParameterIndex codes = 0;
  ParameterIndex scales = 0;
  int packing = 1;             ///< Codes in a byte.
  bool is_transposed = false;  ///< Its rows are the matrix's columns.
};

/// An ONNX file as one list of steps, with its local functions and branches laid out in line.
class OnnxModel : public Model {
 public:
  Graph lower(const Binding& binding) const override;
  void check_weights() const override;
  void check_support(const std::vector<std::string>& wanted) const override;

  /// Null unless the slot starts with a stored tensor. It may be `absent`.
  const TensorIndex* tensor_in(Slot slot) const {
    return slot == absent ? nullptr : std::get_if<TensorIndex>(&slots[slot]);
  }

  std::vector<Step> steps;
  std::vector<Branch> branches;
  std::vector<Body> bodies;
  std::vector<SlotSource> slots;
  std::vector<std::string> slot_names;
  std::vector<Slot> output_slots;
  std::map<std::string, Slot, std::less<>>
      computed_slots;  ///< Those of the main graph, which may be asked for too.
  std::map<Slot, std::size_t>
      default_slots;  ///< The place in Model::optional_inputs that each stands in for.

  std::filesystem::path path;
  std::shared_ptr<const onnx::ModelProto> message;
  std::vector<SourceTensor> tensors;
  std::vector<TensorUse> uses;  ///< By TensorIndex.
  bool ties_are_settled = false;

  std::map<std::size_t, Adapter> adapters;  ///< By step.
  double adapter_dropout = 0;
  std::string adapter_config = "{}";  ///< See io::PeftAdapter.
  std::map<ParameterIndex, PackedForm> packed_forms;
};

/// Fills in the model's nodes, steps, branches and slots.
void flatten_source(const Source& source, OnnxModel& model, Unsupported& unsupported);

/// Lists what troupe lacks for one step, or for all.
void list_unsupported(const OnnxModel& model, std::size_t step, Unsupported& unsupported);
void list_unsupported(const OnnxModel& model, Unsupported& unsupported);

/// The part of a model that some outputs need.
struct Needs {
  /// Throws Refusal for a name that the model lacks, and for operators that troupe does.
  Needs(const OnnxModel& model, const std::vector<std::string>& wanted);

  bool has(Slot slot) const { return slot != absent && slots[slot]; }

  std::vector<std::pair<std::string, Slot>> outputs;
  std::vector<bool> slots;
  std::map<std::optional<std::size_t>, std::vector<std::size_t>> steps;  ///< In order, by Step::within.
};

/// Mixes the steps from `first`, which are one branch, with those from `second` on, which are the other.
/// Steps that read the same weight become neighbours, so that the same cuts suit both branches.
void interleave_branches(OnnxModel& model, const Source& source, std::size_t first, std::size_t second);

/// Makes each tensor that the steps read a literal or a parameter. Tied ones become one parameter.
void assign_parameters(OnnxModel& model);

}  // namespace troupe::graph::importer
