#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "memory/backend.h"

namespace troupe::graph {

struct ModelInput {
  /// A fixed size, or a free one with a label, which may be empty.
  struct Dimension {
    std::optional<std::int64_t> size;
    std::string label;
  };

  std::string name;
  ElementType element = ElementType::float32;
  std::optional<std::vector<Dimension>> dimensions;  ///< Absent if even the rank is free.

  /// Its shape as a cache that holds nothing, if it can be one. The first of several free axes has the rows.
  std::optional<Shape> empty_shape(std::int64_t rows) const;
};

/// Such as "[batch, 128, ?]".
std::string describe_dimensions(const std::vector<ModelInput::Dimension>& dimensions);

/// A node as the user knows it.
struct ModelNode {
  std::string name;  ///< Unique within the model.
  std::string operator_type;
  std::string module_path;         ///< The exporter's, such as "model.layers.0.mlp", or empty.
  std::optional<int> pinned_rank;  ///< The place in the device list where it must run.
  bool movable = true;             ///< Whether it may change devices once it has run.
  std::string stage_name;          ///< The user's, if the model was put together in C++.
};

/// What a file says of a tensor of the module that it was exported from.
struct Provenance {
  enum class Kind : std::uint8_t {
    unknown,
    buffer,        ///< Or a constant.
    named_number,  ///< A parameter or a buffer of one element, and so no mere number in a formula.
    parameter,
  };
  static constexpr std::int64_t no_padding = -1;

  Kind kind = Kind::unknown;
  std::string name;                         ///< The module's for it, or empty.
  std::optional<std::int64_t> padding_row;  ///< An embedding's `padding_idx`, or no_padding.
  std::string obstacle;                     ///< Why it cannot be trained as the module would, or empty.

  /// Adds what is said of another copy of the tensor.
  void absorb(const Provenance& other);
};

struct ModelParameter {
  std::string name;
  TensorType type;

  /// Reads the contents from where they lie. Any thread may call it.
  memory::ByteSource read;

  /// False for what is never learned, such as a Constant node's value or batch statistics.
  bool learnable = true;

  /// The module paths of the nodes that read it.
  std::vector<std::string> module_paths;

  /// The names of the file's other copies of it, which were tied to this one.
  std::vector<std::string> tied_copies;

  /// The user made it a parameter in code, so it is trained whatever its role looks like.
  bool declared = false;

  Provenance provenance;

  bool in_adapter = false;  ///< If any parameter is, only those are trained by default.
  bool is_packed =
      false;  ///< It holds another's codes or scales, and is read in its place if that is frozen.
};

/// A model node's tensors under one binding. Optional ones that are absent are left out.
struct Signature {
  struct Port {
    std::string name;
    TensorType type;
    NodeIndex node = 0;      ///< In the graph as it was lowered.
    bool is_stored = false;  ///< An initializer.
  };

  Origin origin = 0;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

/// How lowering comes by a size or a branch that depends on more than a few of the inputs' numbers.
enum class ComputedSizes : std::uint8_t {
  on_host,   ///< It computes all that leads to it, there and then.
  deferred,  ///< It gives a partial graph that computes it, unless the binding has the answer.
  assumed,   ///< It takes a bound or a guess, unless the binding has the answer. Such a graph is only for
             ///< planning.
};

/// What a graph is made for.
struct Binding {
  std::map<std::string, Shape, std::less<>> shapes;  ///< Of every input that the outputs need.

  /// Gives an input's value, should it decide a shape or a branch. Throws Refusal if it is not to be had.
  std::function<Tensor(const std::string& name)> value_of;

  std::vector<std::string> outputs;  ///< Those wanted; empty for all.
  std::int64_t rows = 1;             ///< Of the micro-batch, for keying random numbers.

  /// Lowers a model that was exported for training as in inference: no dropout, and running statistics.
  bool evaluating = false;

  ComputedSizes computed_sizes = ComputedSizes::on_host;

  /// By parameter, and empty in inference.
  std::vector<bool> trained;
  std::vector<bool> replaced;  ///< Likewise: it has other values than its file's, so no packed form holds.

  /// If set, it gets one for each node that is lowered, and the graph is left unpruned so that they hold.
  std::vector<Signature>* signatures = nullptr;
};

/// Nodes in an order in which they can run, with the weights left on disk. Cuts are places in `nodes`, so
/// they hold for every binding. It is immutable, and any thread may use it.
class Model {
 public:
  virtual ~Model() = default;

  /// The unfused, pruned graph. Throws Refusal, naming the node, where the shapes do not suit the model.
  virtual Graph lower(const Binding& binding) const = 0;

  /// Throws Refusal unless every parameter's file is there and large enough. Planning does without them.
  virtual void check_weights() const = 0;

  /// Throws Refusal, as `lower` would, if these outputs need operators that troupe lacks.
  virtual void check_support(const std::vector<std::string>& /*wanted*/) const {}

  /// Null unless it is one of `inputs` or `optional_inputs`.
  const ModelInput* find_input(std::string_view name) const;

  std::vector<ModelInput> inputs;

  /// Those that have a default, which stands in unless a binding has their shape. Old files list every
  /// weight.
  std::vector<ModelInput> optional_inputs;

  std::vector<std::string> outputs;
  std::vector<ModelNode> nodes;
  std::vector<Origin> cuts;  ///< Where the file's own annotations start a stage, in order.
  std::vector<ModelParameter> parameters;
};

}  // namespace troupe::graph
