#pragma once

#include <unordered_map>
#include <vector>

#include "graph/builder.h"

namespace troupe::graph::importer {

using Sequence = std::vector<Value>;

/// A sequence's length is known while lowering, so the graph has only its tensors. Formulas pass it on as a
/// handle: a Value that stands for it here, and holds nothing.
class Sequences {
 public:
  explicit Sequences(Builder& builder) : builder_(builder) {}

  Value make(Sequence tensors) {
    const Value handle = builder_.literal(Tensor{{ElementType::boolean, {0}}});
    tensors_.emplace(handle.index(), std::move(tensors));
    return handle;
  }

  /// The handle of an optional that is empty.
  Value nothing() { return nothing_ ? *nothing_ : nothing_.emplace(make({})); }

  /// Null for a tensor.
  const Sequence* find(Value handle) const {
    const auto found = tensors_.find(handle.index());
    return found != tensors_.end() ? &found->second : nullptr;
  }

 private:
  Builder& builder_;
  std::unordered_map<NodeIndex, Sequence> tensors_;
  std::optional<Value> nothing_;
};

/// What the lowering of a file offers a formula, beyond its inputs.
class Control {
 public:
  virtual ~Control() = default;

  virtual Sequences& sequences() = 0;

  /// Lowers a body once more.
  virtual std::vector<Value> repeat(std::size_t body, const std::vector<Value>& inputs) = 0;

  /// If the file gives one. Free sizes are 0.
  virtual std::optional<TensorType> declared_output(std::size_t body, std::size_t output) const = 0;

  /// See Deferral::keep.
  virtual Value keep(Value value) = 0;

  /// Counts the present model node's draws of random numbers, from 0.
  virtual std::int64_t next_draw() = 0;
};

}  // namespace troupe::graph::importer
