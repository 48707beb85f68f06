#pragma once

#include "graph/builder.h"
#include "graph/model.h"

namespace troupe::graph {

/// Leaves the sizes and branches that depend on computed values to the devices.
///
/// A request then goes through the pipeline in rounds. The graph of each computes all that can be lowered so
/// far, and its outputs are the open questions and the values that the rest will read. The next is lowered
/// with those as inputs, so that nothing is computed twice. Questions are known by their model node and their
/// order within it, which are the same in every round.
class Deferral : Immovable {
 public:
  /// Ends the lowering of a model node that must wait for a later round.
  struct Unanswered {};

  Deferral(Builder& builder, const Binding& binding) : builder_(builder), binding_(binding) {}

  /// Starts on the model node of the builder's origin.
  void begin_node();

  /// For Builder::decide. Throws Unanswered.
  Tensor decide(Value value, std::optional<double> guess) { return decide_as(next_name(), value, guess); }

  /// For a question that model nodes share, since which of them asks first may change between rounds.
  Tensor decide_as(std::string_view question, Value value, std::optional<double> guess);

  /// Spares computing a value again, should the present model node have to wait.
  Value keep(Value value);

  /// The present model node waits.
  void postpone_node();

  /// Has this round give a value, unless it costs little to compute again.
  void carry(std::string_view name, Value value);

  /// The input that stands for a value if an earlier round has given it, and otherwise the value.
  Value resume(std::string_view name, Value value);

  bool has_guessed() const { return has_guessed_; }

 private:
  enum class Source : std::uint8_t { weights, few_numbers, devices };

  Source source_of(Value value);
  std::string next_name();
  Tensor guessed(const TensorType& type, std::optional<double> guess);

  Builder& builder_;
  const Binding& binding_;
  std::vector<Source> sources_;  ///< By node.
  int name_count_ = 0;           ///< In the present model node.
  std::vector<std::pair<std::string, Value>> kept_;
  bool has_guessed_ = false;
};

}  // namespace troupe::graph
