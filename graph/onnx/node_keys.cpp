#include <onnx/onnx_pb.h>

#include <array>

#include "graph/onnx/murmur_hash.h"
#include "graph/onnx/onnx.h"
#include "graph/onnx/onnx_model.h"

namespace troupe::graph {
namespace {

std::uint64_t hash_of_operands(const onnx::NodeProto& node) {
  std::array<std::uint32_t, 4> hash{};
  for (const auto* names : {&node.input(), &node.output()}) {
    for (const std::string& name : *names) hash = importer::murmur_hash(name, hash[0]);
  }
  return hash[0] | std::uint64_t{hash[1]} << 32;
}

}  // namespace

std::vector<std::string> node_statistics_keys(const Model& model) {
  const auto* source = dynamic_cast<const importer::OnnxModel*>(&model);
  if (!source) refuse("only a model that was loaded from an ONNX file has node statistics");
  std::vector<std::string> keys;
  for (const importer::Step& step : source->steps) {
    const onnx::NodeProto& node =
        step.message != nullptr ? *step.message : onnx::NodeProto::default_instance();
    const std::string& in_file = node.name().empty() ? node.op_type() : node.name();
    const std::string& name = step.is_inlined || in_file.empty() ? model.nodes[keys.size()].name : in_file;
    keys.push_back(fmt::format("{}_{}", name, hash_of_operands(node)));
  }
  return keys;
}

}  // namespace troupe::graph
