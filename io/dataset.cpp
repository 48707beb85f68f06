#include "troupe/dataset.h"

#include "io/catalog.h"
#include "io/tensor_writer.h"

namespace troupe {

Tensors load_tensors(const std::filesystem::path& file) {
  const io::Catalog catalog = io::open_tensors(file);
  Tensors tensors;
  for (const std::string& name : catalog.names()) tensors[name] = io::load(catalog.at(name));
  return tensors;
}

void save_tensors(const std::filesystem::path& file, const Tensors& tensors) {
  io::TensorTypes types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type();
  io::TensorWriter writer{file, types};
  for (const auto& [name, tensor] : tensors) writer.write(name, 0, tensor.to_host().bytes());
  writer.commit();
}

}  // namespace troupe
