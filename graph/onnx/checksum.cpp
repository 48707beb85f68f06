#include "graph/onnx/checksum.h"

#include <onnx/onnx_pb.h>

#include "graph/onnx/onnx_model.h"
#include "io/checksum.h"

namespace troupe::graph {

std::string checksum_of_graph(const Model& model) {
  const auto& loaded = dynamic_cast<const importer::OnnxModel&>(model);
  std::string text = loaded.message->SerializeAsString();
  for (const importer::TensorUse& use : loaded.uses) {
    if (use.literal)
      text.append(reinterpret_cast<const char*>(use.literal->bytes().data()), use.literal->bytes().size());
  }
  return fmt::format("{:08x}", io::checksum_of(text));
}

}  // namespace troupe::graph
