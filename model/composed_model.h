#pragma once

#include "model/stage_definition.h"

namespace troupe::modeling {

/// An output that may have fewer rows than its shape comes with a second one, of this prefix and its name,
/// which counts them.
inline constexpr std::string_view row_count_prefix = "troupe.rows/";

/// A Model's stages as one model for the planner. Any of their tensors can be asked for as an output.
class ComposedModel final : public graph::Model {
 public:
  struct Part {
    std::shared_ptr<const StageDefinition> stage;
    graph::Origin first_node = 0;
    std::vector<graph::ParameterIndex> parameters;  ///< By place in the stage's.
  };

  /// Throws Refusal for wrong wiring.
  ComposedModel(const ModelDefinition& definition, bool for_training);

  graph::Graph lower(const graph::Binding& binding) const override;
  void check_weights() const override;

  /// Throws Refusal for a pin beyond the devices, and for types and shapes that do not suit the stages.
  void check(std::size_t device_count, const Shapes& max_shapes,
             const std::vector<std::string>& wanted) const;

  /// The types of the wanted tensors for some inputs that suit, which are `shapes` as far as those go. Gives
  /// nothing if an input's value decides them.
  std::optional<io::TensorTypes> probe(const Shapes& shapes, const std::vector<std::string>& wanted) const;

  std::vector<Part> parts;

  bool training;
  bool is_trained;             ///< A Trainer gave it, so it is served and saved for inference.
  std::vector<bool> replaced;  ///< By parameter: whether the definition has trained values for it.

 private:
  void add_part(const std::shared_ptr<const StageDefinition>& stage,
                std::map<std::string, graph::ParameterIndex>& indices);
};

/// The model as the planner takes it. That of a file alone is the file's own, whose nodes stored plans name.
std::shared_ptr<const graph::Model> compose(const ModelDefinition& definition, bool for_training);

/// The models of the ONNX files that it is made of.
std::vector<const graph::Model*> files_in(const graph::Model& model);

}  // namespace troupe::modeling
