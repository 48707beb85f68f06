#include "cli/data.h"

#include "base/errors.h"
#include "base/text.h"
#include "cli/settings.h"
#include "io/catalog.h"
#include "io/conversion.h"

namespace troupe::cli {

Data::Data(const graph::Model& model, const std::vector<std::string>& files, const PipelineFlags& flags,
           const std::string& labels) {
  std::vector<std::string> names;
  names.reserve(model.inputs.size());
  for (const graph::ModelInput& input : model.inputs) names.push_back(input.name);
  const auto input_named = [&](const std::string& flag, const std::string& name) -> const graph::ModelInput& {
    const graph::ModelInput* found = model.find_input(name);
    if (found == nullptr)
      refuse("{} names {}, but the model's inputs are {}", flag, quote(name), quote_all(names));
    return *found;
  };

  for (const std::string& text : flags.scalars) {
    const auto [name, value] = split_assignment("--set", text);
    const graph::ModelInput& input = input_named("--set", name);
    // Exporters write scalars as tensors of one element too.
    io::StoredTensor& tensor = tensors_[name] = io::stored(io::parse_scalar(value, input.element));
    tensor.type.shape.assign(input.dimensions ? input.dimensions->size() : 0, 1);
    tensor.origin = "the value from --set";
  }
  for (const auto& [name, shape] : shapes_of("--shape", flags.shapes)) {
    if (name != labels)
      tensors_[name] = pipeline::shape_only(name, {input_named("--shape", name).element, shape});
  }

  std::vector<std::string> others;
  if (!labels.empty() && model.find_input(labels) == nullptr) others.push_back(labels);
  for (const graph::ModelInput& input : model.optional_inputs) others.push_back(input.name);
  const auto is_set = [&](const std::string& name) { return tensors_.contains(name); };
  std::ranges::copy_if(names, std::back_inserter(others), is_set);
  std::erase_if(names, is_set);
  const io::Catalog catalog = io::open_data(files, names, others);
  present_ = catalog.names();
  for (const graph::ModelInput& input : model.optional_inputs) {
    if (catalog.contains(input.name) && !is_set(input.name)) names.push_back(input.name);
  }
  if (!labels.empty() && std::ranges::count(names, labels) == 0) names.push_back(labels);
  for (const std::string& name : names) {
    if (catalog.contains(name)) {
      tensors_[name] = catalog.at(name);
    } else {
      absent_.push_back(name);
    }
  }
}

void Data::explaining(const std::function<void()>& action) const {
  try {
    action();
  } catch (const Refusal& refusal) {
    if (absent_.empty() || present_.empty()) throw;
    refuse("{}\nThe data has {}, and lacks {}.", refusal.what(), quote_all(present_), quote_all(absent_));
  }
}

}  // namespace troupe::cli
