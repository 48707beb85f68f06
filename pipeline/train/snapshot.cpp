#include "pipeline/train/snapshot.h"

#include <cmath>

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "base/text.h"
#include "io/conversion.h"

namespace troupe::pipeline {
namespace {

template <class Number>
bool all_finite(std::span<const std::byte> bytes) {
  const std::span numbers{reinterpret_cast<const Number*>(bytes.data()), bytes.size() / sizeof(Number)};
  return std::ranges::all_of(numbers, [](Number number) { return std::isfinite(number); });
}

/// Passes parts on to `sink`, and throws Error at a value that is not finite.
memory::ByteSink checking_finite(memory::ByteSink sink, const std::string& name, ElementType element) {
  return [sink = std::move(sink), name, element](std::size_t offset, std::span<const std::byte> part) {
    if ((element == ElementType::float32 && !all_finite<float>(part)) ||
        (element == ElementType::float64 && !all_finite<double>(part))) {
      fail(
          "training has diverged: {} is no longer finite, so it was not saved; try a lower --lr or "
          "--clip-norm",
          quote(name));
    }
    sink(offset, part);
  };
}

/// Small updates would be lost in 16 bits.
TensorType master_type(const graph::ModelParameter& parameter) {
  const bool is_narrow = byte_width(parameter.type.element) < sizeof(float);
  return {is_narrow ? ElementType::float32 : parameter.type.element, parameter.type.shape};
}

}  // namespace

Snapshot::Snapshot(const Objective& objective, const Optimizer& optimizer) {
  // As PyTorch's optimizers call them.
  const std::vector<std::string> moments = optimizer.moment_count() == 2
                                               ? std::vector<std::string>{"exp_avg", "exp_avg_sq"}
                                               : std::vector<std::string>{"momentum_buffer"};
  for (graph::ParameterIndex index = 0; index < std::ssize(objective.changed()); ++index) {
    if (!objective.changed()[index]) continue;
    const graph::ModelParameter& parameter = objective.model().parameters[index];
    types_[names_[{StateKey::Kind::weight, index}] = parameter.name] = master_type(parameter);
    for (int moment = 0; objective.trained()[index] && moment < optimizer.moment_count(); ++moment) {
      const std::string name = fmt::format("troupe.{}/{}", moments[moment], parameter.name);
      types_[names_[{StateKey::Kind::moment, index, moment}] = name] = master_type(parameter);
    }
  }
}

StateSource Snapshot::restore(const Checkpoint& checkpoint, StateSource otherwise) const {
  const auto refuse_mismatch = [&](const std::string& difference) {
    refuse(
        "the checkpoint {} is of another job: {}; resume with the same model, optimizer and choice of "
        "weights",
        quote(checkpoint.path.string()), difference);
  };
  for (const auto& [name, type] : types_) {
    const auto found = checkpoint.tensors.find(name);
    if (found == checkpoint.tensors.end()) refuse_mismatch("it lacks " + quote(name));
    if (found->second.type != type) {
      refuse_mismatch(
          fmt::format("its {} is {}, not {}", quote(name), to_string(found->second.type), to_string(type)));
    }
  }
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!types_.contains(name))
      refuse_mismatch(fmt::format("it has {}, which this one does not train", quote(name)));
  }
  return [names = names_, tensors = checkpoint.tensors,
          otherwise = std::move(otherwise)](const StateTensor& tensor) {
    const bool is_weight = tensor.key.kind == StateKey::Kind::weight;
    const auto name = names.find({tensor.key.kind, tensor.key.parameter, is_weight ? 0 : tensor.key.number});
    if (name == names.end()) return otherwise(tensor);
    return memory::ByteSource{
        [read = io::converted(tensors.at(name->second), tensor.type.element).read,
         start = tensor.key.part * byte_width(tensor.type.element)](
            std::size_t offset, std::span<std::byte> part) { read(start + offset, part); }};
  };
}

std::filesystem::path Snapshot::write(StepRunner& trainer, CheckpointFolder& folder,
                                      const JobState& state) const {
  const std::unique_ptr<CheckpointFolder::Draft> draft = folder.begin(state, types_);
  for (const auto& [key, name] : names_)
    trainer.read(key, checking_finite(draft->sink(name), name, types_.at(name).element));
  return draft->commit();
}

void read_trained(StepRunner& trainer, const graph::Model& model, graph::ParameterIndex index,
                  const memory::ByteSink& sink) {
  const graph::ModelParameter& parameter = model.parameters[index];
  const ElementType held = master_type(parameter).element;
  const memory::ByteSink narrowing = [&](std::size_t offset, std::span<const std::byte> part) {
    const Tensor numbers{{held, {static_cast<std::int64_t>(part.size() / byte_width(held))}}};
    copy_bytes(part, numbers.bytes());
    io::StoredTensor stored = io::stored(numbers);
    stored.origin = "a part of the trained weight " + quote(parameter.name);
    const Tensor narrowed = io::load(io::converted(std::move(stored), parameter.type.element));
    sink(offset / byte_width(held) * byte_width(parameter.type.element), narrowed.bytes());
  };
  trainer.read({.parameter = index},
               checking_finite(held == parameter.type.element ? sink : narrowing, parameter.name, held));
}

}  // namespace troupe::pipeline
