#include "pipeline/job/job_data.h"

#include "base/errors.h"
#include "base/lists.h"
#include "base/text.h"
#include "io/catalog.h"
#include "io/conversion.h"
#include "pipeline/compile/flow/batch.h"
#include "pipeline/compile/flow/caches.h"

namespace troupe::pipeline {
namespace {

const graph::ModelInput& input_named(const graph::Model& model, std::string_view flag,
                                     const std::string& name) {
  const graph::ModelInput* found = model.find_input(name);
  if (found == nullptr)
    refuse("{} names {}, but the model's inputs are {}", flag, quote(name),
           quote_all(transformed(model.inputs, &graph::ModelInput::name)));
  return *found;
}

bool is_dimension(const graph::Model& model, const std::string& label) {
  return std::ranges::any_of(model.inputs, [&](const graph::ModelInput& input) {
    return input.dimensions && !label.empty() &&
           std::ranges::count(*input.dimensions, label, &graph::ModelInput::Dimension::label) > 0;
  });
}

}  // namespace

JobData::JobData(const graph::Model& model, const Dataset& dataset, const std::string& labels) {
  add_given(model, dataset, labels);
  std::vector<std::string> names = transformed(model.inputs, &graph::ModelInput::name);
  std::vector<std::string> others;
  if (!labels.empty() && model.find_input(labels) == nullptr) others.push_back(labels);
  for (const graph::ModelInput& input : model.optional_inputs) others.push_back(input.name);
  const auto is_given = [&](const std::string& name) { return tensors_.contains(name); };
  std::ranges::copy_if(names, std::back_inserter(others), is_given);
  std::erase_if(names, is_given);
  const io::Catalog catalog = io::open_data(dataset.files, names, others);
  present_ = catalog.names();
  for (const graph::ModelInput& input : model.optional_inputs) {
    if (catalog.contains(input.name) && !is_given(input.name)) names.push_back(input.name);
  }
  if (!labels.empty() && !is_given(labels) && std::ranges::count(names, labels) == 0) names.push_back(labels);
  for (const std::string& name : names) {
    if (catalog.contains(name)) {
      tensors_[name] = catalog.at(name);
    } else {
      absent_.push_back(name);
    }
  }
}

void JobData::add_given(const graph::Model& model, const Dataset& dataset, const std::string& labels) {
  for (const auto& [name, tensor] : dataset.tensors)
    (tensors_[name] = io::stored(tensor.to_host())).origin = quote(name);
  for (const auto& [name, value] : dataset.scalars) {
    const graph::ModelInput& input = input_named(model, "--set", name);
    // Exporters write scalars as tensors of one element too.
    io::StoredTensor& tensor = tensors_[name] = io::stored(io::parse_scalar(value, input.element));
    tensor.type.shape.assign(input.dimensions ? input.dimensions->size() : 0, 1);
    tensor.origin = "the value from --set";
  }
  for (const auto& [name, shape] : dataset.shapes) {
    if (model.find_input(name) == nullptr && is_dimension(model, name)) {
      if (shape.size() != 1) refuse("--shape gives the dimension {} several sizes", quote(name));
      dimensions_[name] = shape.front();
    } else if (name != labels || model.find_input(name) != nullptr) {
      tensors_[name] = shape_only(name, {input_named(model, "--shape", name).element, shape});
    }
  }
}

void JobData::add_fixed_shapes(const graph::Model& model) {
  const auto is_known = [&](const graph::ModelInput::Dimension& dimension) {
    return dimension.size || dimensions_.contains(dimension.label);
  };
  const auto add_known = [&] {
    for (const graph::ModelInput& input : model.inputs) {
      if (!input.dimensions || !std::ranges::all_of(*input.dimensions, is_known)) continue;
      TensorType type{input.element};
      for (const auto& [size, label] : *input.dimensions)
        type.shape.push_back(size ? *size : dimensions_.at(label));
      tensors_.try_emplace(input.name, shape_only(input.name, type));
    }
  };
  // A cache takes its rows from the other inputs.
  if (!dimensions_.empty()) add_known();
  supply_caches(model, tensors_);
  add_known();
}

void JobData::rethrow_explained() const try { throw; } catch (const DoesNotFit&) {
  throw;
} catch (const Refusal& refusal) {
  if (absent_.empty() || present_.empty()) throw;
  refuse("{}\nThe data has {}, and lacks {}.", refusal.what(), quote_all(present_), quote_all(absent_));
}

}  // namespace troupe::pipeline
