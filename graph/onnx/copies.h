#pragma once

#include "graph/onnx/initializers.h"

// Exporters store equal tensors once, and one tensor several times. These find what a file still says about
// the tensors that it was made from.
namespace troupe::graph::importer {

/// Some of an initializer's readers, which certainly read the same tensor of the exported module.
struct Copy {
  onnx::TensorProto* storage = nullptr;
  std::string name;  ///< For an initializer of its own.
  std::vector<Reading> readings;

  /// The same for copies of one tensor and different for others, or empty if the file does not say.
  std::string key;
  Provenance provenance;

  onnx::NodeProto* identity = nullptr;  ///< The node that makes it, if there is one.
  std::optional<std::size_t> source;    ///< The earlier copy that `identity` reads.

  /// What is known of it beside the other copies in its storage.
  enum class Merge : std::uint8_t { unknown, by_address, by_value, doubtful } merge = Merge::unknown;
};

/// The first copy in each storage is the one that keeps it.
using Copies = std::vector<Copy>;

/// Whether the exporter made the name up, as it does for what it folds.
bool is_generated_name(std::string_view name);

/// "fc" for "fc_1", and "fc" itself.
std::string_view without_number(std::string_view name);

/// One for each initializer, and one for each Identity node that PyTorch's TorchScript exporter made of one.
Copies find_identity_copies(const Initializers& initializers);

/// Whether PyTorch's newer exporter, which starts from torch.export, wrote the file.
bool is_from_torch_export(const Initializers& initializers);

/// For such a file: by the graph signature and the nodes' FX calls, or by module paths if those are gone.
Copies find_torch_export_copies(const Initializers& initializers);

/// That exporter's optimizer merges no larger tensors.
inline bool could_be_merged(const Initializers& initializers, const Copy& copy) {
  constexpr std::int64_t merged_elements_max = 1024;
  return initializers.count(copy.storage) <= merged_elements_max;
}

/// Gives an obstacle to a copy if one of the `missing` parameters, which no node reads, was in use.
void note_lost_parameters(const Initializers& initializers, std::vector<std::string> missing, Copies& copies);

/// Undoes what that exporter does for inference: it drops biases that are zero, merges the splitting of equal
/// parameters, and has every batch normalisation use its running statistics. `initializers` is stale
/// afterwards.
void restore_for_training(Initializers& initializers);

inline bool has_optional_bias(const onnx::NodeProto& node) {
  return node.op_type() == "Conv" || node.op_type() == "ConvTranspose" || node.op_type() == "Gemm";
}

}  // namespace troupe::graph::importer
