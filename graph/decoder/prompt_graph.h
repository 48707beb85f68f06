#pragma once

#include "graph/builder.h"
#include "graph/model.h"

namespace troupe::graph {

/// Lowers any language model as the plainest kind: one sequence of tokens in, and logits out. A cache is
/// taken as empty, a padding mask as ones, and position ids as 0, 1, 2 and so on. The model outlives it.
class PromptLowering {
 public:
  /// `output` may be empty. Throws Refusal for an input that has no such meaning.
  PromptLowering(const Model& model, std::string output);

  const ModelInput& tokens() const { return *tokens_; }

  /// The only length that the model takes, if it fixes one.
  std::optional<std::int64_t> fixed_length() const;

  /// Its only input is `tokens`. Throws Refusal if the model cannot take so many, as when it has no embedding
  /// for their positions. `signatures` is as in a Binding, and brings a lineage for each node.
  Graph lower(std::int64_t length, std::vector<Signature>* signatures = nullptr) const;

 private:
  enum class Role : std::uint8_t { tokens, ones, positions, zeros };

  void add_input(const ModelInput& input);
  Shape shape_of(const ModelInput& input, std::int64_t length) const;
  Value constant_for(Builder& builder, const std::string& name, const TensorType& type) const;
  Graph first_row_of(const Graph& graph) const;

  const Model& model_;
  std::string output_;
  const ModelInput* tokens_ = nullptr;
  std::int64_t rows_ = 1;
  std::map<std::string, Role, std::less<>> roles_;
};

/// Throws the Refusal for a model that is not proved to be causal. `reason` reads on from the node's name.
[[noreturn]] void refuse_to_generate(const Model& model, Origin origin, std::string_view reason);

/// For a Builder that is to evaluate weights. The model outlives it.
Builder::Contents weights_of(const Model& model);

}  // namespace troupe::graph
