#include "graph/onnx/identity.h"

#include <set>

#include "graph/onnx/onnx_model.h"
#include "graph/onnx/wire.h"
#include "io/checksum.h"

namespace troupe::graph {

std::vector<std::filesystem::path> data_files_of(const std::filesystem::path& onnx_file) {
  std::set<std::filesystem::path> files;
  for (const std::string& location : importer::data_locations(onnx_file))
    files.insert(onnx_file.parent_path() / location);
  return {files.begin(), files.end()};
}

std::uint32_t checksum_of_operators(const Model& model) {
  const auto* loaded = dynamic_cast<const importer::OnnxModel*>(&model);
  if (loaded == nullptr) return 0;
  std::uint32_t sum = 0;
  for (const ModelNode& node : model.nodes) sum += io::checksum_of(node.operator_type);
  for (const importer::Step& step : loaded->steps) {
    if (step.message == nullptr) continue;
    for (const onnx::AttributeProto& attribute : step.message->attribute()) {
      if (!attribute.has_g() && !attribute.has_t()) sum += io::checksum_of(attribute.SerializeAsString());
    }
  }
  for (const importer::TensorUse& use : loaded->uses) {
    if (use.literal) sum += io::checksum_of(io::stored(*use.literal));
  }
  return sum;
}

std::string checksum_of_graph(const Model& model) {
  const auto& loaded = dynamic_cast<const importer::OnnxModel&>(model);
  std::string text = loaded.message->SerializeAsString();
  for (const importer::TensorUse& use : loaded.uses) {
    if (use.literal)
      text.append(reinterpret_cast<const char*>(use.literal->bytes().data()), use.literal->bytes().size());
  }
  for (const auto& [step, adapter] : loaded.adapters)
    text += fmt::format("{} {} {}", step, adapter.alpha, to_string(model.parameters[adapter.down].type));
  for (const auto& [parameter, form] : loaded.packed_forms) text += std::to_string(form.packing);
  return fmt::format("{:08x}", io::checksum_of(text));
}

}  // namespace troupe::graph
