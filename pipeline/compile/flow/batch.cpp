#include "pipeline/compile/flow/batch.h"

#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "io/conversion.h"
#include "pipeline/compile/flow/caches.h"

namespace troupe::pipeline {
namespace {

using graph::ModelInput;

[[noreturn]] void refuse_shape(const ModelInput& input, const io::StoredTensor& tensor) {
  refuse("the model's input {} has the shape {}, but {} has {}", quote(input.name),
         describe_dimensions(*input.dimensions), tensor.origin, to_string(tensor.type.shape));
}

/// The required ones first.
std::vector<const ModelInput*> inputs_among(const graph::Model& model, const io::StoredTensors& tensors) {
  std::vector<const ModelInput*> given;
  for (const auto* list : {&model.inputs, &model.optional_inputs}) {
    for (const ModelInput& input : *list) {
      if (tensors.contains(input.name)) given.push_back(&input);
    }
  }
  return given;
}

/// An input that could hold rows.
struct Candidate {
  const ModelInput* input;
  const io::StoredTensor* tensor;

  std::int64_t rows() const { return tensor->type.shape[0]; }
  ModelInput::Dimension axis() const {
    return input->dimensions ? input->dimensions->front() : ModelInput::Dimension{};
  }
};

[[noreturn]] void refuse_rows(const Candidate& first, const Candidate& second) {
  refuse(
      "the inputs disagree on the number of rows: {} has {} and {} has {}; if one has no batch axis, name it "
      "with --whole",
      quote(first.input->name), first.rows(), quote(second.input->name), second.rows());
}

Batch find_free_batch(const graph::Model& model, std::vector<Candidate> candidates) {
  // Positions of shape [sequence] are no rows, even if there are as many.
  std::set<std::string> inner_labels;
  for (const ModelInput& input : model.inputs) {
    for (std::size_t axis = 1; input.dimensions && axis < input.dimensions->size(); ++axis) {
      if (!(*input.dimensions)[axis].label.empty()) inner_labels.insert((*input.dimensions)[axis].label);
    }
  }
  std::erase_if(candidates, [&](const Candidate& one) {
    return one.axis().size || inner_labels.contains(one.axis().label);
  });
  if (candidates.empty()) return {};
  const Candidate leader =
      std::ranges::max(candidates, {}, [](const Candidate& one) { return one.tensor->type.shape.size(); });
  Batch batch{.rows = leader.rows()};
  for (const Candidate& one : candidates) {
    if (one.rows() == batch.rows) {
      batch.inputs.push_back(one.input->name);
    } else if (one.axis().label == leader.axis().label && (!one.axis().label.empty() || one.rows() != 1)) {
      refuse_rows(leader, one);
    }
  }
  return batch;
}

Batch find_fixed_batch(const std::vector<Candidate>& candidates, const Candidate& leader) {
  if (leader.rows() == 0 || leader.axis().size == 0) return {};
  Batch batch{.rows = leader.rows(), .fixed_rows = leader.axis().size};
  for (const Candidate& one : candidates) {
    if (one.axis().size != batch.fixed_rows) continue;
    if (one.rows() == batch.rows) {
      batch.inputs.push_back(one.input->name);
    } else if (one.rows() != 1) {
      refuse_rows(leader, one);
    }
  }
  return batch;
}

}  // namespace

io::StoredTensors suit_to_model(const graph::Model& model, const io::StoredTensors& offered) {
  io::StoredTensors inputs;
  for (const ModelInput* given : inputs_among(model, offered)) {
    const ModelInput& input = *given;
    const io::StoredTensor& tensor = offered.at(input.name);
    const Shape& shape = tensor.type.shape;
    if (input.dimensions && input.dimensions->size() != shape.size()) refuse_shape(input, tensor);
    for (std::size_t axis = 1; input.dimensions && axis < shape.size(); ++axis) {
      if ((*input.dimensions)[axis].size.value_or(shape[axis]) != shape[axis]) refuse_shape(input, tensor);
    }
    inputs.emplace(input.name, io::converted(tensor, input.element));
  }
  for (const auto& [name, tensor] : offered) {
    if (name.starts_with(graph::carried_prefix)) inputs.emplace(name, tensor);
  }
  supply_caches(model, inputs);
  return inputs;
}

io::StoredTensor shape_only(const std::string& name, TensorType type) {
  const auto read = [name](std::size_t /*offset*/, std::span<std::byte> /*part*/) {
    refuse("the value of the input {} decides a shape, so its shape alone is not enough to plan with",
           quote(name));
  };
  return {std::move(type), read, "the shape given for it"};
}

Batch find_batch(const graph::Model& model, const io::StoredTensors& inputs,
                 std::span<const std::string> whole) {
  for (const std::string& name : whole) {
    if (model.find_input(name) == nullptr) {
      refuse("--whole names {}, which is not one of the model's inputs", quote(name));
    }
  }
  std::vector<Candidate> all;
  for (const ModelInput* input : inputs_among(model, inputs)) {
    const io::StoredTensor& tensor = inputs.at(input->name);
    if (!tensor.type.shape.empty()) all.push_back({input, &tensor});
  }
  std::vector<Candidate> candidates = all;
  std::erase_if(candidates, [&](const Candidate& one) {
    return std::ranges::find(whole, one.input->name) != whole.end();
  });

  const auto is_free = [](const Candidate& one) { return !one.axis().size; };
  const auto differs = [](const Candidate& one) {
    return one.axis().size.value_or(one.rows()) != one.rows();
  };
  Batch batch;
  if (std::ranges::any_of(candidates, is_free)) {
    batch = find_free_batch(model, candidates);
  } else if (!candidates.empty()) {
    const auto leader = std::ranges::find_if(candidates, differs);
    batch = find_fixed_batch(candidates, leader != candidates.end() ? *leader : candidates.front());
  }
  for (const Candidate& one : all) {
    if (differs(one) && !batch.has(one.input->name)) refuse_shape(*one.input, *one.tensor);
  }
  return batch;
}

std::vector<std::int64_t> split_rows(std::int64_t rows, std::int64_t count) {
  count = std::clamp<std::int64_t>(rows, 1, count);
  std::vector<std::int64_t> sizes(count, rows / count);
  std::fill_n(sizes.begin(), rows % count, rows / count + 1);
  return sizes;
}

graph::Binding bind_rows(const io::StoredTensors& inputs, const Batch& batch, std::int64_t rows) {
  graph::Binding binding{.rows = rows};
  for (const auto& [name, tensor] : inputs) {
    Shape& shape = binding.shapes[name] = tensor.type.shape;
    if (batch.has(name)) shape[0] = rows;
  }
  binding.value_of = [&inputs, &batch, rows](const std::string& name) {
    if (batch.has(name) && rows != batch.rows) {
      refuse("the value of {} decides a shape, so it cannot be split into micro-batches", quote(name));
    }
    return io::load(inputs.at(name));
  };
  return binding;
}

Tensor random_key(std::uint64_t seed, std::int64_t step, std::int64_t first_row) {
  return Tensor::of<std::int64_t>({3}, {static_cast<std::int64_t>(seed), step, first_row});
}

}  // namespace troupe::pipeline
