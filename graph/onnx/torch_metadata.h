#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

// The text that PyTorch's newer exporter leaves in a file's metadata. Text of any other form says nothing.
namespace troupe::graph::importer {

/// A parameter, a buffer or a constant of the exported module.
struct SignatureEntry {
  std::string placeholder;  ///< "p_fc_weight"
  std::string target;       ///< "fc.weight"
  bool is_parameter = false;
};

class GraphSignature {
 public:
  explicit GraphSignature(const onnx::GraphProto& graph);

  const std::vector<SignatureEntry>& entries() const { return entries_; }

  /// Null if there is none of that name.
  const SignatureEntry* placeholder(const std::string& name) const { return find_in(by_placeholder_, name); }
  const SignatureEntry* target(const std::string& name) const { return find_in(by_target_, name); }

 private:
  using Index = std::map<std::string, std::size_t>;

  const SignatureEntry* find_in(const Index& index, const std::string& name) const;

  std::vector<SignatureEntry> entries_;
  Index by_placeholder_;
  Index by_target_;
};

/// The names of the calls that give the module's results.
std::vector<std::string> signature_outputs(const onnx::GraphProto& graph);

/// The call in the FX graph that a node was made from. One call may become several nodes.
struct FxCall {
  std::string name;
  std::string function;                ///< "linear", for aten.linear.default.
  std::vector<std::string> arguments;  ///< The positional ones, as written: "%p_fc_weight", "[1, 1]", "None".
  std::vector<std::string> values;     ///< All that it reads, in order, without their "%".

  std::string argument(std::size_t position) const {
    return position < arguments.size() ? arguments[position] : "None";
  }

  /// For a linear layer, a convolution or a batch normalisation.
  std::string bias() const { return argument(function == "addmm" ? 0 : 2); }

  bool is_batch_normalization() const { return function.find("batch_norm") != std::string::npos; }
  bool uses_batch_statistics() const { return is_batch_normalization() && argument(5) == "True"; }
};

std::optional<FxCall> fx_call_of(const onnx::NodeProto& node);

/// For each value that the optimizer has folded, the names of all that went into it.
std::map<std::string, std::vector<std::string>> folded_values(const onnx::GraphProto& graph);

}  // namespace troupe::graph::importer
